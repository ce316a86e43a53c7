"""`shepherd backup` and `restore`. An archive is a .tar.gz whose first file lists the others."""

import io
import os
import re
import shutil
import tarfile
import tempfile
import time
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from msgspec import DecodeError, Struct, json

from shepherd_svc import __version__
from shepherd_svc.auth.key_store import KeyDatabase, KeyFile
from shepherd_svc.auth.keys import ClientKey
from shepherd_svc.commands.apikeys import Keys
from shepherd_svc.commands.home import Home
from shepherd_svc.commands.key_changes import changed_since
from shepherd_svc.commands.stores import FORMATS, Store, stores_of
from shepherd_svc.config.file import Document, get
from shepherd_svc.store.folder import Folder
from shepherd_svc.system.errors import SetupError
from shepherd_svc.system.files import locked, private_dir, read_json_object, replacing, sha256_of

_FORMAT, _MANIFEST = 1, "manifest.json"
_LONGEST_MANIFEST = 1 << 20
_EARLY_PROVIDER = re.compile(r"providers/[^/\0]+\.json")


class _Manifest(Struct):
    format: int
    shepherd: str = ""
    # By name, each file's SHA-256.
    files: dict[str, str] = {}
    begun: float = 0


class Restored(Struct):
    names: list[str]
    # The folder with what they have replaced.
    aside: Path | None = None
    # The names of the client keys that were not put back as they were.
    keys_kept: list[str] = []


def write_backup(home: Home, output: BinaryIO) -> list[str]:
    """Returns what is wrong with it. One store's trouble does not keep the others from it."""
    with _scratch() as name:
        folder, problems, begun = Path(name), [], time.time()
        # Together, so that no secret is missing that the config names, nor the key to one.
        with locked(home.config.path), locked(home.secrets.path):
            places = _places(home, _saved(home.config.path))
            for name, path in places.items():
                if name not in (*FORMATS, "master.key") and path.exists():
                    shutil.copyfile(path, private_dir((folder / name).parent) / Path(name).name)
            if keys := home.secrets.master_keys():
                (folder / "master.key").write_bytes(b"\n".join(keys))
            try:
                home.secrets.check()
            except SetupError as error:
                problems.append(f"Its secrets can't be opened. {error}")
        for name in sorted(FORMATS.keys() & places.keys()):
            try:
                if places[name].exists():
                    Store(places[name], FORMATS[name]).copy_to(folder / name)
            except SetupError as error:
                (folder / name).unlink(missing_ok=True)
                problems.append(f"It lacks {name}. {error}")
        _pack(folder, [name for name in places if (folder / name).exists()], begun, output)
    return problems


def is_backup(path: Path) -> bool:
    with suppress(tarfile.TarError, EOFError, zlib.error), tarfile.open(path, "r|gz") as archive:
        return getattr(archive.next(), "name", "") == _MANIFEST
    return False


def restore(home: Home, source: BinaryIO, *, only_check: bool) -> Restored:
    beside_data = partial(tempfile.TemporaryDirectory, prefix=".restore-")
    with _scratch() if only_check else beside_data(dir=private_dir(home.data)) as name:
        folder = Path(name)
        manifest = _unpack(home, source, folder)
        names = list(manifest.files)
        for name in FORMATS.keys() & names:
            Store(folder / name, FORMATS[name]).check(f"The archive's {name}")
        if only_check:
            return Restored(names)
        places = _places(home, _saved(folder / "config.json"))
        ours = {*_places(home, {}).values(), *_places(home, _saved(home.config.path)).values()}
        if anothers := [path for path in places.values() if path not in ours and path.exists()]:
            raise SetupError(
                f"That backup's config names {anothers[0]}, which another Shepherd may be using. "
                "Nothing was changed. Move that file away, or restore it on another machine."
            )
        places |= {name: home.config.path.parent / name for name in names if name not in places}
        with home.to_ourselves():
            changed, keys = changed_since(home.data, manifest.begun), _present_keys(home)
            aside = _replace(places, folder, home.data)
            if home.secrets.has_credential:  # or the master key would stay on this disk
                home.secrets.rotate()
            if changed:  # or it would give back a key, or a right, that has been taken away
                key_file = places.get("api_keys.json")
                address = key_file.absolute().as_uri() if key_file else "file://"
                Keys(Home(store="sqlite"), address).put_back(changed, keys)
            return Restored(names, aside, sorted(changed))


