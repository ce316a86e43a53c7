"""`shepherd doctor`, `backup`, `restore` and `completion`."""

import json
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import click
from click import argument, option

from shepherd_svc.cli.common import FILE, home, json_option
from shepherd_svc.system.errors import SetupError
from shepherd_svc.system.paths import acts_for_service, user_path
from shepherd_svc.system.terminal import printable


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
@argument("file", type=FILE, required=False)
@click.pass_context
def backup(context: click.Context, file: Path | None) -> None:
    """Save the config, secrets, keys and databases, even while serving. `-` is standard output."""
    from shepherd_svc.commands.backup import write_backup
    from shepherd_svc.system.files import replacing

    file, is_piped = user_path(file or "."), file == Path("-")
    if file.is_dir():
        file /= time.strftime("shepherd-%F-%H%M%S.tar.gz")
    if not (is_piped or file.parent.is_dir()):
        raise SetupError(f"There is no folder {file.parent}.")
    if is_piped and sys.stdout.isatty():
        raise SetupError("Standard output is a terminal. Name a file, or add a pipe.")
    with nullcontext(sys.stdout.buffer) if is_piped else replacing(file) as output:
        if acts_for_service(sys.argv):  # whose user may not be able to write there
            from shepherd_svc.system.account import Account

            if code := Account.installed().run(["backup", "-"], stdout=output):
                context.exit(code)
        else:
            write_backup(home(), output)
    if not is_piped:
        print(f"Wrote {printable(str(file))}. It holds your secrets and their key: keep it safe.")


@click.command()
@argument("file", type=FILE)
@option("--check", "only_check", is_flag=True, help="Only check it.")
@click.pass_context
def restore(context: click.Context, file: Path, only_check: bool) -> None:
    """Check a backup, and put it in place of the present data, which is moved aside."""
    from shepherd_svc.commands import backup

    with (
        nullcontext(sys.stdin.buffer) if file == Path("-") else user_path(file).open("rb") as given
    ):
        if acts_for_service(sys.argv):
            from shepherd_svc.system.account import Account

            context.exit(
                Account.installed().run(["restore", "-", *["--check"] * only_check], given)
            )
        names, aside = backup.restore(home(), given, only_check=only_check)
    print("It is whole, and has" if only_check else "Restored", printable(", ".join(names)) + ".")
    if aside:
        print(f"What was there before is in {aside}.")


@click.command()
@argument("shell", type=click.Choice(["bash", "zsh", "fish"], False))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print what makes Tab complete commands, as for: eval "$(shepherd completion bash)"."""
    from click.shell_completion import get_completion_class

    kind = get_completion_class(shell)
    assert kind
    print(kind(context.find_root().command, {}, "shepherd", "_SHEPHERD_COMPLETE").source())
