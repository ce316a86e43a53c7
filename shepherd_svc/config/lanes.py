"""The `lanes` section of config.json."""

from typing import Annotated

from msgspec import Meta, Struct

from shepherd_svc.config.file import ConfigFile, Document, get
from shepherd_svc.config.limits import Amount
from shepherd_svc.config.settings import Positive, Seconds
from shepherd_svc.config.values import read_struct


class Profile(Struct, frozen=True, kw_only=True):
    """What each repo can have a value of its own for."""

    # Shell commands. Both run in the sandbox, in the lane's worktree.
    setup: str = ""
    gate: str = ""
    agent: str = "shepherd"
    model: str = ""
    # The agent uses its own login, and not the gateway.
    subscription: bool = False
    tag_prefix: Annotated[str, Meta(pattern=r"^(\w[\w./-]*)?$")] = "v"

    run_timeout: Seconds = 3600
    idle_timeout: Seconds = 900
    gate_timeout: Seconds = 1800
    run_tokens: Positive = 20_000_000
    # Here and below, 0 is no limit.
    run_usd: Amount = 0


class LaneSettings(Profile, frozen=True, kw_only=True):
    max_runs: Positive = 8
    daily_usd: Amount = 0
    daily_tokens: Annotated[int, Meta(ge=0)] = 0
    # By name, a shell command that is an agent.
    agents: dict[str, str] = {}


def lane_settings(file: ConfigFile, document: Document) -> LaneSettings:
    return read_struct(LaneSettings, get(document, "lanes") or {}, f"{file.where}, lanes")
