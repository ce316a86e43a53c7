"""Coding agents side by side in git worktrees, kept apart by code."""
