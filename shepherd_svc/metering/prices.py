"""What a model's tokens cost: by the provider's `pricing`, or else by genai-prices' data."""

import re
from datetime import date
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files
from typing import Any

from msgspec import Raw, Struct, json

from shepherd_svc.chat.events import Usage
from shepherd_svc.config.limits import Pricing, Rates
from shepherd_svc.config.presets import LOCAL_TYPES
from shepherd_svc.system.days import DAY, day_of

# Costs are whole billionths of a dollar, so that sums and reservations come out exact.
NANO = 10**9
_NANO_PER_TOKEN = NANO / 10**6
_MOST_MODELS = 1024

_VENDOR_OF_TYPE = {
    "azure": "azure",
    "grok": "x-ai",
    "openrouter": "openrouter",
    "together": "together",
}
# Nobody can host these themselves, so behind any address they cost what their makers charge.
_CLOSED_MODELS = {
    "openai": re.compile(r"(chat)?gpt-(?!oss)|o\d|text-embedding-(3|ada)"),
    "anthropic": re.compile("claude-"),
    "google": re.compile("gemini-"),
    "x-ai": re.compile("grok-"),
}


class Tier(Struct, frozen=True, array_like=True):
    """Dollars for a million tokens, once the input is longer than `above`."""

    above: int
    input: float
    output: float
    cached: float
    cache_written: float
    # For a million of each of a usage's extras, on top of those.
    surcharges: dict[str, float] = {}


class Tariff(Struct, frozen=True):
    tiers: list[Tier]
    since: date | None = None
    # The UTC seconds of each day between which it applies.
    hours: tuple[int, int] | None = None

    def applies(self, now: float) -> bool:
        if self.hours:
            start, end = self.hours
            return (now - start) % DAY < (end - start) % DAY
        return self.since is None or now >= day_of(self.since) * DAY


class Price(Struct):
    """The last tariff that applies is in force."""

    tariffs: list[Tariff]
    # Where a service other than the standard one costs more or less.
    services: "dict[str, Price]" = {}
    # The one tier of a price that depends on neither the time nor the length.
    flat: Tier | None = None

    def __post_init__(self) -> None:
        if len(self.tariffs) == len(self.tariffs[0].tiers) == 1:
            self.flat = self.tariffs[0].tiers[0]

    def cost(self, usage: Usage, now: float) -> int:
        price = self.services.get(usage.service, self)
        tier = price.flat or price._tier(usage.input, now)
        fresh = max(usage.input - usage.cached - usage.cache_written, 0)
        read = fresh * tier.input + usage.cached * tier.cached
        written = usage.cache_written * tier.cache_written + usage.output * tier.output
        for name, count in usage.extras:
            written += max(count, 0) * tier.surcharges.get(name, 0)
        return round(max(read + written, 0) * _NANO_PER_TOKEN)

    def most(self, input_tokens: int, output_tokens: int, service: str, now: float) -> int:
        """The cost if nothing is found in the cache and all is written to it."""
        price = self.services.get(service, self)
        tier = price.flat or price._tier(input_tokens, now)
        dearest = max(tier.input, tier.cache_written)
        return round((input_tokens * dearest + output_tokens * tier.output) * _NANO_PER_TOKEN)

    def _tier(self, input_tokens: int, now: float) -> Tier:
        tiers = self.tariffs[0].tiers
        for tariff in self.tariffs[1:]:
            if tariff.applies(now):
                tiers = tariff.tiers
        return [tier for tier in tiers if tier.above < input_tokens or not tier.above][-1]


class PriceList:
    """One provider's prices."""

    def __init__(self, pricing: Pricing, kind: str, url: str) -> None:
        self._pricing = pricing
        self._kind = kind
        self._url = url
        self._known: dict[tuple[str, str], Price | None] = {}

    def of(self, model: str, answered_as: str = "") -> Price | None:
        """A deployment's name is arbitrary, so the model that its reply names goes first."""
        try:
            return self._known[answered_as, model]
        except KeyError:
            if len(self._known) >= _MOST_MODELS:
                self._known.clear()
        price = self._known[answered_as, model] = self._look_up(model, answered_as)
        if price:  # for reservations, and for calls that end before their reply names a model
            self._known["", model] = price
        return price

    def _look_up(self, model: str, answered_as: str) -> Price | None:
        pricing = self._pricing
        by_name = {pattern.lower(): rates for pattern, rates in pricing.models.items()}
        for name in filter(None, (model.lower(), answered_as.lower())):
            matching = (rates for pattern, rates in by_name.items() if fnmatchcase(name, pattern))
            if rates := by_name.get(name) or next(matching, None):
                return _configured(rates)
        if (own := _configured(pricing)) and not pricing.dynamic:
            return own
        return self._published(answered_as) or self._published(model) or own

    def _published(self, model: str) -> Price | None:
        if not model or self._kind in (*LOCAL_TYPES, "ollama"):
            return None
        model = model.lower().removeprefix("models/")
        vendors = _table().vendors
        by_address = (name for name, each in vendors.items() if re.match(each.address, self._url))
        by_name = (name for name, pattern in _CLOSED_MODELS.items() if pattern.match(model))
        vendor = _VENDOR_OF_TYPE.get(self._kind) or next(by_address, None) or next(by_name, None)
        return published_price(vendor, model) if vendor else None


def published_price(vendor: str, model: str) -> Price | None:
    for seller in (vendor, *_table().vendors[vendor].fallbacks):
        for clause, raw in _models(seller):
            if matches(clause, model):
                services = json.decode(raw, type=dict[str, list[Tariff]])
                priced = {
                    name: Price(tariffs)
                    for name, tariffs in services.items()
                    if all(tariff.tiers for tariff in tariffs)
                }
                return Price(priced.pop("").tariffs, priced) if "" in priced else None
    return None


def _configured(rates: Rates) -> Price | None:
    prompt, completion = rates.prompt_per_million, rates.completion_per_million
    if prompt is None or completion is None:
        return None
    given = (rates.cached_per_million, rates.cache_write_per_million)
    cached, written = (prompt if rate is None else rate for rate in given)
    return Price([Tariff([Tier(0, prompt, completion, cached, written)])])


class _Vendor(Struct):
    address: str
    fallbacks: list[str]
    models: Raw


class _Table(Struct):
    vendors: dict[str, _Vendor]


@cache
def _table() -> _Table:
    """scripts/hatch_build.py writes this file."""
    return json.decode(files(__package__).joinpath("prices.json").read_bytes(), type=_Table)


@cache
def _models(vendor: str) -> list[tuple[Any, Raw]]:
    return json.decode(_table().vendors[vendor].models, type=list[tuple[Any, Raw]])


def matches(clause: tuple[str, Any], model: str) -> bool:
    match clause:
        case "or_", clauses:
            return any(matches(each, model) for each in clauses)
        case "and_", clauses:
            return all(matches(each, model) for each in clauses)
        case "starts_with", text:
            return model.startswith(text)
        case "ends_with", text:
            return model.endswith(text)
        case "contains", text:
            return text in model
        case "regex", pattern:
            return re.search(pattern, model) is not None
    return bool(model == clause[1])
