"""How an entry is shown, to a person or a model."""

import re

from shepherd_svc.memory.entries import Entry, Kind
from shepherd_svc.memory.search import Hit


def heading(entry: Entry, kind: Kind) -> str:
    when = entry.time[:16].replace("T", " ")
    if kind == "facts":
        return f"[fact {entry.id}, {when}, source: {entry.source}]"
    return (
        f"[id {entry.id}, {when}, {entry.speaker} in {entry.conversation}, source: {entry.source}]"
    )


def excerpt(hit: Hit, most: int) -> str:
    """Of a long text, the part around its most telling term."""
    text = hit.entry.text
    if len(text) <= most:
        return text
    # A stem may end otherwise than its word: `happi` for `happy`.
    patterns = (rf"(?<![a-z0-9]){re.escape(term.removesuffix('i') or term)}" for term in hit.terms)
    found = next(filter(None, (re.search(each, text, re.IGNORECASE) for each in patterns)), None)
    start = min(max(found.start() - most // 3, 0), len(text) - most) if found else 0
    return f"(characters {start}-{start + most} of {len(text)}) {text[start : start + most]}"
