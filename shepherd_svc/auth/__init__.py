"""Who may call what: client keys, runtime keys and the owners of stored objects."""
