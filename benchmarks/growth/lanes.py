"""Jobs."""

JOBS = []
