"""Flags and subcommands: the one place that wires the parts together."""
