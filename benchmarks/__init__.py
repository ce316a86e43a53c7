"""Shepherd's CPU per request beside its peers', in one run. docs/performance.md has the method."""
