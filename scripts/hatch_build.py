"""Writes genai-prices' token prices and windows into the package as it is built or installed.

Importing that library would double the server's memory, and its data is all that is needed.
"""

import json
from pathlib import Path

from genai_prices import types
from genai_prices.data_snapshot import get_snapshot
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

TABLE = "shepherd_svc/metering/prices.json"


class PriceTable(BuildHookInterface):
    def initialize(self, version, build_data):
        vendors = {vendor.id: vendor for vendor in get_snapshot().providers}
        table = {
            "source": "https://github.com/pydantic/genai-prices, MIT licence",
            "vendors": {name: _vendor(vendor) for name, vendor in vendors.items()},
            # Other providers list their own.
            "windows": {name: _windows(vendors[name], vendors) for name in ("openai", "azure")},
        }
        Path(self.root, TABLE).write_text(json.dumps(table, separators=(",", ":")))
        build_data["artifacts"].append(TABLE)


def _vendor(vendor):
    return {
        "address": vendor.api_pattern,
        "fallbacks": vendor.fallback_model_providers or [],
        "models": [[_clause(model.match), _tariffs(model.prices)] for model in vendor.models],
    }


def _windows(vendor, vendors):
    sellers = [vendor, *(vendors[name] for name in vendor.fallback_model_providers or [])]
    models = [model for seller in sellers for model in seller.models]
    return [[_clause(model.match), model.context_window] for model in models]


def _clause(clause):
    ((test, operand),) = vars(clause).items()
    if isinstance(operand, list):
        return [test, [_clause(each) for each in operand]]
    return [test, operand if test == "regex" else operand.lower()]


def _tariffs(prices):
    if isinstance(prices, types.ModelPrice):
        return [{"tiers": _tiers(prices)}]
    return [{"tiers": _tiers(each.prices), **_when(each.constraint)} for each in prices]


def _when(constraint):
    if isinstance(constraint, types.StartDateConstraint):
        return {"since": constraint.start_date.isoformat()}
    if isinstance(constraint, types.TimeOfDateConstraint):
        ends = (constraint.start_time, constraint.end_time)
        return {"hours": [_utc_seconds(end) for end in ends]}
    return {}


def _utc_seconds(time):
    offset = time.utcoffset().total_seconds() if time.utcoffset() else 0
    return int(time.hour * 3600 + time.minute * 60 + time.second - offset) % 86400


def _tiers(price):
    """Empty where tokens are not what is charged for."""
    rates = [price.input_mtok, price.output_mtok, price.cache_read_mtok, price.cache_write_mtok]
    if rates[0] is None:
        return []
    rates = [rates[0], rates[1] or 0, *(rates[0] if rate is None else rate for rate in rates[2:])]
    starts = {tier.start for rate in rates for tier in getattr(rate, "tiers", ())}
    return [[start, *(_rate_past(rate, start) for rate in rates)] for start in sorted({0, *starts})]


def _rate_past(rate, tokens):
    if not isinstance(rate, types.TieredPrices):
        return float(rate)
    return float([rate.base, *(tier.price for tier in rate.tiers if tier.start <= tokens)][-1])
