"""Mistakes that the person running Shepherd can put right."""

from collections.abc import Iterable
from difflib import get_close_matches


class SetupError(Exception):
    """Shown as its message alone, which names the cause and the next step."""


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(get_close_matches(word.lower(), list(known), 1, cutoff)), None)


def unknown(what: str, word: str, known: Iterable[str], *, otherwise: str = "") -> SetupError:
    """The error for a misspelt name, with the nearest right one or else all of them."""
    choices = list(known)
    if guess := nearest(word, choices):
        advice = f"Did you mean '{guess}'?"
    else:
        advice = otherwise or f"Choose from: {', '.join(choices)}."
    return SetupError(f"Unknown {what} '{word}'. {advice}")
