"""Makes the backend that a provider's settings describe."""

import logging
import os

from msgspec import Struct

from shepherd_svc.backends.api import ApiBackend
from shepherd_svc.backends.attempt import Shared
from shepherd_svc.backends.backend import Backend
from shepherd_svc.backends.bearer import by_client_credentials, by_identity
from shepherd_svc.backends.endpoints import AZURE_HOST, endpoints_of
from shepherd_svc.backends.link import Link
from shepherd_svc.backends.local.backend import LocalBackend, recipes_of
from shepherd_svc.backends.network import reach
from shepherd_svc.backends.redact import Redactor
from shepherd_svc.backends.session_server import SessionServer
from shepherd_svc.chat.errors import ChatError
from shepherd_svc.config.limits import Limits
from shepherd_svc.config.presets import LOCAL_TYPES, PRESETS
from shepherd_svc.config.providers import SENSITIVE, Provider
from shepherd_svc.config.secrets import SecretStore
from shepherd_svc.config.settings import Settings
from shepherd_svc.metering.prices import PriceList
from shepherd_svc.system.errors import SetupError

log = logging.getLogger(__name__)


class Connected(Struct):
    provider: Provider
    backend: Backend
    # The model that answers unless a client names another, or "" if the client must name one.
    model: str
    prices: PriceList
    limits: Limits
    # It has this model and no other.
    exclusive: bool = False
    host: str = ""
    redactor: Redactor | None = None

    async def start(self) -> None:
        try:
            await self.backend.start()
        except ChatError as error:
            raise SetupError(error.message) from None


def connect(
    provider: Provider, secrets: SecretStore, shared: Shared, running: Connected | None = None
) -> Connected:
    """`running` is this provider before a reload. Its loaded model is kept if it still fits."""
    for rates in (provider.pricing, *provider.pricing.models.values()):
        if (rates.prompt_per_million is None) != (rates.completion_per_million is None):
            log.warning(
                "Provider '%s' has half a price, which is not used. Give both halves with "
                "`shepherd provider NAME price INPUT OUTPUT`.",
                provider.name,
            )
    limits = provider.rate_limits.as_limits()
    if provider.type in LOCAL_TYPES:
        engine = running.backend if running else None
        if isinstance(engine, LocalBackend) and engine.recipes == recipes_of(provider):
            engine.configure(provider, shared)
        else:
            engine = LocalBackend(provider, shared)
        prices = PriceList(provider.pricing, provider.type, "")
        return Connected(provider, engine, engine.name, prices, limits, exclusive=True)

    endpoints = endpoints_of(provider)
    url = endpoints.url
    link = link_to(provider, secrets, shared.settings, as_owner=provider.type == "cli")
    backend = (SessionServer if provider.type == "cli" else ApiBackend)(
        provider, endpoints, link, shared
    )
    prices = PriceList(provider.pricing, "azure" if endpoints.azure else provider.type, str(url))
    model = endpoints.deployment or provider.model or ("session" if provider.type == "cli" else "")
    return Connected(
        provider, backend, model, prices, limits, host=url.host or "", redactor=link.redactor
    )


def link_to(
    provider: Provider, secrets: SecretStore, settings: Settings, *, as_owner: bool = False
) -> Link:
    """`as_owner` is for the user's own terminal, if the provider is that user's own server."""
    endpoints = endpoints_of(provider)
    url = endpoints.url
    extra = {name: secrets.resolve(value) for name, value in provider.extra_headers.items()}
    bearer, key = None, ""
    if provider.token_url:
        bearer = by_client_credentials(provider, secrets.expand(provider.client_secret), settings)
    elif endpoints.azure and not provider.api_key and _has_identity(provider, url.host or ""):
        bearer = by_identity(provider)
    else:
        key = secrets.resolve(provider.api_key or _usual_key(provider, url.host, bool(extra)))
    has_key = bool(key or extra or bearer)
    upstream = reach(url, provider, settings, has_key=has_key, as_owner=as_owner)
    return Link(provider.name, upstream, endpoints, key, extra, bearer)


def _has_identity(provider: Provider, host: str) -> bool:
    """Unless it is asked for, the machine's token goes to Azure's own hosts alone."""
    has_other_key = any(map(SENSITIVE.search, provider.extra_headers))
    is_azures = AZURE_HOST.fullmatch(host) and provider.base_url.startswith("https:")
    return bool(provider.identity or (is_azures and not has_other_key))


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
