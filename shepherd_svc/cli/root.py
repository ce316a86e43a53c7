"""The flags of `shepherd` itself, and `shepherd quickstart`."""

from typing import Any

import click
from click import option

from shepherd_svc import __version__
from shepherd_svc.cli.common import PROVIDER_OPTIONS, home, with_options
from shepherd_svc.cli.cpp_flags import ALREADY_SO
from shepherd_svc.system.errors import SetupError

_ADDRESS = (
    option("--host", metavar="ADDRESS", help="Listen here; 0.0.0.0 lets other machines in."),
    option("--port", metavar="N", help="Listen on this port (8000)."),
)


# A flag that gives a setting or a provider's field has its name, and is read as that is.
@click.group(
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@option("--server", "--apiserver", is_flag=True, help="Run the gateway.")
@with_options(_ADDRESS)
@option("--auth-mode", metavar="MODE", help="json (keys), or none on a loopback address.")
@option("--apikey-store", metavar="URI", help="A C++ key file, as file:///PATH.")
@option("--log-format", metavar="FORM", help="text or json.")
@option("--log-level", metavar="LEVEL", help="debug logs each call.")
@option("-c", "--config", metavar="FILE", help="Use this config.json.")
@option("-p", "--provider", metavar="NAME", help="Serve this saved provider alone.")
@option("--list-models", is_flag=True, help="Print the models and exit.")
@with_options(PROVIDER_OPTIONS)
@option(*ALREADY_SO, "already_so", is_flag=True, hidden=True)
@click.version_option(__version__, "-v", "--version", message="Shepherd version %(version)s")
@click.pass_context
def shepherd(context: click.Context, /, **flags: Any) -> None:
    """Holds your providers' keys, and serves any model to any client under keys of its own.

    \b
      shepherd --backend openai --api-key '${OPENAI_API_KEY}' --server
      shepherd apikey add laptop
    """
    given = {name: value for name, value in flags.items() if value not in (None, False)}
    if context.invoked_subcommand:
        if given.keys() - {"config", "apikey_store"}:
            raise SetupError(f"Put flags after `{context.invoked_subcommand}` and its action.")
    elif flags["server"] or flags["list_models"]:
        from shepherd_svc.cli import choices, serve

        run = serve.list_models if flags["list_models"] else serve.serve
        run(home(), choices.Choices(home(), given))
    elif given:
        raise SetupError("Add --server: this version is the API gateway, with no chat prompt.")
    else:
        print(context.get_help())


@shepherd.command(short_help="Serve what is configured, or else a small local model.")
@with_options(_ADDRESS)
def quickstart(**flags: str | None) -> None:
    """Serve the configured providers, or else fetch a small local model and serve that."""
    from shepherd_svc.cli import choices, serve, starter

    serve.serve(home(), choices.Choices(home(), flags, last_resort=starter.starter_provider))
