"""Facts, the archive of past messages, and the search over both."""
