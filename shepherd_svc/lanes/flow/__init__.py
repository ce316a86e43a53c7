"""The way from a sentence to a merge. table.py has its states, and steps.py acts on them."""
