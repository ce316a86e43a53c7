"""What the subcommands share: their home, their output, and ways to be given a key."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shepherd_svc.system.errors import SetupError
from shepherd_svc.system.terminal import printable

if TYPE_CHECKING:
    from shepherd_svc.commands.home import Home

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ApiKey = Annotated[
    str | None,
    typer.Option(metavar="KEY", help="The provider's key; '-' for standard input; or '${VAR}'."),
]
ApiKeyFile = Annotated[Path | None, typer.Option(metavar="FILE", help="A file that holds it.")]

# Lets a value begin with a dash, as -1 does.
TAKES_ANY_VALUE = {"ignore_unknown_options": True}


def home_of(context: typer.Context) -> "Home":
    from shepherd_svc.commands.home import Home

    chosen = context.find_root().params["config"]
    if chosen in ("msi", "vault"):
        raise SetupError(
            f"--config {chosen} is the C++ Shepherd's. Use --config FILE, with the provider's key "
            "as ${VAR} or ${file:PATH}."
        )
    writes = context.info_name in ("add", "create", "set")
    if chosen and not writes and not Path(chosen).expanduser().exists():
        raise SetupError(f"There is no config file {chosen}.")
    return Home(Path(chosen).expanduser() if chosen else None)


def key_setting(api_key: str | None, api_key_file: Path | None) -> str | None:
    if api_key is not None and api_key_file:
        raise SetupError("Give --api-key or --api-key-file, not both.")
    if api_key_file:
        return f"${{file:{api_key_file.expanduser().absolute()}}}"
    if api_key is not None and (api_key.startswith("--") or not api_key.strip()):
        raise SetupError("--api-key has no value. Is the variable that you gave it set?")
    return ask_for_key() if api_key == "-" else api_key


def ask_for_key() -> str:
    if sys.stdin.isatty():
        return str(typer.prompt("API key", hide_input=True, err=True))
    key = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace").strip()
    if not key:
        raise SetupError("Standard input held no key.")
    return key


def show_record(record: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(record, indent=2))
        return
    for name, value in record.items():
        print(f"{name} = {as_text(value)}".rstrip())


def show_table(
    rows: Sequence[Mapping[str, Any]], columns: Sequence[str], as_json: bool, if_empty: str
) -> None:
    if as_json or not rows:
        print(json.dumps(rows, indent=2) if as_json else if_empty)
        return
    lines = [[column.upper() for column in columns]]
    lines += [[as_text(row.get(column)) or "-" for column in columns] for row in rows]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def as_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(as_text, value))
    if isinstance(value, dict):
        return " ".join(f"{printable(name)}={as_text(each)}" for name, each in value.items())
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, float):
        return f"{value:.12g}"
    return "" if value is None else printable(str(value))
