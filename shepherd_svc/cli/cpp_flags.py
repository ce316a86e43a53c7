"""What to tell someone who types a flag of the C++ Shepherd that has no part here."""

_REPLACEMENTS = {
    "--anthropic-server": "use --server, which serves /v1/messages as well",
    "--passthrough": "a request in the provider's own API is always passed through",
    "--chroot --run-as --user": "use systemd's User= and RootDirectory=",
    "--wait": "the server starts whether or not its provider is up",
    "--models-file": "use --context-size, and the provider's max_output_tokens",
    "--template": "use --chat-template FILE",
    "-d --debug": "use --log-level debug",
    "--perms": "use --grant, --models and --expires",
    "--raw": "llama.cpp separates the reasoning, and --thinking shows it",
    "--warmup --calibration": "token counts come from the provider's own replies",
    "--openapi-server --openapi-base-url": "--server --server-tools publishes /v1/tools",
    "--socket": "name the server by its port",
    "--memory": "memory is on for every provider, unless you give --nomemory or --norag",
}

# Each asks for what is so without it.
ALREADY_SO = ("--memtools", "--colors")


def explain_flag(flag: str) -> str | None:
    reason = next((text for words, text in _REPLACEMENTS.items() if flag in words.split()), None)
    return reason and f"{flag} is the C++ Shepherd's. Leave it out: {reason}."
