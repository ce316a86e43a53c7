"""How each coding agent is started, and how its output is read.

In all texts, $url and $key are the run's own gateway, and $model is its model. Each is told to ask
for no permission: nobody could answer, and the sandbox is what confines it.
"""

import shlex

from msgspec import Struct

from shepherd_svc.config.lanes import LaneSettings
from shepherd_svc.lanes.agents.output import Rule
from shepherd_svc.system.errors import unknown
from shepherd_svc.system.paths import SHELL

OWN_AGENT = "shepherd"


class Setup(Struct, frozen=True):
    words: str = ""
    variables: dict[str, str] = {}
    # In its scratch home.
    files: dict[str, str] = {}


class Adapter(Struct, frozen=True):
    """The prompt is on standard input, or else $prompt in `last_words`."""

    always: Setup
    # None if it can't be pointed at a gateway.
    metered: Setup | None
    rules: tuple[Rule, ...] = ()
    model_words: str = "--model $model"
    resume_words: str = ""
    last_words: str = ""
    # What its own login consists of: files in the person's home, and variables.
    login_files: tuple[str, ...] = ()
    login_variables: tuple[str, ...] = ()
    # These figures are of its whole session, and not of this run.
    cumulative: tuple[str, ...] = ()


_RESULT = {"type": "result"}
_AS_CLAUDE_WRITES = (
    Rule({}, "session", "session_id"),
    Rule({"type": "assistant"}, "said", "message.content.*.text"),
    Rule({"type": "assistant"}, "did", "message.content.*.name message.content.*.input"),
    Rule(_RESULT, "final"),
    Rule(_RESULT | {"is_error": True}, "error", "result errors.*"),
)
_CLINE_PROVIDERS = """{"version": 1, "lastUsedProvider": "openai-compatible", "providers": {
    "openai-compatible": {"updatedAt": "2026-01-01T00:00:00.000Z", "tokenSource": "manual",
    "settings": {"provider": "openai-compatible", "apiKey": "$key", "model": "$model",
    "baseUrl": "$url/v1"}}}}"""
_OPENCODE_CONFIG = """{"model": "shepherd/$model", "small_model": "shepherd/$model", "provider": {
    "shepherd": {"npm": "@ai-sdk/openai-compatible", "models": {"$model": {}},
    "options": {"baseURL": "$url/v1", "apiKey": "$key"}}}}"""
_GEMINI_SETTINGS = """{"security": {"auth": {"selectedType": "%s"}},
    "privacy": {"usageStatisticsEnabled": false}, "general": {"enableAutoUpdate": false}}"""

