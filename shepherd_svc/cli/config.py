"""`shepherd config`."""

import json
import sys

import typer
from typer import Context

from shepherd_svc.cli.common import TAKES_ANY_VALUE, AsJson, as_text, home_of, show_record

app = typer.Typer(
    name="config", help="Settings. `config KEY` gets one; `config KEY VALUE` sets it."
)


@app.command()
def show(context: Context, as_json: AsJson = False) -> None:
    """Show every setting."""
    from shepherd_svc.commands.settings import all_settings

    show_record(all_settings(home_of(context)), as_json)


@app.command()
def get(context: Context, key: str, as_json: AsJson = False) -> None:
    """Show one setting."""
    from shepherd_svc.commands.settings import one_setting

    value = one_setting(home_of(context), key)
    print(json.dumps(value) if as_json else as_text(value))


@app.command("set", context_settings=TAKES_ANY_VALUE)
def set_value(context: Context, key: str, value: str) -> None:
    """Change a setting."""
    from shepherd_svc.commands.settings import change_setting, is_used

    show_record({key: change_setting(home_of(context), key, value)}, as_json=False)
    if not is_used(key):
        print("Saved for the C++ Shepherd. The gateway does not use it.", file=sys.stderr)


@app.command()
def unset(context: Context, key: str) -> None:
    """Put a setting back to its default."""
    from shepherd_svc.commands.settings import change_setting

    show_record({key: change_setting(home_of(context), key, None)}, as_json=False)
