"""Where Shepherd keeps things. The first two folders are the C++ Shepherd's too."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

SYSTEM_UNITS = Path("/etc/systemd/system")
SHELL = "/bin/bash" if Path("/bin/bash").exists() else "/bin/sh"


def config_dir() -> Path:
    return _xdg("XDG_CONFIG_HOME", ".config")


def data_dir() -> Path:
    return _xdg("XDG_DATA_HOME", ".local/share")


def runtime_dir() -> Path:
    base = os.environ.get("XDG_RUNTIME_DIR")
    # `su` and `sudo -E` pass on another user's folder.
    if base and Path(base).is_dir() and Path(base).stat().st_uid == os.geteuid():
        return Path(base) / "shepherd"
    return servers_dir()


def servers_dir() -> Path:
    """It has the record of each server that uses this data, or a link to it."""
    return data_dir() / "run"


def default_config_file() -> Path:
    own, shared = config_dir() / "config.json", Path("/etc/shepherd/config.json")
    # The service's is its own user's alone.
    return shared if not own.exists() and os.access(shared, os.R_OK) else own


def single_file() -> Path | None:
    """The file that was started, if this is the single file."""
    path = os.environ.get("SHEPHERD_EXECUTABLE")
    return Path(path) if path and Path(sys.executable).name == "shepherd" else None


def acts_for_service(arguments: Sequence[str]) -> bool:
    """Whether this is root, with a system service installed, and no other data chosen."""
    if os.geteuid() or {"XDG_CONFIG_HOME", "XDG_DATA_HOME"} & os.environ.keys():
        return False
    has_own_config = any(word.partition("=")[0] in ("-c", "--config") for word in arguments)
    return not has_own_config and any(SYSTEM_UNITS.glob("shepherd-*.service"))


def user_path(text: str | Path) -> Path:
    """With ~ expanded. Path.expanduser would raise for an unknown user; this leaves it as typed."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def _xdg(variable: str, fallback: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / fallback) / "shepherd"
