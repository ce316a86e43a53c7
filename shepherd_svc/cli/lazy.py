"""Commands that cost nothing, in start-up or in the help, to whoever does not use them."""

from importlib import import_module

import click

from shepherd_svc.system.paths import data_dir

# By name, the module in cli/lanes. Each has a command of that name.
_OF_LANES = {
    "init": "repos",
    "repo": "repos",
    "hook": "repos",
    "settings": "settings",
    "lane": "lane",
    "run": "run",
    "feat": "feat",
    "app": "feat",
    "forge": "forge",
    "tag": "records",
    "decision": "records",
    "next": "records",
}


class WithLanes(click.Group):
    def get_command(self, ctx: click.Context | None, cmd_name: str) -> click.Command | None:
        if module := _OF_LANES.get(cmd_name):
            commands = vars(import_module(f"shepherd_svc.cli.lanes.{module}")).values()
            return next(x for x in commands if isinstance(x, click.Command) and x.name == cmd_name)
        return self.commands.get(cmd_name)

    def list_commands(self, ctx: click.Context | None) -> list[str]:
        """Until there is a repo, the two that add one stand for them all."""
        is_in_use = (data_dir() / "lanes.db").exists()
        return sorted([*self.commands, *(_OF_LANES if is_in_use else ["init", "feat"])])

    def every_name(self) -> list[str]:
        return sorted([*self.commands, *_OF_LANES])
