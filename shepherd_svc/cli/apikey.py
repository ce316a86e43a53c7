"""`shepherd apikey`."""

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Context, Option

from shepherd_svc.cli.common import AsJson, home_of, show_record, show_table

if TYPE_CHECKING:
    from shepherd_svc.commands.apikeys import Keys

app = typer.Typer(name="apikey", help="Clients' keys. A running server follows every change.")

Notes = Annotated[str | None, Option(metavar="TEXT", help="A note for yourself.")]
Grants = Annotated[
    list[str] | None,
    Option(metavar="RIGHT", help="A right beyond models: tools, session, metrics or admin."),
]
Models = Annotated[
    list[str] | None,
    Option(metavar="NAMES", help="Only these models, such as 'gpt-4o,claude-*'; or `all`."),
]
Expires = Annotated[
    str | None, Option(metavar="WHEN", help="Such as 30d or 2030-01-31; or `never`.")
]


@app.command("list")
def list_keys(context: Context, as_json: AsJson = False) -> None:
    """List the keys."""
    from shepherd_svc.commands.apikeys import described

    rows = [described(key) for key in _keys(context).all()]
    columns = ("name", "key", "grants", "models", "expires", "notes")
    show_table(rows, columns, as_json, "No keys. Make one: shepherd apikey add NAME")


@app.command("create", hidden=True)
@app.command()
def add(
    context: Context,
    name: str,
    notes: Notes = None,
    grant: Grants = None,
    models: Models = None,
    expires: Expires = None,
    as_json: AsJson = False,
) -> None:
    """Make a key and print it, once."""
    from shepherd_svc.commands.apikeys import KeyChange, described

    keys = _keys(context)
    key, token = keys.add(name, KeyChange(notes=notes, grant=grant, models=models, expires=expires))
    if as_json:
        show_record(described(key) | {"key": token}, as_json)
    else:
        print(f"Name: {key.name}\nKey: {token}\nCopy it now. Only its hash is kept.")


@app.command()
def show(context: Context, name: str, as_json: AsJson = False) -> None:
    """Show a key's rules."""
    from shepherd_svc.commands.apikeys import described

    show_record(described(_keys(context).find(name)), as_json)


@app.command("set")
def set_rules(
    context: Context,
    name: str,
    notes: Notes = None,
    grant: Grants = None,
    revoke: Annotated[list[str] | None, Option(metavar="RIGHT", help="Take a right away.")] = None,
    models: Models = None,
    expires: Expires = None,
    as_json: AsJson = False,
) -> None:
    """Change a key's rules."""
    from shepherd_svc.commands.apikeys import KeyChange, described

    change = KeyChange(notes=notes, grant=grant, revoke=revoke, models=models, expires=expires)
    show_record(described(_keys(context).change(name, change)), as_json)


@app.command()
def remove(context: Context, name: str) -> None:
    """Withdraw a key. Its open streams end."""
    _keys(context).remove(name)
    print(f"Removed key '{name}'.")


def _keys(context: Context) -> "Keys":
    from shepherd_svc.commands.apikeys import Keys

    home = home_of(context)
    store = context.find_root().params["apikey_store"]
    return Keys(home, store or home.config.load().settings.apikey_store)
