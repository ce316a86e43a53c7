"""The coding agents: our own, and other programs as rows of data."""
