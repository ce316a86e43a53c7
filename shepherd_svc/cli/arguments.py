"""Rewrites the spellings that users know into the one that the parser knows."""

import click

from shepherd_svc.cli.cpp_flags import explain_command
from shepherd_svc.system.errors import SetupError, nearest, unknown

_WITHOUT_NAMES = ("ctl", "engine", "memory")
_LISTED_WHEN_BARE = ("alias", "apikey", "sched", "session", "tools")


def rewritten(arguments: list[str], root: click.Group) -> list[str]:
    """A flag that picks files may stand anywhere, and a name may come before its action."""
    config, words = _without(arguments, "-c", "--config")
    for flag in ("--memory-db", "--scheduler"):
        given, words = _without(words, flag)
        config += given
    if words and (advice := explain_command(words[0])):
        raise SetupError(advice)
    if words[:1] == ["help"]:
        return [*words[1:2], "--help"]
    group = root.commands.get(words[0]) if words else None
    if not isinstance(group, click.Group):
        return config + words
    actions = [name for name, command in group.commands.items() if not command.hidden]
    return [*config, words[0], *_action_first(words[0], actions, words[1:])]


def _without(arguments: list[str], *flags: str) -> tuple[list[str], list[str]]:
    for position, word in enumerate(arguments):
        if word == "--":
            break
        if word == flags[0] or word.partition("=")[0] == flags[-1]:
            end = position + (1 if "=" in word else 2)
            if end <= len(arguments):
                return arguments[position:end], arguments[:position] + arguments[end:]
    return [], arguments


def _action_first(group: str, actions: list[str], words: list[str]) -> list[str]:
    if words[:1] == ["help"] or words[1:] == ["help"] or (not words and group in _WITHOUT_NAMES):
        return ["--help"]
    if not words or words == ["--json"]:
        return ["list" if group in _LISTED_WHEN_BARE else "show", *words]
    name, *rest = words
    if name in actions or name.startswith("-") or group in _WITHOUT_NAMES:
        return words
    if group == "config":
        if nearest(name, actions, 0.75):
            raise unknown("action", name, actions)
        return ["set" if rest and rest != ["--json"] else "get", *words]
    if rest and rest[0] in actions:
        return [rest[0], name, *rest[1:]]
    if not rest or rest[0].startswith("-"):
        return ["about", name] if group == "provider" and not rest else ["show", name, *rest]
    if rest[0] == "edit":
        raise SetupError(f"`edit` is replaced by `shepherd {group} {name} set`.")
    raise unknown("action", name if nearest(name, actions) else rest[0], actions)
