"""The one conversation model: plain typed values that every dialect converts to and from."""
