"""Makes the backend that a provider's settings describe."""

import os

from msgspec import Struct

from shepherd_svc.backends.api import ApiBackend
from shepherd_svc.backends.attempt import Shared
from shepherd_svc.backends.backend import Backend
from shepherd_svc.backends.endpoints import endpoints_of
from shepherd_svc.backends.link import Link
from shepherd_svc.backends.local.llamacpp import LlamaCpp, model_name
from shepherd_svc.backends.network import reach
from shepherd_svc.config.presets import PRESETS
from shepherd_svc.config.providers import Provider
from shepherd_svc.config.secrets import SecretStore
from shepherd_svc.system.errors import SetupError


class Connected(Struct):
    provider: Provider
    backend: Backend
    # The model that answers unless a client names another, or "" if the client must name one.
    model: str
    # It has this model and no other.
    exclusive: bool = False
    host: str = ""


def connect(provider: Provider, secrets: SecretStore, shared: Shared) -> Connected:
    if provider.type not in PRESETS:
        raise SetupError(
            f"This version has no '{provider.type}' backend. Run that server yourself, and reach "
            "its OpenAI API with type openai and its address."
        )
    if provider.type == "llamacpp":
        return Connected(provider, LlamaCpp(provider, shared), model_name(provider), exclusive=True)
    endpoints = endpoints_of(provider)
    extra = {name: secrets.resolve(value) for name, value in provider.extra_headers.items()}
    key = secrets.resolve(provider.api_key or _usual_key(provider, endpoints.url.host, bool(extra)))
    upstream = reach(endpoints.url, provider, shared.settings, has_key=bool(key or extra))
    link = Link(provider.name, upstream, endpoints, key, extra)
    backend = ApiBackend(provider, endpoints, link, shared)
    return Connected(
        provider, backend, endpoints.deployment or provider.model, host=endpoints.url.host or ""
    )


def _usual_key(provider: Provider, host: str | None, has_headers: bool) -> str:
    """A vendor's variable is used only for that vendor's own address."""
    preset = PRESETS[provider.type]
    if not preset.key_variable or f"https://{host}/" not in f"{preset.base_url}/" or has_headers:
        return ""
    if not os.environ.get(preset.key_variable) or provider.base_url.startswith("http:"):
        raise SetupError(
            f"{host} needs a key. Give it with --api-key, export {preset.key_variable}, "
            f"or save it with `shepherd provider {provider.name} set api_key`."
        )
    return f"${{{preset.key_variable}}}"
