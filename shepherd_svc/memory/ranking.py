"""Scores entries for a query: BM25, in which a message also gains from those around it.

An answer seldom repeats the words of its question, so a term counts for the entries near the one
that has it. Age does not count: in tests on long conversations it only lowered recall.
"""

import math
from collections.abc import Iterable, Sequence
from datetime import datetime

from msgspec import Struct

from shepherd_svc.memory.dates import Period
from shepherd_svc.memory.entries import MOST_TERMS_IN_ORDER

REACH = 5
# What a term is worth to the entry that comes this many places after the one that has it.
_SHARES = dict.fromkeys(range(-REACH, REACH + 1), 0.0) | {-2: 0.3, -1: 0.35, 0: 1, 1: 0.5, 2: 0.4}
_SHARE_OF_AN_ANSWER = 0.8
_SHARE_OF_THE_TOPIC = 0.2
_ONE_SITTING_SECONDS = 6 * 3600
_SATURATION, _LENGTH_MATTERS, _USUAL_LENGTH = 1.2, 0.35, 30
_NAMED_SPEAKER, _NAMED_TIME = 0.8, 2


class Term(Struct):
    text: str
    weight: float
    # Entries that are known to have it. There may be others.
    found_in: set[int]
    # It is in so many entries that having it says nothing of what one is about.
    is_boilerplate: bool = False


class Query(Struct):
    terms: list[Term]
    # The terms of speakers that it names, as they are indexed.
    speakers: list[str]
    period: Period | None

    def boost(self, terms: str, time: str, score: float) -> float:
        if any(f" {speaker} " in terms for speaker in self.speakers):
            score *= 1 + _NAMED_SPEAKER
        if self.period:
            # By the clock of whoever wrote it.
            near = self.period.nearness(datetime.fromisoformat(time).replace(tzinfo=None))
            score = (score + near) * (1 + _NAMED_TIME * near)
        return score


class Candidate(Struct, gc=False):
    id: int
    # The shelf and the conversation.
    thread: tuple[int, str]
    position: int
    time: str
    at: float
    asks: bool
    length: int
    terms: str


class Scored(Struct, gc=False):
    id: int
    score: float
    # The part of the query, by weight, that it or the question before it has.
    coverage: float


def rarity(entries: int, with_term: float) -> float:
    return math.log(1 + (max(entries - with_term, 0) + 0.5) / (with_term + 0.5))


def ranked(query: Query, candidates: Sequence[Candidate], *, spread: bool) -> list[Scored]:
    """The best first. An entry with no term anywhere near it is left out."""
    by_place = {(each.thread, each.position): each for each in candidates} if spread else {}
    scores = dict.fromkeys((each.id for each in candidates), 0.0)
    covered = scores.copy()
    for term in query.terms:
        best: dict[int, float] = {}
        topic: dict[int, float] = {}
        covering = set()
        for source, strength in _strengths(term, candidates):
            for distance, share in _SHARES.items():
                other = (
                    by_place.get((source.thread, source.position + distance))
                    if distance
                    else source
                )
                if other is None or abs(other.at - source.at) > _ONE_SITTING_SECONDS:
                    continue
                if distance == 1 and source.asks:
                    share = _SHARE_OF_AN_ANSWER
                if share >= _SHARE_OF_AN_ANSWER:
                    covering.add(other.id)
                best[other.id] = max(best.get(other.id, 0), share * strength)
                topic[other.id] = max(topic.get(other.id, 0), strength)
        for entry, strength in best.items():
            scores[entry] += term.weight * (strength + _SHARE_OF_THE_TOPIC * topic[entry])
        for entry in () if term.is_boilerplate else covering:
            covered[entry] += term.weight
    whole = sum(term.weight for term in query.terms if not term.is_boilerplate) or 1
    scored = [
        Scored(
            each.id, query.boost(each.terms, each.time, scores[each.id]), covered[each.id] / whole
        )
        for each in candidates
    ]
    return sorted((each for each in scored if each.score), key=lambda each: (-each.score, -each.id))


def _strengths(term: Term, candidates: Sequence[Candidate]) -> Iterable[tuple[Candidate, float]]:
    spaced = f" {term.text} "
    for each in candidates:
        if times := each.terms.count(spaced) or int(each.id in term.found_in):
            counted = min(each.length, MOST_TERMS_IN_ORDER)
            length = 1 - _LENGTH_MATTERS + _LENGTH_MATTERS * counted / _USUAL_LENGTH
            yield each, times * (_SATURATION + 1) / (times + _SATURATION * length)
