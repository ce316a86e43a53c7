import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shepherd_svc.chat.errors import Fault
from shepherd_svc.wire.faults import classify
from tests.support.shepherd import HELLO
from tests.support.upstream import refusal

BILLING = "You exceeded your current quota, please check your plan and billing details."


@pytest.mark.parametrize(
    ("status", "error", "fault"),
    [
        (400, {"message": "x", "code": "context_length_exceeded"}, Fault.OVERFLOW),
        (400, {"message": "This model's maximum context length is 8 tokens."}, Fault.OVERFLOW),
        (400, {"message": "prompt is too long: 9 tokens > 8 maximum"}, Fault.OVERFLOW),
        (400, {"message": "input length and `max_tokens` exceed context limit"}, Fault.OVERFLOW),
        (400, {"message": "The input token count (9) exceeds the maximum number"}, Fault.OVERFLOW),
        (500, {"message": "Context size has been exceeded."}, Fault.OVERFLOW),
        (400, "the input length exceeds the context length", Fault.OVERFLOW),
        (429, {"message": "Too many tokens per day; prompt is too long"}, Fault.RATE_LIMIT),
        (400, {"message": "Too many tokens, please wait before trying again."}, Fault.RATE_LIMIT),
        (429, {"message": BILLING, "details": [{"quotaId": "TokensPerMinute"}]}, Fault.RATE_LIMIT),
        (429, {"message": BILLING, "details": [{"quotaId": "RequestsPerDay"}]}, Fault.QUOTA),
        (429, {"message": BILLING, "code": "insufficient_quota"}, Fault.QUOTA),
        (429, {"message": "This month's allowance is spent."}, Fault.QUOTA),
        (400, {"message": "Your credit balance is too low"}, Fault.QUOTA),
        (402, {"message": "Pay"}, Fault.QUOTA),
        (401, {"message": "No"}, Fault.PROVIDER_AUTH),
        (400, {"message": "No", "details": [{"reason": "API_KEY_INVALID"}]}, Fault.PROVIDER_AUTH),
        (400, {"message": "Filtered", "code": "content_filter"}, Fault.CONTENT_FILTER),
        (400, {"message": "Unrecognized argument: insufficient_quota"}, Fault.BAD_REQUEST),
        (400, {"message": "API_KEY_INVALID: Extra inputs are not permitted"}, Fault.BAD_REQUEST),
        (400, {"message": "Bad schema in ('monthly', 'limit')"}, Fault.BAD_REQUEST),
        (500, {"message": "Failed to parse messages: Missing 'role'"}, Fault.BAD_REQUEST),
        (422, {"message": "Odd"}, Fault.BAD_REQUEST),
        (529, {"message": "Overloaded"}, Fault.OUTAGE),
        (200, {"message": "Overloaded", "type": "overloaded_error"}, Fault.OUTAGE),
        (200, {"message": "Odd", "code": 400}, Fault.BAD_REQUEST),
    ],
)
def test_each_providers_wording(status, error, fault):
    for envelope in ({"error": error}, [{"error": error}]):
        classified = classify(status, json.dumps(envelope).encode(), "any")
        assert classified.fault is fault
        assert classified.message == (error if isinstance(error, str) else error["message"])


@given(
    status=st.sampled_from([200, 400, 429, 503]),
    body=st.binary()
    | st.from_regex(r'\{"error":(\[\]|5|null|\{"code":\w+\})\}', fullmatch=True).map(str.encode),
)
def test_any_body_gives_an_error_with_a_message(status, body):
    error = classify(status, body, "any")
    assert error.message
    assert 400 <= error.status < 600


def test_overflow_is_worded_so_that_each_client_knows_it(hub, mock):
    mock.always(refusal(400, "the input length exceeds the context length"))
    asked = HELLO | {"model": "ollama/m"}
    assert (
        hub.post("/v1/chat/completions", asked).json()["error"]["code"] == "context_length_exceeded"
    )
    assert (
        hub.post("/v1/messages", asked).json()["error"]["message"].startswith("prompt is too long")
    )


def test_geminis_retry_delay_becomes_retry_after(hub, mock):
    error = {"error": {"message": "Wait", "details": [{"retryDelay": "34.4s"}]}}
    mock.once(lambda seen: seen.send(429, error))
    assert hub.chat(model="gemini/m").headers["Retry-After"] == "35"
