"""`shepherd provider`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Context, Option

from shepherd_svc.cli.common import (
    TAKES_ANY_VALUE,
    ApiKey,
    ApiKeyFile,
    AsJson,
    ask_for_key,
    home_of,
    key_setting,
    show_record,
    show_table,
)
from shepherd_svc.system.errors import SetupError, nearest, unknown

app = typer.Typer(name="provider", help="Where models run. A name may also precede its action.")

_TYPES = (
    "openai, azure, anthropic, gemini, ollama, llamacpp, "
    "openai-responses, grok, openrouter or together"
)


@app.command("list")
def list_providers(context: Context, as_json: AsJson = False) -> None:
    """List the providers, the default first."""
    from shepherd_svc.commands.providers import described

    rows = [described(each) for each in home_of(context).config.load().providers]
    columns = ("name", "type", "model", "base_url", "priority")
    show_table(rows, columns, as_json, "No providers. Add one: shepherd provider add NAME TYPE")


@app.command()
def add(
    context: Context,
    name: str,
    kind: Annotated[str | None, Argument(metavar="[TYPE]", help=f"{_TYPES}.")] = None,
    kind_flag: Annotated[
        str | None, Option("--type", "--backend", metavar="TYPE", help="The same.")
    ] = None,
    model: Annotated[str | None, Option("-m", "--model", help="The model that answers.")] = None,
    base_url: Annotated[
        str | None, Option("--base-url", "--api-base", metavar="URL", help="Its address.")
    ] = None,
    api_key: ApiKey = None,
    api_key_file: ApiKeyFile = None,
    deployment_name: Annotated[
        str | None, Option(metavar="NAME", help="Azure's deployment.")
    ] = None,
    api_version: Annotated[str | None, Option(metavar="DATE", help="Azure's api-version.")] = None,
    ca_bundle: Annotated[Path | None, Option(metavar="FILE", help="Also trust this CA.")] = None,
    model_path: Annotated[
        str | None, Option(metavar="DIR", help="A folder of model files.")
    ] = None,
    priority: Annotated[int | None, Option(help="The lowest is the default provider.")] = None,
    display_name: Annotated[
        str | None, Option(metavar="NAME", help="Its name in model lists.")
    ] = None,
) -> None:
    """Add a provider. A key that you type is stored encrypted. `set` has the other fields."""
    from shepherd_svc.commands.providers import add_provider, wants_key

    if kind and kind_flag and kind != kind_flag:
        raise SetupError(f"The type is given as both {kind} and {kind_flag}. Give it once.")
    kind = kind or kind_flag or ("llamacpp" if (model or "").endswith(".gguf") else "openai")
    key = key_setting(api_key, api_key_file)
    if key is None and sys.stdin.isatty() and wants_key(kind):
        key = typer.prompt("API key (Enter for none)", "", hide_input=True, show_default=False)
    given = {
        "type": kind,
        "model": model,
        "base_url": base_url,
        "api_key": key or None,
        "deployment_name": deployment_name,
        "api_version": api_version,
        "ca_bundle_path": ca_bundle and str(ca_bundle.expanduser().absolute()),
        "model_path": model_path,
        "priority": priority,
        "display_name": display_name,
    }
    added = add_provider(home_of(context), name, {k: v for k, v in given.items() if v is not None})
    print(f"Added provider '{added.name}' ({added.type}). Serve it: shepherd --server")


@app.command()
def show(
    context: Context, name: Annotated[str | None, Argument()] = None, as_json: AsJson = False
) -> None:
    """Show a provider's settings; with no name, the default one's."""
    from shepherd_svc.commands.providers import described, find_provider

    providers = home_of(context).config.load().providers
    name = name or (providers[0].name if providers else "")
    show_record(described(find_provider(providers, name)), as_json)


@app.command(hidden=True)
def about(context: Context, name: str) -> None:
    """What a bare name gets."""
    from shepherd_svc.commands.providers import ACTIONS, find_provider

    providers = home_of(context).config.load().providers
    if name not in [each.name for each in providers] and nearest(name, ACTIONS):
        raise unknown("action", name, ACTIONS)
    find_provider(providers, name)
    print(f"Usage: shepherd provider {name} show | set FIELD VALUE | unset FIELD | use | remove")


@app.command("set", context_settings=TAKES_ANY_VALUE)
def set_field(
    context: Context, name: str, field: str, value: Annotated[str | None, Argument()] = None
) -> None:
    """Change a field. With no value, api_key is asked for or read from standard input."""
    from shepherd_svc.commands.providers import change_provider, field_name

    field = field_name(field)
    if field == "api_key" and value in (None, "-"):
        value = ask_for_key()
    if value is None:
        raise SetupError(f"Give a value: `shepherd provider {name} set {field} VALUE`.")
    change_provider(home_of(context), name, field, value)
    print(f"Set {field} of provider '{name}'.")


@app.command()
def unset(context: Context, name: str, field: str) -> None:
    """Put a field back to its default."""
    from shepherd_svc.commands.providers import change_provider

    print(f"Unset {change_provider(home_of(context), name, field, None)} of provider '{name}'.")


@app.command()
def price(
    context: Context,
    name: str,
    prompt: Annotated[float, Argument(metavar="INPUT", min=0)],
    completion: Annotated[float, Argument(metavar="OUTPUT", min=0)],
    cached: Annotated[float | None, Option(min=0, help="For cached input (as INPUT).")] = None,
    cache_write: Annotated[float | None, Option(min=0, help="For cache writes (as INPUT).")] = None,
    model: Annotated[str | None, Option(metavar="NAME", help="A name or glob (all).")] = None,
) -> None:
    """Set what its tokens cost, in US dollars for a million."""
    from shepherd_svc.commands.providers import price_provider

    price_provider(home_of(context), name, model, [prompt, completion, cached, cache_write])
    print(f"Set the price of {model or 'the models'} at provider '{name}'.")


@app.command()
def use(context: Context, name: str) -> None:
    """Make a provider the default, which answers a request that names no model."""
    from shepherd_svc.commands.providers import use_provider

    print(f"The default provider is now '{use_provider(home_of(context), name).name}'.")


@app.command("next")
def use_next(context: Context) -> None:
    """Make the next provider the default."""
    from shepherd_svc.commands.providers import use_provider

    print(f"The default provider is now '{use_provider(home_of(context), None).name}'.")


@app.command()
def remove(context: Context, name: str) -> None:
    """Remove a provider and its stored key."""
    from shepherd_svc.commands.providers import remove_provider

    remove_provider(home_of(context), name)
    print(f"Removed provider '{name}'.")
