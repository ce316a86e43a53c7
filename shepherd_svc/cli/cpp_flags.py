"""What to tell someone who types a flag or command of the C++ Shepherd that has no part here."""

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
    "--perms": "use --grant, --models and --expires",
    "--raw": "llama.cpp separates the reasoning, and --thinking shows it",
    "--warmup --calibration": "token counts come from the provider's own replies",
    "--openapi-server --openapi-base-url": "--server --server-tools publishes /v1/tools",
    "--socket": "name the server by its port",
    "--memory": "memory is on for every provider, unless you give --nomemory or --norag",
}
_COMMANDS = {"mcp smcp": "this version has no MCP client"}

# Each asks for what is so without it.
ALREADY_SO = ("--nomcp", "--memtools", "--colors")


def explain_flag(flag: str) -> str | None:
    return _explained(flag, _REPLACEMENTS, "Leave it out")


def explain_command(command: str) -> str | None:
    return _explained(command, _COMMANDS, "There is no such command here")


def _explained(word: str, table: dict[str, str], advice: str) -> str | None:
    reason = next((text for words, text in table.items() if word in words.split()), None)
    return reason and f"{word} is the C++ Shepherd's. {advice}: {reason}."
