import pytest

from shepherd_svc.backends.endpoints import endpoints_of
from shepherd_svc.chat.errors import ChatError
from shepherd_svc.config.providers import Provider

AZURE = "https://corp.openai.azure.com"
V1 = "/openai/v1/chat/completions"
DEPLOYED = "/openai/deployments/m/chat/completions?api-version="


@pytest.mark.parametrize(
    ("kind", "url", "fields", "path"),
    [
        ("openai", "", {}, "/v1/chat/completions"),
        ("openai", "http://h/v1/", {}, "/v1/chat/completions"),
        ("openai", "http://h/v1/chat/completions", {}, "/v1/chat/completions"),
        ("openai", AZURE, {}, V1),
        ("openai", f"{AZURE}/v1", {}, V1),
        ("openai", f"{AZURE}/openai/v1/", {}, V1),
        ("openai", f"{AZURE}/openai/v1", {"api_version": "2024-06-01"}, V1),
        ("openai", "https://corp.services.ai.azure.com", {}, V1),
        ("azure", "https://apim.example.org/team", {}, f"/team{V1}"),
        ("openai", "http://h", {"api_version": "2024-06-01"}, f"{DEPLOYED}2024-06-01"),
        ("openai", f"{AZURE}{DEPLOYED}2025-01-01-preview", {}, f"{DEPLOYED}2025-01-01-preview"),
        ("openai", f"{AZURE}/openai/deployments/m", {}, f"{DEPLOYED}2024-10-21"),
        ("openai-responses", AZURE, {}, "/openai/v1/responses"),
        ("openrouter", "", {}, "/api/v1/chat/completions"),
        ("anthropic", "http://h/v1/messages", {}, "/v1/messages"),
        ("anthropic", "http://h/anthropic", {}, "/anthropic/v1/messages"),
        ("gemini", "http://h/v1beta/models/", {}, "/v1beta/models/m:generateContent"),
        ("gemini", "", {}, "/v1beta/models/m:generateContent"),
        ("ollama", "http://h/api/chat", {}, "/api/chat"),
    ],
)
def test_each_spelling_of_an_address(kind, url, fields, path):
    endpoints = endpoints_of(Provider(name="p", type=kind, base_url=url, **fields))
    assert endpoints.path("generate", "m", stream=False) == path


@pytest.mark.parametrize("model", ["..", "../../x", "a?b=c", "a#b", "a b", "a\r\nX: y"])
def test_a_model_name_cannot_steer_the_path(model):
    with pytest.raises(ChatError):
        endpoints_of(Provider(name="p", type="gemini")).path("generate", model, stream=False)
