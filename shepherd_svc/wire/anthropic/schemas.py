"""Fits a JSON Schema to what Anthropic can enforce, for structured output and strict tools."""

from typing import Any

from msgspec import Raw, json

_UNSUPPORTED = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "uniqueItems"),
)


def enforceable(schema: Raw, dropped: set[str]) -> Any:
    """Bounds move into the description. Objects are closed, which lets nothing new through."""
    decoded = json.decode(schema)
    waiting = [decoded]
    while waiting:
        node = waiting.pop()
        if isinstance(node, list):
            waiting += node
        if not isinstance(node, dict):
            continue
        if "properties" in node:
            node.setdefault("additionalProperties", False)
        if bounds := {key: node.pop(key) for key in _UNSUPPORTED if _is_refused(key, node)}:
            wanted = json.encode(bounds).decode()
            node["description"] = f"{node.get('description', '')} {wanted}".lstrip()
            dropped.update(bounds)
        waiting += [node.get(key) for key in ("items", "anyOf", "allOf", "oneOf")]
        for key in ("properties", "$defs", "definitions"):
            if isinstance(node.get(key), dict):
                waiting += node[key].values()
    return decoded


def _is_refused(key: str, node: dict[str, Any]) -> bool:
    return key in node and not (key == "minItems" and node[key] in (0, 1))
