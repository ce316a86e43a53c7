"""The top-level settings of config.json."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from shepherd_svc.config.providers import Count, Provider
from shepherd_svc.config.values import Size

Seconds = Annotated[float, Meta(gt=0, le=86400)]
Positive = Annotated[int, Meta(gt=0)]
MIB = 1024 * 1024

# The C++ Shepherd's keys that this version keeps in the file and does not read.
KEPT_KEYS = (
    *("auto_provider", "calibration", "warmup", "server_tools", "use_tools", "show_tool_calls"),
    *("mcp_servers", "smcp_servers", "schedulers", "models_file", "user_id", "truncate_limit"),
    *("web_search_provider", "web_search_api_key", "web_search_instance_url", "reasoning"),
    *("rag_context_injection", "rag_relevance_threshold", "rag_max_results", "system"),
)


class Settings(Struct, frozen=True, kw_only=True):
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8000
    allowed_hosts: list[str] = []
    apikey_store: str = ""
    default_provider: str = ""

    max_request_size: Size = Size(64 * MIB)
    max_reply_size: Size = Size(256 * MIB)
    max_stream_line: Size = Size(32 * MIB)
    max_json_depth: Positive = 256
    max_hops: Positive = 8
    header_timeout: Seconds = 30
    body_timeout: Seconds = 60
    connect_timeout: Seconds = 10
    upstream_timeout: Seconds = 600
    drain_timeout: Seconds = 30

    max_open_calls: Positive = 20_000
    budget_wait: Annotated[float, Meta(ge=0, le=600)] = 2
    ledger_days: Positive = 90
    log_format: Literal["text", "json"] = "text"
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    retries: Count = 1
    max_retry_wait: Seconds = 2
    cooldown: Seconds = 10


class SharedSettings(Struct, frozen=True, kw_only=True):
    """The C++ Shepherd's settings, which can be edited here. The gateway has no use for them."""

    streaming: bool = True
    thinking: bool = False
    tui: bool = False
    max_db_size: Size = Size(10 * 1024 * MIB)
    memory_database: str = ""
    auth_mode: Literal["", "none", "json", "msi"] = ""


class AliasTarget(Struct, frozen=True, omit_defaults=True):
    """One deployment behind an alias. The lowest priority goes first; weights share a priority."""

    provider: str
    model: str = ""
    priority: int = 1
    weight: Annotated[float, Meta(gt=0, le=1e9)] = 1


class Config(Struct, frozen=True):
    settings: Settings
    shared: SharedSettings
    providers: list[Provider]
    aliases: dict[str, list[AliasTarget]]
