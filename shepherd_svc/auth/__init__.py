"""Who may call what: client keys, runtime keys and usage."""
