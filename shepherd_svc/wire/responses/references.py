"""The stored objects that a Responses request refers to."""

from msgspec import DecodeError, Raw, Struct, json

from shepherd_svc.chat.errors import bad_request
from shepherd_svc.wire.body import Body, value_at
from shepherd_svc.wire.freeform import ABSENT, given


class _Item(Struct):
    id: str | None = None
    type: str | None = None
    role: str | None = None
    encrypted_content: Raw = ABSENT


_ITEMS = json.Decoder(list[_Item] | str | None)


class Reference(Struct):
    field: str
    # False for a reasoning item, which a provider looks up only if it has stored it.
    certain: bool = True


def stored_references(body: Body) -> dict[str, Reference]:
    conversation = value_at(body, "conversation")
    if isinstance(conversation, dict):
        conversation = conversation.get("id", "?")
    named = {"previous_response_id": value_at(body, "previous_response_id")}
    named["conversation"] = conversation
    references = {str(name): Reference(field) for field, name in named.items() if name is not None}
    for field in ("input", "items"):
        try:
            items = _ITEMS.decode(body.get(field, b"null"))
        except (DecodeError, UnicodeDecodeError) as error:
            raise bad_request(f"`{field}` is not valid: {error}.", field) from None
        for item in items if isinstance(items, list) else ():
            if item.id and (item.type == "item_reference" or not (item.type or item.role)):
                references[item.id] = Reference(field)
            elif item.id and item.type == "reasoning" and not given(item.encrypted_content):
                references.setdefault(item.id, Reference(field, certain=False))
    return references
