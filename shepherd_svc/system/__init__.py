"""The operating system: paths, private files and child processes."""
