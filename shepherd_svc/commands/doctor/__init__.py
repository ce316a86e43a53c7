"""`shepherd doctor`."""
