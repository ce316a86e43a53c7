"""The assistant: the tool loop, and the sessions that it runs in."""
