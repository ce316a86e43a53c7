"""A turn's events in words, for any frontend that shows text."""

from typing import Any

from msgspec import DecodeError, json

from shepherd_svc.agent.events import Spent
from shepherd_svc.chat.messages import ToolCall

_LONGEST_VALUE, _LONGEST_CALL = 160, 400


def arguments_of(call: ToolCall) -> dict[str, Any]:
    try:
        return json.decode(call.arguments, type=dict[str, Any])
    except (DecodeError, RecursionError):
        return {"INVALID_JSON": call.arguments}


def call_line(call: ToolCall) -> str:
    """Such as `read(path="a.txt")`."""
    arguments = [
        f"{name}={_shortened(json.encode(value).decode(), _LONGEST_VALUE)}"
        for name, value in arguments_of(call).items()
    ]
    return f"{call.name}({_shortened(', '.join(arguments), _LONGEST_CALL)})"


def figures(spent: Spent) -> str:
    about = "about " if spent.estimated else ""
    cached = f" ({spent.cached:,} cached)" if spent.cached else ""
    cost = f", {dollars(spent.cost)}" if spent.cost else ""
    return f"{about}{spent.input:,} tokens in{cached}, {spent.output:,} out{cost}"


def dollars(billionths: int) -> str:
    return f"${billionths / 1e9:,.{2 if billionths >= 1e9 else 4 if billionths >= 1e6 else 6}f}"


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}..."
