"""Schedules: when they are due, their runs, and where the results go."""
