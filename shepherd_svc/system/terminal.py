"""Keeps other people's text from acting on a terminal or forging a log line."""

import re

# Control codes, and the overrides that make text read in another order than it runs.
_ACTING = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Ordinary in names and emoji, though Python counts them as unprintable: wide spaces and joiners.
_HARMLESS = "\u00a0\u202f\u3000\u200c\u200d"


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or char in _HARMLESS else ascii(char)[1:-1] for char in text
    )


def printable_lines(text: str) -> str:
    """For prose and code, where line ends, tabs and every script's own marks have their place."""
    return _ACTING.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))
