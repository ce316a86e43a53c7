"""Where Shepherd keeps things. The first two folders are the C++ Shepherd's too."""

import os
from pathlib import Path


def config_dir() -> Path:
    return _xdg("XDG_CONFIG_HOME", ".config")


def data_dir() -> Path:
    return _xdg("XDG_DATA_HOME", ".local/share")


def runtime_dir() -> Path:
    base = os.environ.get("XDG_RUNTIME_DIR")
    # `su` and `sudo -E` pass on another user's folder.
    if base and Path(base).is_dir() and Path(base).stat().st_uid == os.geteuid():
        return Path(base) / "shepherd"
    return data_dir() / "run"


def default_config_file() -> Path:
    own, shared = config_dir() / "config.json", Path("/etc/shepherd/config.json")
    return shared if not own.exists() and shared.exists() else own


def user_path(text: str | Path) -> Path:
    """With ~ expanded. Path.expanduser would raise for an unknown user; this leaves it as typed."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def _xdg(variable: str, fallback: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / fallback) / "shepherd"
