"""GGUF models from Hugging Face, named hf:OWNER/REPO[:QUANT]."""

import asyncio
import os
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import aiohttp
from msgspec import DecodeError, Struct, json
from yarl import URL

from shepherd_svc.backends.local.runner import Report
from shepherd_svc.backends.network import proxy_for
from shepherd_svc.system.claims import Claim
from shepherd_svc.system.errors import SetupError
from shepherd_svc.system.files import private_dir, sha256_of
from shepherd_svc.system.paths import data_dir, user_path

_NAME = re.compile(r"hf:(\w[\w.-]*)/(\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)
_USUAL_QUANTS = ("Q4_K_M", "Q8_0")
_PART = re.compile(r"-\d{5}-of-\d{5}\.gguf$")
_TIMEOUT = aiohttp.ClientTimeout(connect=30, sock_read=60)


def models_dir() -> Path:
    return data_dir() / "models"


def model_folder(name: str, model_path: str) -> Path | None:
    """For the engines whose models are folders."""
    places = (model_path, models_dir(), "~/models")
    folders = (user_path(place) / user_path(name) for place in places)
    return next((each.absolute() for each in folders if each.is_dir()), None)


class Wanted(Struct, frozen=True):
    owner: str
    repository: str
    quant: str

    @classmethod
    def named(cls, name: str) -> "Wanted | None":
        if not name.startswith("hf:"):
            return None
        if not (found := _NAME.fullmatch(name)):
            raise SetupError(f"'{name}' must have the form hf:OWNER/REPO or hf:OWNER/REPO:QUANT.")
        return cls(found[1], found[2], (found[3] or "").upper())

    @property
    def folder(self) -> Path:
        return models_dir() / "hf" / self.owner / self.repository / (self.quant or "default")

    @property
    def file(self) -> Path:
        """It is there only once it is whole."""
        return self.folder / "model.gguf"

    def __str__(self) -> str:
        return f"hf:{self.owner}/{self.repository}" + (f":{self.quant}" if self.quant else "")


class _Content(Struct):
    oid: str


class _File(Struct):
    path: str
    size: int = 0
    lfs: _Content | None = None


async def pull(wanted: Wanted, report: Report) -> None:
    """What an earlier try had fetched is kept."""
    root = os.environ.get("HF_ENDPOINT", "").rstrip("/") or "https://huggingface.co"
    repository, token = (
        f"{wanted.owner}/{wanted.repository}",
        os.environ.get("HF_TOKEN", "").strip(),
    )
    headers = {"Accept-Encoding": "identity"} | (
        {"Authorization": f"Bearer {token}"} if token else {}
    )
    try:
        async with aiohttp.ClientSession(
            headers=headers, timeout=_TIMEOUT, proxy=proxy_for(URL(root)), raise_for_status=True
        ) as session:
            async with session.get(f"{root}/api/models/{repository}/tree/main?recursive=1") as got:
                file = _chosen(wanted, json.decode(await got.read(), type=list[_File]))
            if not (claim := Claim.take(private_dir(wanted.folder) / ".claim")):
                raise SetupError(f"Another Shepherd is downloading {wanted}. Wait for it.")
            try:
                url = f"{root}/{repository}/resolve/main/{quote(file.path)}"
                await _download(session, url, file, wanted, report)
            finally:
                claim.close()
    except aiohttp.ClientResponseError as error:
        raise SetupError(
            f"Hugging Face answered {error.status} for {repository}. Check its name; if it is "
            "gated or private, export HF_TOKEN."
        ) from None
    except (aiohttp.ClientError, TimeoutError, DecodeError) as error:
        raise SetupError(
            f"Downloading {wanted} failed ({type(error).__name__}). Check the network. The next "
            "try goes on from there."
        ) from None


def _chosen(wanted: Wanted, listed: Sequence[_File]) -> _File:
    models = [each for each in listed if re.fullmatch(r"(?!.*mmproj).*\.gguf", each.path)]
    whole = [each for each in models if not _PART.search(each.path)]
    for quant in [wanted.quant] if wanted.quant else _USUAL_QUANTS:
        ending = re.compile(rf"(^|[-./]){re.escape(quant)}(\.gguf)?$", re.IGNORECASE)
        if found := next((each for each in whole if ending.search(each.path)), None):
            return found
    if len(whole) == 1 and not wanted.quant:
        return whole[0]
    if not whole:
        raise SetupError(
            f"{wanted} has no GGUF model in one file. Look for a repository that ends in -GGUF; "
            "download a split model yourself, and give -m its first part."
        )
    quants = ", ".join(re.split(r"[-./]", each.path)[-2] for each in whole)
    raise SetupError(f"Choose a quant for {wanted}, as hf:OWNER/REPO:QUANT. It has: {quants}.")


async def _download(
    session: aiohttp.ClientSession, url: str, file: _File, wanted: Wanted, report: Report
) -> None:
    part = wanted.folder / "download"
    with part.open("ab") as output:
        if (have := output.tell()) < file.size:
            async with session.get(url, headers={"Range": f"bytes={have}-"}) as got:
                have = have if got.status == 206 else output.truncate(0)
                async for block in got.content.iter_chunked(1 << 20):
                    have += await asyncio.to_thread(output.write, block)
                    report(f"Downloading {wanted}: {have >> 20:,} of {file.size >> 20:,} MiB")
                    if have > file.size:
                        break
    report(f"Checking {wanted}")
    if have != file.size or (file.lfs and await asyncio.to_thread(sha256_of, part) != file.lfs.oid):
        part.unlink()
        raise SetupError(f"{wanted} did not match its checksum, and was removed. Try again.")
    part.replace(wanted.file)
