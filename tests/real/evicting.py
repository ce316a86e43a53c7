"""A session on the real llama-server that outgrows its window, for a test and a benchmark."""

import re
from itertools import pairwise

from tests.real.parts import MODEL

EVICTING_FLAGS = ("-m", MODEL, "--threads", 1, "--parallel", 1, "--context-size", 1024)
EVICTING_FLAGS += ("--temperature", 0, "--max-tokens", 8, "--stats", "--nomemory")
EVICTING_PROMPTS = "\n".join(
    f"Note {n}: " + " ".join(str(n * 37 + k) for k in range(14)) for n in range(24)
)


def shares_read_again(printed):
    """For each turn after an eviction, the part of the kept prompt that was not in the cache."""
    found = re.findall(r"\[([\d,]+) tokens in(?: \(([\d,]+) cached)?", printed)
    turns = [[int(number.replace(",", "") or 0) for number in each] for each in found]
    new = max(size - before for (before, _), (size, _) in pairwise(turns))
    return [
        max(size - new - cached, 0) / (size - new)
        for (before, _), (size, cached) in pairwise(turns)
        if size < before
    ]
