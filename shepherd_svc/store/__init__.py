"""Database connections and migrations."""
