from datetime import UTC, datetime

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot

from shepherd_svc.chat.events import Usage
from shepherd_svc.config.limits import Pricing, Rates
from shepherd_svc.metering.prices import NANO, PriceList, published_price

MILLION = Usage(input=10**6)


@pytest.mark.parametrize(
    "vendor",
    ["openai", "azure", "anthropic", "google", "x-ai", "deepseek", "together", "openrouter"],
)
def test_each_published_price_is_the_librarys(vendor):
    models = next(each for each in get_snapshot().providers if each.id == vendor).models
    priced = [model.id for model in models if published_price(vendor, model.id.lower())]
    assert len(priced) > len(models) / 2
    for model in priced:
        for hour, tokens in ((3, 5000), (20, 300_000)):
            when = datetime(2027, 1, 5, hour, tzinfo=UTC)
            theirs = genai_prices.Usage(
                input_tokens=tokens,
                output_tokens=700,
                cache_read_tokens=900,
                cache_write_tokens=300,
            )
            expected = genai_prices.calc_price(
                theirs, model, provider_id=vendor, genai_request_timestamp=when
            )
            if expected.model_price.requests_kcount:
                continue  # fees by the request are not counted
            cost = published_price(vendor, model.lower()).cost(
                Usage(tokens, 700, 900, 300), when.timestamp()
            )
            assert cost / NANO == pytest.approx(float(expected.total_price), abs=1e-8), model


def dollars(prices, *names):
    price = prices.of(*names)
    return price and price.cost(MILLION, now=1.8e9) / NANO


def test_an_unknown_price_is_none_and_a_self_hosted_model_has_no_published_one():
    behind_a_proxy = PriceList(Pricing(), "openai", "http://127.0.0.1:1/v1")
    assert dollars(behind_a_proxy, "gpt-4o") == 2.5
    assert [dollars(behind_a_proxy, name) for name in ("mine", "gpt-oss-20b", "deepseek-chat")] == [
        None
    ] * 3
    assert dollars(PriceList(Pricing(), "ollama", ""), "gpt-4o") is None


def test_the_model_that_answered_outranks_a_deployments_name():
    assert dollars(PriceList(Pricing(), "azure", ""), "gpt-4o-mini", "gpt-4o-2024-08-06") == 2.5


def test_the_providers_pricing_goes_first_unless_it_is_dynamic():
    own = Pricing(9, 9, models={"big*": Rates(20, 20), "big-free": Rates(0, 0)})
    prices = PriceList(own, "azure", "")
    assert [dollars(prices, name) for name in ("gpt-4o", "big-1", "big-free")] == [9, 20, 0]
    dynamic = PriceList(Pricing(9, 9, dynamic=True), "azure", "")
    assert [dollars(dynamic, name) for name in ("gpt-4o", "mine")] == [2.5, 9]


def test_a_deployment_is_priced_as_it_last_answered_and_case_changes_nothing():
    prices = PriceList(Pricing(models={"gpt-4o*": Rates(7, 7), "Big": Rates(9, 9)}), "azure", "")
    assert [
        dollars(prices, *names) for names in (["prod"], ["prod", "gpt-4o-2024"], ["prod"], ["BIG"])
    ] == [None, 7, 7, 9]