def _present_keys(home: Home) -> list[ClientKey]:
    with suppress(SetupError):  # damage may be the reason for the restore
        return KeyDatabase(Folder(home.data)).read()
    return []


def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Not on the data's disk, which may be full or read-only; nor in /tmp, which may be memory."""
    usual = os.environ.get("TMPDIR") or "/var/tmp"
    return tempfile.TemporaryDirectory(dir=usual if os.access(usual, os.W_OK) else None)


def _pack(folder: Path, names: list[str], begun: float, output: BinaryIO) -> None:
    if not names:
        raise SetupError("There is nothing to back up.")
    digests = {name: sha256_of(folder / name) for name in names}
    manifest = _Manifest(_FORMAT, __version__, digests, begun)
    (folder / _MANIFEST).write_bytes(json.encode(manifest))
    with tarfile.open(fileobj=output, mode="w:gz", compresslevel=1) as archive:
        for name in (_MANIFEST, *names):
            (folder / name).chmod(0o600)
            archive.add(folder / name, name)


def _saved(config: Path) -> Document:
    """A config that can't be read is kept all the same."""
    with suppress(SetupError):
        return read_json_object(config)
    return {}


def _places(home: Home, config: Document) -> dict[str, Path]:
    """By its name in an archive, where each file belongs under that config."""
    stores = stores_of(home, str(get(config, "memory_database") or ""))
    places = {name: store.path for name, store in stores.items()}
    places |= {"config.json": home.config.path, "secrets.json": home.secrets.path}
    places |= {
        name: home.data / name for name in ("master.key", "history", "tls/cert.pem", "tls/key.pem")
    }
    places |= {f"providers/{path.name}": path for path in home.config.provider_files()}
    with suppress(SetupError):
        if isinstance(keys := home.key_file(str(get(config, "apikey_store") or "")), KeyFile):
            places["api_keys.json"] = keys.path
    return places


def _unpack(home: Home, source: BinaryIO, folder: Path) -> _Manifest:
    known, manifest = _places(home, {}), None
    try:
        with tarfile.open(fileobj=source, mode="r|gz") as archive:
            for member in archive:
                content = archive.extractfile(member) if member.isfile() else None
                content = content or io.BytesIO()
                if manifest is None:
                    manifest = _manifest(content.read(_LONGEST_MANIFEST))
                elif member.name in known or _EARLY_PROVIDER.fullmatch(member.name):
                    private_dir((folder / member.name).parent)
                    with replacing(folder / member.name) as file:
                        shutil.copyfileobj(content, file)
    except (tarfile.TarError, EOFError, zlib.error, DecodeError, UnicodeDecodeError):
        manifest = None
    if manifest is None:
        raise SetupError("That is no Shepherd backup, or it is cut off. Nothing was changed.")
    unpacked = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    for name, digest in manifest.files.items():
        if name not in unpacked or sha256_of(folder / name) != digest:
            raise SetupError(f"The archive's {name} is damaged. Nothing was changed. Use another.")
    for name in unpacked - manifest.files.keys():
        (folder / name).unlink()
    return manifest


def _manifest(content: bytes) -> _Manifest:
    manifest = json.decode(content, type=_Manifest)
    if manifest.format > _FORMAT:
        raise SetupError(f"That backup is of Shepherd {manifest.shepherd}. Upgrade this one.")
    return manifest


def _replace(places: dict[str, Path], new: Path, data: Path) -> Path | None:
    """What was there is moved aside, and is moved back if this fails."""
    aside = Path(tempfile.mkdtemp(dir=data, prefix=time.strftime("before-restore-%F-")))
    moves = [
        (Path(f"{path.resolve()}{end}"), aside / f"{name}{end}")
        for name, path in places.items()
        for end in ("", "-wal", "-shm", "-journal")
    ]
    moves += [(new / name, path.resolve()) for name, path in places.items()]
    done: list[tuple[Path, Path]] = []
    try:
        for source, target in moves:
            if source.exists():
                private_dir(target.parent)
                shutil.move(source, target)
                done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            shutil.move(target, source)
        raise
    if any(aside.iterdir()):
        return aside
    aside.rmdir()
    return None
