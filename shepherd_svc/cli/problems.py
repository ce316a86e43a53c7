"""Words for whatever has stopped a command."""

import click

from shepherd_svc.cli.cpp_flags import explain_flag
from shepherd_svc.system.errors import nearest, os_problem


def problem_of(error: Exception) -> str:
    match error:
        case click.NoSuchOption():
            return explain_flag(error.option_name) or _misspelt(error)
        case click.UsageError():
            return f"{error.format_message()} See `{_command(error)} --help`."
        case click.Abort():
            return "Cancelled."
        case OSError():
            return os_problem(error)
    return str(error)


def _misspelt(error: click.NoSuchOption) -> str:
    parameters = error.ctx.command.params if error.ctx else []
    flags = [flag for parameter in parameters for flag in parameter.opts]
    begun = [flag for flag in flags if flag.startswith(error.option_name)]
    guess = min(begun, key=len) if begun else nearest(error.option_name, flags, 0.7)
    advice = f"Did you mean {guess}?" if guess else f"See `{_command(error)} --help`."
    return f"There is no flag {error.option_name}. {advice}"


def _command(error: click.UsageError) -> str:
    return error.ctx.command_path.replace("/ ", "/") if error.ctx else "shepherd"
