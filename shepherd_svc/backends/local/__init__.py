"""Engines that run on this machine as supervised children."""
