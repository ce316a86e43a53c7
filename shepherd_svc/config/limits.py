"""What a key or a provider may use, and what a provider charges."""

from typing import Annotated

from msgspec import Meta, Struct

Amount = Annotated[float, Meta(ge=0, le=1e15)]


class Limits(Struct, frozen=True, omit_defaults=True):
    """None is no limit. Days and months are UTC."""

    rps: float | None = None
    rpm: float | None = None
    tpm: float | None = None
    concurrency: float | None = None
    usd_per_day: float | None = None
    usd_per_month: float | None = None
    tokens_per_day: float | None = None
    tokens_per_month: float | None = None
    # The part of a budget at which the log says that it is running out.
    warn_at: float = 0.85

    @property
    def has_money_budget(self) -> bool:
        return self.usd_per_day is not None or self.usd_per_month is not None

    @property
    def has_budget(self) -> bool:
        tokens = self.tokens_per_day is not None or self.tokens_per_month is not None
        return tokens or self.has_money_budget


class RateLimits(Struct, frozen=True, omit_defaults=True):
    """A provider's limits, as the C++ Shepherd writes them: 0 is no limit."""

    requests_per_second: Amount = 0
    requests_per_minute: Amount = 0
    tokens_per_minute: Amount = 0
    tokens_per_day: Amount = 0
    tokens_per_month: Amount = 0
    max_cost_per_month: Amount = 0
    warning_threshold: Annotated[float, Meta(ge=0, le=1)] = 0.85

    def as_limits(self) -> Limits:
        return Limits(
            rps=self.requests_per_second or None,
            rpm=self.requests_per_minute or None,
            tpm=self.tokens_per_minute or None,
            tokens_per_day=self.tokens_per_day or None,
            tokens_per_month=self.tokens_per_month or None,
            usd_per_month=self.max_cost_per_month or None,
            warn_at=self.warning_threshold,
        )


class Rates(Struct, frozen=True, omit_defaults=True):
    """US dollars for a million tokens. The cache rates default to the prompt's."""

    prompt_per_million: Amount | None = None
    completion_per_million: Amount | None = None
    cached_per_million: Amount | None = None
    cache_write_per_million: Amount | None = None


class Pricing(Rates, frozen=True, omit_defaults=True):
    """Rates for all of a provider's models, and by name or glob for those that differ."""

    models: dict[str, Rates] = {}
    # The published price goes first, and the rates here serve for models that have none.
    dynamic: bool = False
