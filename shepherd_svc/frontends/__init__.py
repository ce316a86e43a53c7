"""Transport and display."""
