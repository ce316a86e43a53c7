"""llama.cpp's server, run as a supervised child on a private socket."""

import asyncio
import logging
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import aiohttp
from yarl import URL

from shepherd_svc.backends.api import ApiBackend
from shepherd_svc.backends.attempt import Shared
from shepherd_svc.backends.backend import Call, Sink
from shepherd_svc.backends.endpoints import Endpoints
from shepherd_svc.backends.http import Request, Upstream
from shepherd_svc.backends.link import Link
from shepherd_svc.chat.errors import ChatError, Fault
from shepherd_svc.chat.models import ModelCard
from shepherd_svc.config.providers import Provider
from shepherd_svc.system.children import Child
from shepherd_svc.system.errors import SetupError
from shepherd_svc.system.paths import data_dir, user_path
from shepherd_svc.system.terminal import printable
from shepherd_svc.wire.replies import Progress

log = logging.getLogger(__name__)

_ENDPOINTS = Endpoints(URL("http://localhost"), "/v1/chat/completions", None, "/v1/models")
_POLL_SECONDS = 0.05
_LOAD_SECONDS = 1800
_LONGEST_BACKOFF = 60


def installed_engine() -> Path:
    return data_dir() / "engines" / "llamacpp"


def find_engine() -> str | None:
    return shutil.which("llama-server") or shutil.which(
        "llama-server", path=installed_engine() / "bin"
    )


def model_name(provider: Provider) -> str:
    return Path(provider.model).name.removesuffix(".gguf")


class LlamaCpp:
    """Loads on first use unless it is started, and is started again whenever it dies."""

    def __init__(self, provider: Provider, shared: Shared) -> None:
        self._name = model_name(provider)
        self.command = command_of(provider)
        # The folder's mode, 0700, is what keeps other users off the socket.
        self._folder = tempfile.TemporaryDirectory(prefix="shepherd-", dir=_short_folder())
        self._socket = Path(self._folder.name) / "llama.sock"
        # llama-server drops some kept-alive connections after a stream.
        connector = aiohttp.UnixConnector(str(self._socket), force_close=True, limit=0)
        self._upstream = Upstream(_ENDPOINTS.url, connector, shared.settings)
        self.configure(provider, shared)
        self._supervisor: asyncio.Task[None] | None = None
        # Set once a load has ended, well or with the failure below.
        self._settled = asyncio.Event()
        self._failure: str | None = None
        self._window: int | None = None

    def configure(self, provider: Provider, shared: Shared) -> None:
        """Takes the settings that need no new engine."""
        link = Link(provider.name, self._upstream, _ENDPOINTS, "", {})
        self._api = ApiBackend(provider, _ENDPOINTS, link, shared)

    @property
    def is_ready(self) -> bool:
        """One that loads on first use counts as ready until it has tried."""
        return self._supervisor is None or self._is_loaded

    @property
    def _is_loaded(self) -> bool:
        return self._settled.is_set() and not self._failure

    async def start(self) -> None:
        if self._supervisor is None:
            self._supervisor = asyncio.create_task(self._supervise())
        await self._settled.wait()
        if self._failure:
            raise ChatError(Fault.OUTAGE, self._failure, status=503)

    async def answer(self, call: Call, model: str, sink: Sink, progress: Progress) -> None:
        sink.headers = self._api.header(self._name)
        await self.start()
        await self._api.answer(call, self._name, sink, progress)

    async def models(self, hops: int) -> list[ModelCard]:
        return await self._api.models(hops) if self._is_loaded else [ModelCard(self._name)]

    def known_window(self, model: str) -> int | None:
        return self._window

    async def learn_window(self, model: str, hops: int) -> None:
        """From the engine, whose slots share the configured size."""
        with suppress(ChatError):
            await self.start()
            self._window = next((card.context_size for card in await self.models(hops)), None)

    async def close(self) -> None:
        if self._supervisor:
            self._supervisor.cancel()
            await asyncio.wait([self._supervisor])
        await self._api.close()
        self._folder.cleanup()

    async def _supervise(self) -> None:
        backoff = 0.0
        while True:
            began = time.monotonic()
            self._settled.clear()
            try:
                await self._run()
            except OSError as error:
                self._failure = f"Can't run {self.command[0]}: {error.strerror or 'it hangs'}."
            if time.monotonic() - began > _LONGEST_BACKOFF and not self._failure:
                backoff = 0
            if self._failure:
                self._settled.set()
                backoff = max(backoff, 1)
            await asyncio.sleep(backoff)
            backoff = min(backoff * 2 or 0.5, _LONGEST_BACKOFF)

    async def _run(self) -> None:
        log.info("Loading %s", self._name)
        self._socket.unlink(missing_ok=True)
        child = await Child.start([*self.command, "--host", str(self._socket)])
        try:
            async with asyncio.timeout(_LOAD_SECONDS):
                while child.exit_code is None:
                    if await self._is_healthy():
                        break
                    await asyncio.sleep(_POLL_SECONDS)
            loaded = child.exit_code is None
            if loaded:
                self._failure = None
                self._settled.set()
                code = await child.wait()
                self._settled.clear()
                log.error("llama-server ended with status %d. Starting it again.", code)
        finally:
            await child.stop()
        if not loaded:
            self._failure = f"llama-server could not load {self._name}: {_cause(child)}"

    async def _is_healthy(self) -> bool:
        with suppress(ChatError):
            return (await self._upstream.request(Request(b"GET", b"/health"))).status == 200
        return False


