"""What to tell someone who types a flag or command of the C++ Shepherd that has no part here."""

_GATEWAY_ONLY = "this version is the API gateway alone"
_PER_REQUEST = "clients send this with each request"
_REPLACEMENTS = {
    "--anthropic-server": "use --server, which serves /v1/messages as well",
    "--passthrough": "a request in the provider's own API is always passed through",
    "--kv": "use --config FILE, with the provider's key as ${VAR} or ${file:PATH}",
    "--ssl-cert --ssl-key": "put a TLS proxy such as nginx in front, and set allowed_hosts",
    "--chroot --run-as --user": "use systemd's User= and RootDirectory=",
    "--wait": "the server starts whether or not its provider is up",
    "--models-file": "use --context-size, and the provider's max_output_tokens",
    "--template": "use --chat-template FILE",
    "--tp --pp": "llama.cpp spreads a model over the GPUs that CUDA_VISIBLE_DEVICES names",
    "-d --debug": "use --log-level debug",
    "--stats": "`shepherd usage` and GET /metrics give the figures",
    "--perms": "use --grant, --models and --expires",
    "--system-prompt --system-prompt-file --reasoning --thinking --nostream --raw": _PER_REQUEST,
    "-e --prompt --continue --tui --json --cliserver --warmup --calibration": (
        f"{_GATEWAY_ONLY}, so start it with --server and use any OpenAI or Anthropic client"
    ),
    "--server-tools --use-tools --show-tool-calls --openapi-server --openapi-base-url": (
        f"{_GATEWAY_ONLY}, so clients bring and run their own tools"
    ),
    "--enable-tools --disable-tools --truncate --memtools --memory-db --memory --scheduler": (
        f"{_GATEWAY_ONLY}, with no tools, memory or schedule"
    ),
}
_COMMANDS = {
    "tools mcp smcp sched edit-system": f"{_GATEWAY_ONLY}, with no tools or schedule",
    "ctl": "GET /status gives a server's state, and SIGTERM stops it cleanly",
}

# Each turns off something that the gateway does not do, so its wish is already met.
ALREADY_SO = (
    *("--notools", "--nomcp", "--nosched", "--nomemory", "--norag"),
    *("--no-tui", "--colors", "--no-colors"),
)


def explain_flag(flag: str) -> str | None:
    return _explained(flag, _REPLACEMENTS, "Leave it out")


def explain_command(command: str) -> str | None:
    return _explained(command, _COMMANDS, "There is no such command here")


def _explained(word: str, table: dict[str, str], advice: str) -> str | None:
    reason = next((text for words, text in table.items() if word in words.split()), None)
    return reason and f"{word} is the C++ Shepherd's. {advice}: {reason}."
