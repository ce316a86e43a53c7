"""The files that one Shepherd works with."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from msgspec import to_builtins

from shepherd_svc.auth.key_store import KeyDatabase, KeyFile
from shepherd_svc.config.file import ConfigFile, get
from shepherd_svc.config.secrets import REFERENCE, SecretStore
from shepherd_svc.config.settings import Config
from shepherd_svc.system import paths
from shepherd_svc.system.errors import SetupError
from shepherd_svc.system.files import read_json_object
from shepherd_svc.system.paths import user_path

if TYPE_CHECKING:
    from shepherd_svc.sched.sets import ScheduleSet


class Home:
    def __init__(self, config_path: Path | None = None) -> None:
        self.config = ConfigFile(config_path or paths.default_config_file())
        self.data = paths.data_dir()
        self.secrets = SecretStore(paths.config_dir() / "secrets.json", self.data / "master.key")
        self.ledger = self.data / "ledger.db"
        self.sessions = self.data / "sessions.db"
        self.key_database = KeyDatabase(self.data / "keys.db")

    def key_file(self, apikey_store: str) -> KeyFile:
        """The C++ Shepherd's key file, which its `apikey_store` setting can move."""
        scheme, _, path = apikey_store.partition("://")
        if apikey_store and scheme != "file":
            raise SetupError(
                "apikey_store must be file:// or file:///PATH: this version keeps client keys on "
                "its own disk. Make them with `shepherd apikey add NAME`."
            )
        return KeyFile(user_path(unquote(path)) if path else paths.config_dir() / "api_keys.json")

    def schedules(self, name: str | None) -> "ScheduleSet":
        from shepherd_svc.sched.sets import ScheduleSet

        return ScheduleSet(
            self.data / "schedules.db", self.config.path, (name or "default").strip()
        )

    def memory_file(self, setting: str) -> Path:
        path = setting.strip().removeprefix("sqlite://")
        if "://" in path:
            raise SetupError(
                "memory_database must be a file: this version keeps memory in SQLite. Run "
                "`shepherd config unset memory_database`, or start with --norag."
            )
        for variable in re.findall(r"\$\{(\w+)\}", path):
            if not os.environ.get(variable):
                raise SetupError(f"memory_database names {variable}, which is not set. Export it.")
        file = user_path(os.path.expandvars(path)).absolute() if path else self.data / "memory.db"
        if file.is_dir():
            raise SetupError(f"memory_database is the folder {file}. Name a file in it.")
        return file

    def secret_files(self, config: Config) -> list[Path]:
        """Those that can lie anywhere: by the flags, and by the file, whichever is in use."""
        saved = read_json_object(self.config.path)
        written = [saved, self.config.provider_entries(saved), to_builtins(config.providers)]
        references = REFERENCE.findall(json.dumps(written, ensure_ascii=False))
        keys = [user_path(name) for kind, name in references if kind == "file"]
        # Also the saved one, if a flag has put another in its place.
        for setting in (config.assistant.memory_database, str(get(saved, "memory_database") or "")):
            with suppress(SetupError):
                keys += [Path(f"{self.memory_file(setting)}{end}") for end in ("", "-wal", "-shm")]
        return [self.config.path, self.key_file(config.settings.apikey_store).path, *keys]
