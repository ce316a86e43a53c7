"""Each provider's URLs and key header, from whichever spelling of its address was given."""

import re
from urllib.parse import quote

from msgspec import Struct
from yarl import URL

from shepherd_svc.backends.backend import Operation
from shepherd_svc.chat.errors import bad_request
from shepherd_svc.config.presets import PRESETS
from shepherd_svc.config.providers import Provider
from shepherd_svc.system.errors import SetupError

AZURE_HOST = re.compile(r".*\.(openai|services\.ai|cognitiveservices)\.azure\.(com|us|cn)")
_AZURE_PATH = re.compile(r"(.*?)(?:/openai)?(?:/v1|/deployments/([^/]+))?")
_AZURE_VERSION = "2024-10-21"

# People paste anything from the server's root to an endpoint's whole URL.
_ENDINGS = {
    "openai": r"/(chat/completions|responses|embeddings)$",
    "openai-responses": r"/(chat/completions|responses|embeddings)$",
    "anthropic": r"(/v1)?(/messages)?$",
    "gemini": r"(/v1(beta|alpha)?(/models)?)?$",
    "ollama": r"(/api(/chat)?|/v1)?$",
    "cli": r"(/request|/v1)?$",
}


class Endpoints(Struct, frozen=True):
    """Paths with their queries. `{model}` stands for the model, `{path}` for a stored object."""

    url: URL
    generate: str
    embed: str | None
    models: str
    key_header: str = "Authorization"
    stream: str | None = None
    count: str | None = None
    stored: str | None = None
    # Where the windows are listed, if not with the models.
    loaded: str | None = None
    strict: bool = False
    azure: bool = False
    # The Azure deployment that the address or the settings name.
    deployment: str = ""

    def path(self, operation: Operation, model: str, stream: bool) -> str | None:
        template = {
            "generate": (stream and self.stream) or self.generate,
            "embed": self.embed,
            "count": self.count,
            "stored": self.stored,
        }[operation]
        if template is None or "{model}" not in template:
            return template
        # A client's model name must stay one segment of our path.
        if not re.fullmatch(r"\w[\w.:@+=-]*", model):
            raise bad_request("This provider's model names are letters, digits and ._-", "model")
        return template.replace("{model}", quote(model, safe=""))


def endpoints_of(provider: Provider) -> Endpoints:
    preset = PRESETS[provider.type]
    if not (provider.base_url or preset.base_url):
        raise SetupError(
            "Azure needs your resource's address, such as https://NAME.openai.azure.com. "
            "Give it with --api-base."
        )
    try:
        url = URL(provider.base_url or preset.base_url)
    except ValueError:
        raise SetupError(
            "A provider's address must look like https://HOST[:PORT][/PATH]."
        ) from None
    root = re.sub(_ENDINGS[preset.dialect], "", url.raw_path.rstrip("/"), count=1)
    if preset.dialect == "anthropic":
        return Endpoints(
            url,
            f"{root}/v1/messages",
            embed=None,
            models=f"{root}/v1/models?limit=1000",
            key_header="x-api-key",
            count=f"{root}/v1/messages/count_tokens",
        )
    if preset.dialect == "gemini":
        return Endpoints(
            url,
            f"{root}/v1beta/models/{{model}}:generateContent",
            embed=f"{root}/v1beta/openai/embeddings",
            models=f"{root}/v1beta/models?pageSize=1000",
            key_header="x-goog-api-key",
            stream=f"{root}/v1beta/models/{{model}}:streamGenerateContent?alt=sse",
            count=f"{root}/v1beta/models/{{model}}:countTokens",
        )
    if preset.dialect == "ollama":
        return Endpoints(
            url,
            f"{root}/api/chat",
            f"{root}/v1/embeddings",
            f"{root}/api/tags",
            loaded=f"{root}/api/ps",
        )
    if preset.dialect == "cli":
        query = f"?{url.raw_query_string}" if url.raw_query_string else ""
        return Endpoints(url, f"{root}/request{query}", None, f"{root}/status")
    responses = preset.dialect == "openai-responses"
    azure_settings = provider.type == "azure" or provider.deployment_name or provider.api_version
    azure_address = AZURE_HOST.fullmatch(url.host or "") or "/openai/deployments/" in root
    if azure_settings or azure_address:
        return _azure(url, root, provider, responses)
    query = f"?{url.raw_query_string}" if url.raw_query_string else ""
    return Endpoints(
        url,
        f"{root}/{'responses' if responses else 'chat/completions'}{query}",
        f"{root}/embeddings{query}",
        f"{root}/models{query}",
        count=f"{root}/responses/input_tokens{query}" if responses else None,
        stored=f"{root}/{{path}}" if responses else None,
        strict=provider.openai_strict or url.host == "api.openai.com",
    )


def _azure(url: URL, path: str, provider: Provider, responses: bool) -> Endpoints:
    """A dated api-version, or a deployment in the address, means the older style of URL."""
    spelled = _AZURE_PATH.fullmatch(path)
    assert spelled
    root, in_address = spelled.groups()
    version = provider.api_version or url.query.get("api-version", "")
    version = version or (_AZURE_VERSION if in_address else "")
    dated = version[:1].isdigit() and not path.endswith("/openai/v1")
    query = f"?api-version={quote(version)}" if dated or version == "preview" else ""
    base = f"{root}/openai" if dated else f"{root}/openai/v1"
    deployed = f"{base}/deployments/{{model}}" if dated else base
    return Endpoints(
        url,
        f"{base}/responses{query}" if responses else f"{deployed}/chat/completions{query}",
        f"{deployed}/embeddings{query}",
        f"{base}/models{query}",
        key_header="api-key",
        stored=f"{base}/{{path}}" if responses else None,
        strict=True,
        azure=True,
        deployment=provider.deployment_name or in_address or "",
    )
