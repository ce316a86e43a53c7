"""Settings, providers and the secret store."""
