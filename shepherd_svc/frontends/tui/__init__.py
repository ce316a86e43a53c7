"""The full-screen frontend."""
