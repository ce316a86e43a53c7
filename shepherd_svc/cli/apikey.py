"""`shepherd apikey`."""

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Context, Option

from shepherd_svc.cli.common import AsJson, as_text, home_of, show_record, show_table

if TYPE_CHECKING:
    from shepherd_svc.auth.keys import ClientKey
    from shepherd_svc.commands.apikeys import KeyChange, Keys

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
Rpm = Annotated[str | None, Option(metavar="N", help="Requests a minute; or `none`.")]
Tpm = Annotated[str | None, Option(metavar="N", help="Tokens a minute; or `none`.")]
Concurrency = Annotated[str | None, Option(metavar="N", help="Calls at once; or `none`.")]
Budget = Annotated[
    list[str] | None, Option(metavar="USD/PERIOD", help="Such as 5/day or 100/month; or `none`.")
]
TokenBudget = Annotated[
    list[str] | None, Option(metavar="N/PERIOD", help="Such as 2M/day or 50M/month; or `none`.")
]


@app.command("list")
def list_keys(context: Context, as_json: AsJson = False) -> None:
    """List the keys."""
    from shepherd_svc.commands.apikeys import described

    rows = [described(key) for key in _keys(context).all()]
    columns = ("name", "key", "grants", "models", "expires", "limits", "notes")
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
    rpm: Rpm = None,
    tpm: Tpm = None,
    concurrency: Concurrency = None,
    budget: Budget = None,
    token_budget: TokenBudget = None,
    as_json: AsJson = False,
) -> None:
    """Make a key and print it, once."""
    _show_once(*_keys(context).add(name, _change(context)), as_json)


@app.command()
def rotate(
    context: Context,
    name: str,
    overlap: Annotated[str, Option(metavar="SPAN", help="How long the old key works on.")] = "24h",
    as_json: AsJson = False,
) -> None:
    """Give a key a new text. Its rules, limits and spending stay."""
    _show_once(*_keys(context).rotate(name, overlap), as_json)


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
    rpm: Rpm = None,
    tpm: Tpm = None,
    concurrency: Concurrency = None,
    budget: Budget = None,
    token_budget: TokenBudget = None,
    as_json: AsJson = False,
) -> None:
    """Change a key's rules."""
    from shepherd_svc.commands.apikeys import described

    show_record(described(_keys(context).change(name, _change(context))), as_json)


@app.command()
def remove(context: Context, name: str) -> None:
    """Withdraw a key. Its open streams end."""
    _keys(context).remove(name)
    print(f"Removed key '{name}'.")


def _keys(context: Context) -> "Keys":
    from shepherd_svc.commands.apikeys import Keys

    return Keys(home_of(context), context.find_root().params["apikey_store"])


def _change(context: Context) -> "KeyChange":
    """Each option has the name of its field."""
    from shepherd_svc.commands.apikeys import KeyChange

    given = {name: context.params.get(name) for name in KeyChange.__struct_fields__}
    return KeyChange(**{name: value for name, value in given.items() if value not in (None, ())})


def _show_once(key: "ClientKey", token: str, as_json: bool) -> None:
    from shepherd_svc.commands.apikeys import described

    record = described(key)
    if as_json:
        show_record(record | {"key": token}, as_json)
        return
    print(f"Name: {as_text(key.name)}\nKey: {token}\nCopy it now. Only its hash is kept.")
    if record["old_key_until"]:
        print(f"The old key works until {record['old_key_until']}.")
