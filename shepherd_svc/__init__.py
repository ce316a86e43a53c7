"""Shepherd: holds LLM credentials and serves any model to any client."""

__version__ = "0.1.0"
