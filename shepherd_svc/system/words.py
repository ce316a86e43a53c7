"""Lists and numbers as people type them."""

from collections.abc import Iterable


def listed(values: Iterable[str]) -> list[str]:
    """The items of a flag that can be repeated, and whose values can hold commas."""
    return [item.strip() for value in values for item in value.split(",") if item.strip()]


def plain(number: float) -> str:
    """With no exponent."""
    return f"{number:.9f}".rstrip("0").removesuffix(".")
