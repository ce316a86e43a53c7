"""The types of provider, as rows of data."""

from typing import Literal

from msgspec import Struct

ProviderType = Literal[
    "openai",
    "openai-responses",
    "azure",
    "anthropic",
    "gemini",
    "ollama",
    "grok",
    "openrouter",
    "together",
    "llamacpp",
    "cli",
    "tensorrt",
    "exllamav2",
]
# Those whose engine Shepherd runs.
LOCAL_TYPES = ("llamacpp", "tensorrt", "exllamav2")


class Preset(Struct, frozen=True):
    dialect: str
    base_url: str = ""
    # Its value is sent to the address above and to no other.
    key_variable: str = ""
    cache_marks: bool = False


PRESETS: dict[ProviderType, Preset] = {
    "openai": Preset("openai", "https://api.openai.com/v1", "OPENAI_API_KEY"),
    "openai-responses": Preset("openai-responses", "https://api.openai.com/v1", "OPENAI_API_KEY"),
    "azure": Preset("openai"),
    "anthropic": Preset("anthropic", "https://api.anthropic.com", "ANTHROPIC_API_KEY", True),
    "gemini": Preset("gemini", "https://generativelanguage.googleapis.com", "GEMINI_API_KEY"),
    "ollama": Preset("ollama", "http://localhost:11434"),
    "grok": Preset("openai", "https://api.x.ai/v1", "XAI_API_KEY"),
    "openrouter": Preset("openai", "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY", True),
    "together": Preset("openai", "https://api.together.xyz/v1", "TOGETHER_API_KEY"),
    "llamacpp": Preset("openai"),
    "tensorrt": Preset("openai"),
    "exllamav2": Preset("openai"),
    "cli": Preset("cli", "http://localhost:8000"),
}

# By host, for when nobody has named a model. These vendors' lists begin with no useful one.
USUAL_MODELS = {
    "api.openai.com": "gpt-4o-mini",
    "api.anthropic.com": "claude-haiku-4-5",
    "generativelanguage.googleapis.com": "gemini-2.5-flash",
}


def is_gguf(model: str) -> bool:
    return model.endswith(".gguf") or model.startswith("hf:")
