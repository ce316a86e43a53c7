"""The commands that can be typed after `shepherd`, and after a slash in a session."""

from shepherd_svc.cli import (
    alias,
    apikey,
    config,
    mcp,
    memory,
    provider,
    sched,
    secret,
    session,
    tools,
    usage,
)

SUBCOMMANDS = (
    *(provider.group, alias.group, apikey.group, config.group, tools.group, session.group),
    *(memory.group, sched.group, secret.group, mcp.group, mcp.secure_group),
    *(usage.usage, usage.audit, config.edit_system),
)
