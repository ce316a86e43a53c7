"""The `shepherd` command. Whatever is slow to import is imported by the command that needs it."""

import io
import os
import sys

import click

from shepherd_svc.cli import alias, apikey, config, engine, provider, usage
from shepherd_svc.cli.arguments import rewritten
from shepherd_svc.cli.cpp_flags import explain_flag
from shepherd_svc.cli.root import shepherd
from shepherd_svc.system.errors import SetupError, nearest
from shepherd_svc.system.terminal import printable

_GROUPS = (provider.group, alias.group, apikey.group, config.group, engine.group)
for command in (*_GROUPS, usage.usage, usage.audit):
    shepherd.add_command(command)


def main() -> None:
    arguments = sys.argv[1:]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a locale may lack a name's letters
    if any("api-key" in word or "api_key" in word for word in arguments):
        from setproctitle import setproctitle

        setproctitle("shepherd")  # takes the key out of `ps`
    try:
        if any("\udc80" <= char <= "\udcff" for word in arguments for char in word):
            raise SetupError("An argument is not UTF-8 text. Check the terminal's encoding.")
        sys.exit(shepherd(rewritten(arguments, _GROUPS), "shepherd", standalone_mode=False))
    except click.NoSuchOption as error:
        problem = explain_flag(error.option_name) or _misspelt(error)
    except click.UsageError as error:
        problem = f"{error.format_message()} See `{_command(error)} --help`."
    except SetupError as error:
        problem = str(error)
    except OSError as error:
        problem = f"{error.filename or 'A file or socket'}: {error.strerror or error}."
    except click.Abort:
        problem = "Cancelled."
    print("Error:", os.linesep.join(map(printable, problem.splitlines())), file=sys.stderr)
    sys.exit(1)


def _misspelt(error: click.NoSuchOption) -> str:
    parameters = error.ctx.command.params if error.ctx else []
    flags = [flag for parameter in parameters for flag in parameter.opts]
    begun = [flag for flag in flags if flag.startswith(error.option_name)]
    guess = min(begun, key=len) if begun else nearest(error.option_name, flags, 0.7)
    advice = f"Did you mean {guess}?" if guess else f"See `{_command(error)} --help`."
    return f"There is no flag {error.option_name}. {advice}"


def _command(error: click.UsageError) -> str:
    return error.ctx.command_path if error.ctx else "shepherd"
