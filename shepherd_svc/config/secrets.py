"""Secrets: the encrypted store, and the references to secrets that a config may hold.

${NAME} is an environment variable, ${file:PATH} a file, and ${secret:NAME} an entry of the store.
"""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from shepherd_svc.system.errors import SetupError
from shepherd_svc.system.files import locked, read_json_object, write_json_object, write_private
from shepherd_svc.system.paths import user_path

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

REFERENCE = re.compile(r"\$\{(?:(file|secret):)?([^}]+)\}")


class SecretStore:
    """The master key is in the data folder, so a copied config folder gives nothing away."""

    def __init__(self, path: Path, master_key: Path) -> None:
        self.path = path
        self._master_key = master_key

    def put(self, name: str, value: str) -> str:
        """Returns the reference to write in its place."""
        with locked(self.path):
            entries = read_json_object(self.path)
            if not self._master_key.exists():
                self._make_master_key()
            entries[name] = self._cipher().encrypt(value.encode()).decode()
            write_json_object(self.path, entries)
        return f"${{secret:{name}}}"

    def forget(self, text: str) -> None:
        """Removes the entries that `text` refers to."""
        names = {name for kind, name in REFERENCE.findall(text) if kind == "secret"}
        if names:
            with locked(self.path):
                entries = read_json_object(self.path)
                write_json_object(self.path, {k: v for k, v in entries.items() if k not in names})

    def resolve(self, text: str) -> str:
        return checked(REFERENCE.sub(lambda found: self._look_up(found[1], found[2]).strip(), text))

    def _look_up(self, kind: str | None, name: str) -> str:
        if kind == "secret":
            return self._decrypt(name)
        if kind == "file":
            try:
                value = user_path(name).read_text("utf-8-sig", errors="replace")
            except OSError as error:
                raise SetupError(f"Can't read the key file {name}: {error.strerror}.") from None
            except ValueError:
                raise SetupError(
                    f"{name} is not a path here. Give the file's whole path."
                ) from None
            if not value.strip():
                raise SetupError(f"The key file {name} is empty. Put the key in it.")
            return value
        if not os.environ.get(name, "").strip():
            raise SetupError(f"The variable {name} is not set. Export it before starting Shepherd.")
        return os.environ[name]

    def _decrypt(self, name: str) -> str:
        from cryptography.fernet import InvalidToken

        again = "Set the key again with `shepherd provider NAME set api_key`."
        token = read_json_object(self.path).get(name)
        if not isinstance(token, str):
            raise SetupError(f"{self.path} has no secret '{name}'. {again}")
        try:
            return self._cipher().decrypt(token).decode()
        except InvalidToken:
            raise SetupError(f"{self._master_key} does not open '{name}'. {again}") from None

    def _make_master_key(self) -> None:
        from cryptography.fernet import Fernet

        write_private(self._master_key, Fernet.generate_key())

    def _cipher(self) -> "Fernet":
        from cryptography.fernet import Fernet  # slow to import, and many set-ups never need it

        try:
            return Fernet(self._master_key.read_bytes().strip())
        except (FileNotFoundError, ValueError):
            raise SetupError(
                f"The master key {self._master_key} is missing or damaged. Restore it, or remove "
                "it and set each key again with `shepherd provider NAME set api_key`."
            ) from None


def checked(text: str) -> str:
    """A secret goes into a header line, where a line break would start another."""
    text = text.strip()
    if not (text.isascii() and text.isprintable()):
        raise SetupError(
            "A key or header value holds a line break or a character that is not ASCII. "
            "Check that it was copied alone and whole."
        )
    return text


def masked(text: str) -> str:
    """A secret setting as a listing shows it: a reference as it is, anything else hidden."""
    return text if not text or REFERENCE.fullmatch(text) else "(hidden)"
