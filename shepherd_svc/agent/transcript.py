"""A message as plain text."""

from shepherd_svc.chat.messages import File, Image, Message, Part, Text, ToolCall, ToolResult
from shepherd_svc.system.terminal import printable_lines


def spoken(message: Message) -> tuple[str, str]:
    """Who said it, and what. Reasoning is left out, and an attachment is only named."""
    from_tool = any(type(part) is ToolResult for part in message.parts)
    return "tool" if from_tool else message.role, "\n".join(filter(None, map(_text, message.parts)))


def _text(part: Part) -> str:
    match part:
        case Text():
            return part.text
        case ToolCall():
            return f"{part.name}({part.arguments})"
        case ToolResult():
            return "Error: " * part.is_error + "\n".join(map(_text, part.parts()))
        case Image() | File():
            return f"[{part.media_type}]"
    return ""


def as_paragraph(who: str, text: str) -> str:
    return printable_lines(f"{who}: {text}\n\n")
