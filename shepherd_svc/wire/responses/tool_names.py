"""Responses groups tools in namespaces. Everywhere else a tool has one flat name."""

# No legal name holds this, so a flat name splits back in one way only.
_JOINT = "::"
# Codex's name for "no namespace".
_DEFAULT = "functions"


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}{_JOINT}{name}" if namespace and namespace != _DEFAULT else name


def name_fields(flat: str) -> dict[str, str]:
    namespace, _, name = flat.rpartition(_JOINT)
    return {"namespace": namespace, "name": name} if namespace else {"name": name}
