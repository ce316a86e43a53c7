"""Confines a command with Landlock and seccomp. It needs no namespace and no privilege."""
