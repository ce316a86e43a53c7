"""`shepherd session`."""

import click
from click import argument

from shepherd_svc.cli.common import home, json_option, root_flag, show_table
from shepherd_svc.system.terminal import printable_lines

group = click.Group("session", help="Stored conversations. `shepherd -s NAME` goes on with one.")


@group.command("list")
@json_option
def list_sessions(as_json: bool) -> None:
    """List the sessions, the latest first."""
    from shepherd_svc.commands.sessions import sessions

    columns = ("name", "updated", "messages", "folder", "begins")
    show_table(sessions(home()), columns, as_json, "No sessions yet. Start one: shepherd")


@group.command()
@argument("name")
@json_option
def show(name: str, as_json: bool) -> None:
    """Print a session whole; with --json, a message a line."""
    import json

    from msgspec import to_builtins

    from shepherd_svc.agent.transcript import spoken
    from shepherd_svc.commands.sessions import transcript

    for message in transcript(home(), name):
        if as_json:
            print(json.dumps(to_builtins(message)))
        else:
            print(printable_lines("{}: {}\n".format(*spoken(message))))


@group.command()
@argument("name")
def remove(name: str) -> None:
    """Delete a session, and its messages in memory."""
    from shepherd_svc.commands import sessions

    sessions.remove(home(), name, root_flag("memory_database"))
    print(f"Removed session '{name}'.")
