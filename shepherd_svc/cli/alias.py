"""`shepherd alias`."""

from collections.abc import Collection
from typing import Annotated

import typer
from typer import Argument, Context, Option

from shepherd_svc.cli.common import AsJson, home_of, show_table

app = typer.Typer(name="alias", help="One model name for several deployments, with failover.")


@app.command("list")
def list_aliases(context: Context, as_json: AsJson = False) -> None:
    """List the aliases and their deployments."""
    _show(context, (), as_json)


@app.command()
def add(
    context: Context,
    name: str,
    targets: Annotated[list[str], Argument(help="Each is PROVIDER or PROVIDER/MODEL.")],
    priority: Annotated[int | None, Option(help="The lowest is tried first.")] = None,
    weight: Annotated[float | None, Option(help="Its share among those of one priority.")] = None,
) -> None:
    """Add deployments. Each backs up the one before it, or with --weight shares the load."""
    from shepherd_svc.commands.aliases import add_targets

    add_targets(home_of(context), name, targets, priority, weight)
    _show(context, [name], as_json=False)


@app.command()
def show(context: Context, name: str, as_json: AsJson = False) -> None:
    """Show one alias."""
    _show(context, [name], as_json)


@app.command()
def remove(context: Context, name: str) -> None:
    """Remove an alias."""
    from shepherd_svc.commands.aliases import remove_alias

    remove_alias(home_of(context), name)
    print(f"Removed alias '{name}'.")


def _show(context: Context, names: Collection[str], as_json: bool) -> None:
    from msgspec import structs

    from shepherd_svc.commands.aliases import find_alias

    aliases = home_of(context).config.load().aliases
    rows = [
        {"alias": name, **structs.asdict(target)}
        for name in names or aliases
        for target in find_alias(aliases, name)
    ]
    columns = ("alias", "provider", "model", "priority", "weight")
    show_table(
        rows, columns, as_json, "No aliases. Add one: shepherd alias add NAME PROVIDER/MODEL"
    )