ADAPTERS = {
    "claude": Adapter(
        Setup(
            "claude -p --output-format stream-json --verbose --permission-mode bypassPermissions",
            {
                "IS_SANDBOX": "1",
                "CLAUDE_CODE_TMPDIR": "$home/tmp",
                "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            },
        ),
        Setup("", {"ANTHROPIC_BASE_URL": "$url", "ANTHROPIC_AUTH_TOKEN": "$key"}),
        (
            *_AS_CLAUDE_WRITES,
            Rule(_RESULT, "usd", "total_cost_usd"),
            Rule(_RESULT, "input", "usage.input_tokens usage.cache_read_input_tokens"),
            Rule(_RESULT, "input", "usage.cache_creation_input_tokens"),
            Rule(_RESULT, "output", "usage.output_tokens"),
        ),
        resume_words="--resume $session",
        login_files=(".claude/.credentials.json",),
        login_variables=("CLAUDE_CODE_OAUTH_TOKEN",),
        cumulative=("usd",),
    ),
    "codex": Adapter(
        Setup(
            "codex exec --json --skip-git-repo-check --dangerously-bypass-approvals-and-sandbox"
            " -c check_for_update_on_startup=false -c analytics.enabled=false"
            " -c features.plugins=false"
        ),
        Setup(
            """-c model_provider=shepherd -c 'model_providers.shepherd={name="Shepherd","""
            """ base_url="$url/v1", env_key="SHEPHERD_KEY", wire_api="responses"}'""",
            {"SHEPHERD_KEY": "$key"},
        ),
        (
            Rule({"type": "thread.started"}, "session", "thread_id"),
            Rule({"type": "item.completed", "item.type": "agent_message"}, "said", "item.text"),
            Rule({"type": "item.completed"}, "did", "item.command item.changes.*.path"),
            Rule({"type": "turn.completed"}, "input", "usage.input_tokens"),
            Rule({"type": "turn.completed"}, "output", "usage.output_tokens"),
            Rule({"type": "turn.completed"}, "final"),
            Rule({"type": "turn.failed"}, "error", "error.message"),
        ),
        resume_words="resume $session",
        last_words="-",
        login_files=(".codex/auth.json",),
        cumulative=("input", "output"),
    ),
    "gemini": Adapter(
        Setup(
            "gemini --skip-trust --approval-mode yolo -o stream-json",
            files={".gemini/settings.json": _GEMINI_SETTINGS % "oauth-personal"},
        ),
        Setup(
            "",
            {"GOOGLE_GEMINI_BASE_URL": "$url", "GEMINI_API_KEY": "$key"},
            {".gemini/settings.json": _GEMINI_SETTINGS % "gemini-api-key"},
        ),
        (
            Rule({}, "session", "session_id"),
            Rule({"type": "message", "role": "assistant"}, "saying", "content"),
            Rule({"type": "tool_use"}, "did", "tool_name parameters"),
            Rule(_RESULT, "input", "stats.input_tokens"),
            Rule(_RESULT, "output", "stats.output_tokens"),
            Rule(_RESULT, "final"),
            Rule(_RESULT | {"status": "error"}, "error", "error.message"),
        ),
        resume_words="--resume $session",
        login_files=(".gemini/oauth_creds.json",),
    ),
    "opencode": Adapter(
        Setup(
            "opencode run --pure --format json --title lane",
            {
                "OPENCODE_DISABLE_AUTOUPDATE": "1",
                "OPENCODE_DISABLE_MODELS_FETCH": "1",
                "OPENCODE_PERMISSION": '{"*": "allow"}',
            },
        ),
        Setup("--model shepherd/$model", {"OPENCODE_CONFIG_CONTENT": _OPENCODE_CONFIG}),
        (
            Rule({}, "session", "sessionID"),
            Rule({"type": "text"}, "said", "part.text"),
            Rule({"type": "tool_use"}, "did", "part.tool part.state.input"),
            Rule({"type": "step_finish"}, "input", "part.tokens.input part.tokens.cache.read"),
            Rule({"type": "step_finish"}, "output", "part.tokens.output part.tokens.reasoning"),
            Rule({"type": "step_finish"}, "usd", "part.cost"),
            Rule({"type": "error"}, "error", "error.name error.data.message"),
        ),
        resume_words="--session $session",
        login_files=(".local/share/opencode/auth.json",),
    ),
    "copilot": Adapter(
        Setup(
            "copilot --allow-all --no-ask-user --disable-builtin-mcps --no-auto-update"
            " --output-format json"
        ),
        Setup(
            "",
            {
                "COPILOT_OFFLINE": "true",
                "COPILOT_PROVIDER_BASE_URL": "$url/v1",
                "COPILOT_PROVIDER_API_KEY": "$key",
            },
        ),
        (
            Rule(_RESULT, "session", "sessionId"),
            Rule({"type": "assistant.message"}, "said", "data.content"),
            Rule({"type": "tool.execution_start"}, "did", "data.toolName data.arguments"),
            Rule({"type": "session.error"}, "error", "data.message"),
            Rule(_RESULT, "final"),
        ),
        resume_words="--resume=$session",
        login_variables=("COPILOT_GITHUB_TOKEN",),
    ),
    "cursor": Adapter(
        Setup("cursor-agent -p --trust --force --output-format stream-json"),
        None,
        (*_AS_CLAUDE_WRITES, Rule({"type": "tool_call", "subtype": "started"}, "did", "tool_call")),
        resume_words="--resume $session",
        last_words="$prompt",
        login_files=(".config/cursor/auth.json",),
        login_variables=("CURSOR_API_KEY",),
    ),
    "kimi": Adapter(
        Setup(
            "kimi -p --stdin --output-format stream-json",
            {
                "KIMI_DISABLE_TELEMETRY": "1",
                "KIMI_CODE_NO_AUTO_UPDATE": "1",
                "KIMI_CODE_WATCH": "0",
            },
        ),
        Setup(
            "",
            {
                "KIMI_MODEL_PROVIDER_TYPE": "openai",
                "KIMI_MODEL_BASE_URL": "$url/v1",
                "KIMI_MODEL_API_KEY": "$key",
                "KIMI_MODEL_NAME": "$model",
            },
        ),
        (
            Rule({}, "session", "session_id"),
            Rule({"role": "assistant"}, "said", "content"),
            Rule({"role": "assistant"}, "did", "tool_calls.*.function"),
        ),
        resume_words="--session $session",
        login_files=(".kimi-code/credentials/kimi-code.json", ".kimi-code/config.toml"),
    ),
    "cline": Adapter(
        Setup(
            "cline --json --auto-approve true",
            {"CLINE_TELEMETRY_DISABLED": "1", "CLINE_NO_AUTO_UPDATE": "1"},
            {".cline/data/settings/global-settings.json": '{"telemetryOptOut": true}'},
        ),
        Setup(files={".cline/data/settings/providers.json": _CLINE_PROVIDERS}),
        (
            Rule({"event.type": "content_start"}, "did", "event.toolName event.input"),
            Rule({"event.toolName": "submit_and_exit"}, "said", "event.input.summary"),
            Rule({"type": "run_result"}, "input", "usage.inputTokens"),
            Rule({"type": "run_result"}, "output", "usage.outputTokens"),
            Rule({"type": "run_result"}, "usd", "usage.totalCost"),
            Rule({"type": "run_result"}, "final"),
            Rule({"type": "run_result", "finishReason": "error"}, "error", "text"),
        ),
        last_words="$prompt",
        login_files=(".cline/data/settings/providers.json",),
    ),
}
# These take the model from their setup, when they are metered.
NAMES_ITS_OWN_MODEL = ("opencode", "kimi", "cline")
_OTHER_NAMES = {"claude-code": "claude", "cursor-agent": "cursor", "kimi-code": "kimi"}
_ANY_CLIENT = {
    "SHEPHERD_MODEL": "$model",
    **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), "$url/v1"),
    **dict.fromkeys(("ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"), "$url"),
    **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"), "$key"),
}


def agent_named(name: str, settings: LaneSettings) -> str:
    known = [OWN_AGENT, *ADAPTERS, *settings.agents]
    plain = name.strip().lower().removesuffix("-cli")
    for spelling in (name.strip(), _OTHER_NAMES.get(plain, plain)):
        if spelling in known:
            return spelling
    raise unknown("agent", name, known)


def adapter_for(name: str, settings: LaneSettings) -> Adapter:
    if command := settings.agents.get(name):
        words = shlex.join([SHELL, "-c", command]).replace("$", "$$")
        return Adapter(Setup(words), Setup("", _ANY_CLIENT), model_words="")
    return ADAPTERS[agent_named(name, settings)]
