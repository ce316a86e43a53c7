"""Keeps other people's text from acting on a terminal or forging a log line."""

# Ordinary in names and emoji, though Python counts them as unprintable: wide spaces and joiners.
_HARMLESS = "\u00a0\u202f\u3000\u200c\u200d"


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or char in _HARMLESS else ascii(char)[1:-1] for char in text
    )
