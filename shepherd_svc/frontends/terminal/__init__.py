"""The terminal: a prompt for a person, and plain text for a pipe."""