def command_of(provider: Provider) -> list[str]:
    model = _model_file(provider, provider.model)
    engine = find_engine()
    if engine is None:
        raise SetupError(
            "llama-server is not on PATH. Install llama.cpp, or let Shepherd fetch it with "
            "`shepherd engine install llamacpp`."
        )
    layers = (
        provider.gpu_layers if provider.gpu_layers >= 0 else os.environ.get("GGML_N_GPU_LAYERS")
    )
    template = provider.chat_template and user_path(provider.chat_template)
    options = {
        "--model": model,
        "--alias": model_name(provider),
        "--ctx-size": provider.context_size,
        "--threads": provider.n_threads,
        "--batch-size": provider.n_batch,
        "--ubatch-size": provider.ubatch,
        "--parallel": provider.parallel,
        "--n-gpu-layers": None if layers is None else str(layers),
        "--cache-type-k": provider.cache_type,
        "--cache-type-v": provider.cache_type,
        "--flash-attn": provider.flash_attn and "on",
        "--model-draft": provider.model_draft and _model_file(provider, provider.model_draft),
        "--spec-draft-n-max": provider.draft_max,
        "--chat-template-file": template,
    }
    given = [str(word) for option, value in options.items() if value for word in (option, value)]
    return [engine, *given, "--jinja", "--no-webui", "--no-slots", "--offline"]


def _model_file(provider: Provider, name: str) -> Path:
    if not name:
        raise SetupError("llama.cpp needs a model. Name its file with -m FILE.gguf.")
    folders = [Path(provider.model_path)] if provider.model_path else []
    folders += [Path(), data_dir() / "models", Path("~/models")]
    for folder in folders:
        path = (user_path(folder) / user_path(name)).absolute()
        if path.is_file():
            with path.open("rb") as file:
                if file.read(4) != b"GGUF":
                    raise SetupError(f"{path} is not a GGUF model. Download it again.")
            return path
    raise SetupError(
        f"There is no model file {name}, here or in {data_dir() / 'models'}. "
        "Give its whole path, or name a provider's API with --backend."
    )


def _short_folder() -> str:
    """A socket's whole path must fit in about 100 bytes."""
    return tempfile.gettempdir() if len(tempfile.gettempdir()) < 60 else "/tmp"


def _cause(child: Child) -> str:
    lines = child.last_lines()
    blamed = [line for line in lines if "error" in line.lower() or "failed" in line.lower()]
    return printable(
        (blamed or lines[-1:] or [f"it ended with status {child.exit_code}"])[0].strip()
    )
