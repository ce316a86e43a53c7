"""What a model can do, and what stops it from doing more."""
