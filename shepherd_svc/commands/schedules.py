"""`shepherd sched`: the parts that need more than the schedules themselves."""

import re
import time

from msgspec import Struct, structs

from shepherd_svc.commands import tools
from shepherd_svc.commands.home import Home
from shepherd_svc.commands.providers import find_provider
from shepherd_svc.commands.secrets import forget_secrets, stored_secret
from shepherd_svc.config.hosts import HostRule
from shepherd_svc.config.providers import from_environment
from shepherd_svc.config.secrets import REFERENCE
from shepherd_svc.sched.schedules import Book, Schedule, Terms
from shepherd_svc.sched.times import read_timing
from shepherd_svc.system.errors import SetupError
from shepherd_svc.system.paths import user_path
from shepherd_svc.system.spans import seconds_in


class Options(Struct, kw_only=True):
    """As they were typed."""

    zone: str
    alone: bool
    provider: str | None
    tools: tuple[str, ...]
    allow_read: tuple[str, ...]
    allow_net: tuple[str, ...]
    webhook: str | None
    command: str | None
    timeout: str | None
    rounds: int | None
    tokens: int | None


def add_schedule(
    home: Home, book: Book, name: str, when: str, prompt: str, given: Options, *, is_remote: bool
) -> Schedule:
    terms = Terms(
        read_timing(when, given.zone, time.time()),
        prompt,
        alone=bool(given.alone or given.provider or given.tools),
        provider=given.provider or "",
        tools=given.tools,
        allow_read=given.allow_read,
        allow_net=given.allow_net,
        webhook=given.webhook or "",
        command=given.command or "",
    )
    if is_remote and terms.reaches_out:
        raise SetupError("Rights, a webhook and a command can be given only on the server itself.")
    config = home.config.load()
    if given.provider and given.provider not in config.aliases:
        find_provider(config.providers or from_environment(), given.provider.partition("/")[0])
    # An MCP server's tools are known only while it runs.
    names = [each for each in given.tools if each != "none" and ":" not in each]
    own = tools.descriptions(home, structs.replace(config, mcp_servers=[]))
    tools.check_names(names, list(own))
    if missing := next((each for each in given.allow_read if not user_path(each).exists()), None):
        raise SetupError(f"--allow-read {missing}: it does not exist. Name the folder above it.")
    for host in given.allow_net:
        HostRule.read(host)
    limits = {"seconds": _seconds(given.timeout), "rounds": given.rounds, "tokens": given.tokens}
    readable = [tools.allowable(home, config, path, writing=False) for path in given.allow_read]
    webhook = _stored_webhook(home, given.webhook)
    terms = structs.replace(terms, allow_read=tuple(readable), webhook=webhook)
    try:
        return book.add(name, structs.replace(terms, **{k: v for k, v in limits.items() if v}))
    except SetupError:
        forget_secrets(home, [terms.webhook])
        raise


def remove_schedule(home: Home, book: Book, name: str) -> Schedule:
    removed = book.remove(name)
    forget_secrets(home, [removed.terms.webhook])
    return removed


def _seconds(text: str | None) -> float | None:
    if text is None:
        return None
    if not (seconds := seconds_in(text) or seconds_in(f"{text}s")):
        raise SetupError(
            f"--timeout '{text}' is not a length of time. Give one such as 90s or 10m."
        )
    return seconds


def _stored_webhook(home: Home, url: str | None) -> str:
    if url and not (REFERENCE.search(url) or re.match(r"https?://\w", url.strip())):
        raise SetupError("--webhook must be an http:// or https:// URL, or '${VAR}'.")
    return str(stored_secret(home, url or ""))
