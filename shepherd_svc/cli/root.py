"""The flags of `shepherd` itself, and `shepherd quickstart`."""

from typing import Annotated

import typer
from typer import Context, Option

from shepherd_svc import __version__
from shepherd_svc.cli.common import ApiKey, ApiKeyFile, home_of
from shepherd_svc.cli.cpp_flags import ALREADY_SO
from shepherd_svc.system.errors import SetupError

Host = Annotated[
    str | None, Option(metavar="ADDRESS", help="Listen here; 0.0.0.0 lets other machines in.")
]
Port = Annotated[int | None, Option(metavar="N", help="Listen on this port (8000).")]


# A flag that sets a provider's field has that field's name. See cli/choices.py.
def options(
    context: Context,
    server: Annotated[bool, Option("--server", "--apiserver", help="Run the gateway.")] = False,
    host: Host = None,
    port: Port = None,
    auth_mode: Annotated[
        str | None, Option(metavar="MODE", help="json (keys), or none on a loopback address.")
    ] = None,
    apikey_store: Annotated[
        str | None, Option(metavar="URI", help="A C++ key file, as file:///PATH.")
    ] = None,
    log_format: Annotated[str | None, Option(metavar="FORM", help="text or json.")] = None,
    log_level: Annotated[str | None, Option(metavar="LEVEL", help="debug logs each call.")] = None,
    config: Annotated[
        str | None, Option("-c", "--config", metavar="FILE", help="Use this config.json.")
    ] = None,
    provider: Annotated[
        str | None, Option("-p", "--provider", metavar="NAME", help="Serve this provider alone.")
    ] = None,
    backend: Annotated[
        str | None,
        Option(metavar="TYPE", help="openai, azure, anthropic, gemini, ollama, llamacpp..."),
    ] = None,
    base_url: Annotated[
        str | None, Option("--api-base", metavar="URL", help="The provider's address.")
    ] = None,
    api_key: ApiKey = None,
    api_key_file: ApiKeyFile = None,
    model: Annotated[
        str | None, Option("-m", "--model", metavar="NAME", help="The model, or a .gguf file.")
    ] = None,
    deployment_name: Annotated[
        str | None, Option(metavar="NAME", help="Azure's deployment.")
    ] = None,
    api_version: Annotated[str | None, Option(metavar="DATE", help="Azure's api-version.")] = None,
    ca_bundle_path: Annotated[
        str | None, Option("--ca-bundle", metavar="FILE", help="Also trust this CA.")
    ] = None,
    insecure: Annotated[
        bool, Option("-k", "--insecure", help="Skip the check of the provider's certificate.")
    ] = False,
    list_models: Annotated[
        bool, Option("--list-models", help="Print the models and exit.")
    ] = False,
    max_tokens: Annotated[
        int | None, Option(metavar="N", help="For requests that set none.")
    ] = None,
    temperature: Annotated[float | None, Option(metavar="F", help="Likewise.")] = None,
    top_p: Annotated[float | None, Option(metavar="F", help="Likewise.")] = None,
    top_k: Annotated[int | None, Option(metavar="N", help="Likewise.")] = None,
    frequency_penalty: Annotated[
        float | None, Option("--freq", metavar="F", help="Likewise.")
    ] = None,
    context_size: Annotated[int | None, Option(metavar="N", help="The model's window.")] = None,
    model_path: Annotated[
        str | None, Option("--model-path", "--model_path", metavar="DIR", help="Where -m looks.")
    ] = None,
    gpu_layers: Annotated[int | None, Option(metavar="N", help="llama.cpp: GPU layers.")] = None,
    n_threads: Annotated[
        int | None, Option("--threads", metavar="N", help="llama.cpp: threads.")
    ] = None,
    parallel: Annotated[int | None, Option(metavar="N", help="llama.cpp: slots.")] = None,
    n_batch: Annotated[
        int | None, Option("--n_batch", metavar="N", help="llama.cpp: batch.")
    ] = None,
    ubatch: Annotated[int | None, Option(metavar="N", help="llama.cpp: micro-batch.")] = None,
    cache_type: Annotated[str | None, Option(metavar="T", help="llama.cpp: KV cache type.")] = None,
    flash_attn: Annotated[
        bool | None, Option("--flash-attn", help="llama.cpp: flash attention.")
    ] = None,
    model_draft: Annotated[
        str | None, Option(metavar="FILE", help="llama.cpp: draft model.")
    ] = None,
    draft_max: Annotated[int | None, Option(metavar="N", help="llama.cpp: draft tokens.")] = None,
    chat_template: Annotated[
        str | None, Option(metavar="FILE", help="llama.cpp: template.")
    ] = None,
    already_so: Annotated[bool, Option(*ALREADY_SO, hidden=True)] = False,
    version: Annotated[bool, Option("-v", "--version", help="Print the version.")] = False,
) -> None:
    """Holds your providers' keys, and serves any model to any client under keys of its own.

    \b
      shepherd --backend openai --api-key '${OPENAI_API_KEY}' --server
      shepherd apikey add laptop
    """
    if version:
        print(f"Shepherd version {__version__}")
        raise typer.Exit
    if context.invoked_subcommand:
        given = {name for name, value in context.params.items() if value not in (None, False)}
        if given - {"config", "apikey_store"}:
            raise SetupError(f"Put flags after `{context.invoked_subcommand}` and its action.")
        return
    if not (server or list_models):
        if any(context.params.values()):
            raise SetupError("Add --server: this version is the API gateway, with no chat prompt.")
        print(context.get_help())
        return

    from shepherd_svc.cli import choices, serve

    home = home_of(context)
    chosen = choices.Choices(home, context.params)
    serve.list_models(home, chosen) if list_models else serve.serve(home, chosen)


def quickstart(context: Context, host: Host = None, port: Port = None) -> None:
    """Serve the configured providers, or else fetch a small local model and serve that."""
    from shepherd_svc.cli import choices, serve, starter

    home = home_of(context)
    flags = {"host": host, "port": port}
    serve.serve(home, choices.Choices(home, flags, last_resort=starter.starter_provider))
