"""`shepherd doctor`, `backup`, `restore` and `completion`."""

import json
import sys
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

import click
from click import argument, option

from shepherd_svc.cli.common import FILE, home, json_option
from shepherd_svc.system.errors import SetupError
from shepherd_svc.system.paths import acts_for_service, data_dir, user_path
from shepherd_svc.system.terminal import printable

_INCOMPLETE = 2


@click.command()
@option("--fix", is_flag=True, help="Make the fixes that are safe.")
@json_option
@click.pass_context
def doctor(context: click.Context, fix: bool, as_json: bool) -> None:
    """Check the set-up, and name each fix. The exit code is 1 if something is broken."""
    from shepherd_svc.commands.doctor.examine import examine

    findings = []
    for finding in examine(home(), fix=fix):
        findings.append(finding.record())
        if not as_json:
            print(f"{finding.level:<6}{printable(finding.text)}", flush=True)
            print(end=f"      Fix: {printable(finding.advice)}\n" if finding.advice else "")
    if as_json:
        print(json.dumps(findings, indent=2))
    context.exit(any(each["level"] == "fail" for each in findings))


@click.command()
@argument("file", required=False)
@click.pass_context
def backup(context: click.Context, file: str | None) -> None:
    """Save the config, secrets, keys and databases, even while serving. `-` is standard output."""
    from shepherd_svc.commands.backup import write_backup
    from shepherd_svc.system.account import Account
    from shepherd_svc.system.children import unwind_on_signals

    unwind_on_signals()
    # Not the current folder, where tools may work, and could read the master key in it.
    path = None if file == "-" else _backup_file(file or f"{data_dir() / 'backups'}/")
    with _opened_for_backup(path) as output:
        if acts_for_service(sys.argv):  # whose user may not be able to write there
            code = Account.installed().run(["backup", "-"], stdout=output)
            if code not in (0, _INCOMPLETE):
                context.exit(code)
        else:
            problems = write_backup(own := home(), output)
            with suppress(SetupError):  # a config that can't be read is saved all the same
                if own.store_address.strip().lower() != "sqlite":
                    click.echo(
                        "Keys and usage are in PostgreSQL. Save them with pg_dump.", err=True
                    )
            for problem in problems:
                click.echo(f"The backup is not complete. {printable(problem)}", err=True)
            code = _INCOMPLETE if problems else 0
    if path and path.is_file():
        print(f"Wrote {printable(str(path))}. It holds your secrets and their key.")
        print("Keep a copy on another machine, and none in a folder where tools work.")
    context.exit(code)


def _backup_file(typed: str) -> Path:
    from shepherd_svc.commands.backup import is_backup
    from shepherd_svc.system.files import private_dir

    path = user_path(typed)
    if typed.endswith("/") or path.is_dir():
        return private_dir(path) / time.strftime("shepherd-%F-%H%M%S.tar.gz")
    if not path.parent.is_dir():
        raise SetupError(f"There is no folder {path.parent}.")
    if path.is_file() and path.stat().st_size and not is_backup(path):
        raise SetupError(f"{path} exists, and is no backup. Choose another name.")
    return path


def _opened_for_backup(path: Path | None) -> AbstractContextManager[BinaryIO]:
    from shepherd_svc.system.files import replacing

    if path:  # a device or a pipe is written to, and never replaced
        return path.open("wb") if path.exists() and not path.is_file() else replacing(path)
    if sys.stdout.isatty():
        raise SetupError("Standard output is a terminal. Name a file, or add a pipe.")
    return nullcontext(sys.stdout.buffer)


@click.command()
@argument("file", type=FILE)
@option("--check", "only_check", is_flag=True, help="Only check it.")
@click.pass_context
def restore(context: click.Context, file: Path, only_check: bool) -> None:
    """Check a backup, and put it in place of the present data, which is moved aside."""
    from shepherd_svc.commands import backup
    from shepherd_svc.system.children import unwind_on_signals

    unwind_on_signals()
    with (
        nullcontext(sys.stdin.buffer) if file == Path("-") else user_path(file).open("rb") as given
    ):
        if acts_for_service(sys.argv):
            from shepherd_svc.system.account import Account

            context.exit(
                Account.installed().run(["restore", "-", *["--check"] * only_check], given)
            )
        done = backup.restore(home(), given, only_check=only_check)
    print(
        "It is whole, and has" if only_check else "Restored", printable(", ".join(done.names)) + "."
    )
    if done.keys_kept:
        names = printable(", ".join(done.keys_kept))
        print(f"Keys that were added, changed or removed since then stay so: {names}.")
    if done.aside and (done.aside / "ledger.db").exists():
        print("Usage since the backup no longer counts against budgets.")
    if done.aside:
        print(f"What was there before is in {done.aside}.")


@click.command()
@argument("shell", type=click.Choice(["bash", "zsh", "fish"], False))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print what makes Tab complete commands, as for: eval "$(shepherd completion bash)"."""
    from click.shell_completion import get_completion_class

    kind = get_completion_class(shell)
    assert kind
    print(kind(context.find_root().command, {}, "shepherd", "_SHEPHERD_COMPLETE").source())
