"""The `shepherd` command. Whatever is slow to import is imported by the command that needs it."""

import io
import os
import re
import sys

import click

from shepherd_svc.cli import ctl, engine, pair
from shepherd_svc.cli.arguments import rewritten
from shepherd_svc.cli.problems import problem_of
from shepherd_svc.cli.root import shepherd
from shepherd_svc.cli.subcommands import SUBCOMMANDS
from shepherd_svc.system.errors import SetupError
from shepherd_svc.system.terminal import printable

_LEADS_TO_A_SECRET = re.compile(r"api.key|^(client_)?secret$|^s?mcp$")

for command in (*SUBCOMMANDS, engine.group, ctl.group, pair.pair):
    shepherd.add_command(command)


def main() -> None:
    arguments = sys.argv[1:]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a locale may lack a name's letters
    if any(map(_LEADS_TO_A_SECRET.search, arguments)):
        from setproctitle import setproctitle

        setproctitle("shepherd")  # takes the key out of `ps`
    try:
        if any("\udc80" <= char <= "\udcff" for word in arguments for char in word):
            raise SetupError("An argument is not UTF-8 text. Check the terminal's encoding.")
        sys.exit(shepherd(rewritten(arguments, shepherd), "shepherd", standalone_mode=False))
    except (click.ClickException, click.Abort, SetupError, OSError) as error:
        problem = problem_of(error)
        code = 130 if isinstance(error.__cause__, KeyboardInterrupt) else 1
    print("Error:", os.linesep.join(map(printable, problem.splitlines())), file=sys.stderr)
    sys.exit(code)
