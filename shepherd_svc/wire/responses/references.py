"""The stored objects that a Responses request refers to."""

from msgspec import DecodeError, Struct, json

from shepherd_svc.chat.errors import bad_request
from shepherd_svc.wire.body import Body, value_at


class _Item(Struct):
    id: str | None = None
    type: str | None = None
    role: str | None = None


_ITEMS = json.Decoder(list[_Item] | str | None)


def stored_references(body: Body) -> dict[str, str]:
    """Maps each id to the field that names it."""
    conversation = value_at(body, "conversation")
    if isinstance(conversation, dict):
        conversation = conversation.get("id", "?")
    named = {"previous_response_id": value_at(body, "previous_response_id")}
    named["conversation"] = conversation
    references = {str(name): field for field, name in named.items() if name is not None}
    for field in ("input", "items"):
        try:
            items = _ITEMS.decode(body.get(field, b"null"))
        except (DecodeError, UnicodeDecodeError) as error:
            raise bad_request(f"`{field}` is not valid: {error}.", field) from None
        for item in items if isinstance(items, list) else ():
            if item.id and (item.type == "item_reference" or not (item.type or item.role)):
                references[item.id] = field
    return references
