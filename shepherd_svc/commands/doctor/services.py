"""The checks of what Shepherd calls and runs."""

import asyncio
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import AsyncExitStack
from pathlib import Path
from threading import Event

from shepherd_svc.auth.owners import Owners
from shepherd_svc.backends.api import ApiBackend
from shepherd_svc.backends.attempt import Shared
from shepherd_svc.backends.endpoints import endpoints_of
from shepherd_svc.backends.factory import connect
from shepherd_svc.backends.signatures import SignatureMemory
from shepherd_svc.chat.errors import ChatError, Fault
from shepherd_svc.commands.doctor.findings import Finding
from shepherd_svc.commands.home import Home
from shepherd_svc.commands.mcp import probe
from shepherd_svc.config.providers import Provider, from_environment
from shepherd_svc.config.settings import Config
from shepherd_svc.store.folder import Folder
from shepherd_svc.system import command
from shepherd_svc.system.errors import SetupError
from shepherd_svc.system.sandbox.jail import Jail, UnconfinedError
from shepherd_svc.tools.places import Places

_PATIENCE_SECONDS = 15


def providers(home: Home, config: Config) -> list[Finding]:
    """Each is asked for its models, which costs nothing. No local model is loaded."""

    async def check_all() -> list[Finding]:
        with tempfile.TemporaryDirectory() as scratch:
            shared = Shared(config.settings, Owners(Folder(Path(scratch))), SignatureMemory())
            chosen = config.providers or from_environment()
            return await asyncio.gather(*(_provider(home, each, shared) for each in chosen))

    none = Finding("fail", "There is no provider.", "shepherd provider add NAME TYPE")
    return asyncio.run(check_all()) or [none]


def sandbox(_: Home, config: Config) -> Iterator[Finding]:
    jail = Jail(Places(()).system, [])
    # It exits with 0 only if it runs, and can't read what any process could.
    script = "if (: </proc/sys/kernel/ostype) 2>&-; then exit 1; fi"
    trial = command.Command(["/bin/sh", "-c", script], Path("/"), {}, 5, jail)
    try:
        if command.run(trial, lambda _: None, Event()) != 0:
            raise UnconfinedError("a trial command did not behave as it should in it")
        yield Finding("ok", "The sandbox works.")
    except UnconfinedError as reason:
        advice = "Use Linux 5.13 or newer, with `landlock` in the kernel's lsm= list."
        yield Finding("warn", f"There is no sandbox: {reason}.", advice)
    if config.assistant.allow_unconfined:
        advice = "shepherd tools revoke unconfined"
        yield Finding("warn", "Commands may run unconfined if there is no sandbox.", advice)


def mcp_servers(home: Home, config: Config) -> Iterator[Finding]:
    states = asyncio.run(probe(home, config))[1] if config.mcp_servers else {}
    for name, each in states.items():
        if each["state"] == "ready":
            yield Finding("ok", f"MCP server '{name}' has {each['tools']} tools.")
        else:
            text = f"MCP server '{name}': {each['problem'] or 'It is slow to start.'}"
            yield Finding("fail", text, f"Mend it, then: shepherd mcp test {shlex.quote(name)}")


def schedules(home: Home, _: Config) -> Iterator[Finding]:
    usual = home.schedules(None)
    if not usual.database.exists():
        return
    with usual.opened() as book:
        found = book.all()
        last_runs = {each.id: book.runs(each.id, 1) for each in found}
    for each in found:
        name = shlex.quote(each.name)
        if each.state == "pending":
            yield Finding("warn", f"Schedule {name} waits for you.", f"shepherd sched show {name}")
        elif each.state == "enabled" and each.failures:
            text = f"Schedule {name} has failed {each.failures} times in a row."
            yield Finding("warn", text, f"shepherd sched history {name}")
        for run in last_runs[each.id]:
            if run.is_undelivered:
                text = f"Schedule {name} could not deliver its last result: {run.delivery}."
                yield Finding(
                    "warn", text, f"shepherd sched set {name} --webhook URL, or --command"
                )
    if enabled := sum(each.state == "enabled" for each in found):
        if usual.schedulers.is_shown():
            yield Finding("ok", f"A scheduler is at work. Schedules that are on: {enabled}")
        else:
            yield Finding("warn", "Nothing is running the schedules.", "shepherd service install")


async def _provider(home: Home, provider: Provider, shared: Shared) -> Finding:
    about, name = f"Provider '{provider.name}'", shlex.quote(provider.name)
    try:
        async with AsyncExitStack() as stack, asyncio.timeout(_PATIENCE_SECONDS):
            backend = connect(provider, home.secrets, shared).backend
            stack.push_async_callback(backend.close)
            if not isinstance(backend, ApiBackend):
                return Finding("ok", f"{about} has its engine and its model.")
            listed = [card.id for card in await backend.models(0)]
    except (SetupError, TimeoutError) as error:
        text = f"{about}: {str(error) or 'It does not answer.'}"
        return Finding("fail", text)
    except ChatError as error:
        if error.fault is Fault.PROVIDER_AUTH:
            advice = f"shepherd provider {name} set api_key"
            if provider.token_url:
                advice = "Check its token_url, client_id, client_secret and token_scope."
            elif not provider.api_key and endpoints_of(provider).azure:
                advice = (
                    f'Give the identity the role "Cognitive Services OpenAI User", or: {advice}'
                )
            return Finding("fail", f"{about} refuses its key or token, or has none.", advice)
        if error.fault is Fault.NOT_FOUND:
            advice = f"If `shepherd -p {name} -e Hi` fails too, check its base_url."
            return Finding("warn", f"{about} answers, but has no list of models.", advice)
        return Finding(
            "fail",
            f"{about}: {error.message}",
            f"Start it, or: shepherd provider {name} set base_url URL",
        )
    if provider.model and not any(each.startswith(provider.model) for each in listed):
        text = f"{about} does not list its model, {provider.model}."
        return Finding(
            "warn", text, f"If it is not a deployment: shepherd provider {name} set model"
        )
    return Finding("ok", f"{about} answers, and lists {len(listed)} models.")
