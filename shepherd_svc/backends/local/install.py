"""Installs llama.cpp from conda-forge into Shepherd's own folder. Needs the `local` extra."""

import asyncio
from importlib.util import find_spec
from pathlib import Path

from shepherd_svc.backends.local.llamacpp import installed_engine
from shepherd_svc.system.errors import SetupError

# The release that the tests run against.
_LLAMA_CPP = "llama.cpp 9222.* cpu*"


def require_local_extra() -> None:
    if not all(map(find_spec, ("rattler", "huggingface_hub", "gguf"))):
        raise SetupError(
            "This needs Shepherd's `local` extra, which the single file lacks. In a checkout, run "
            "`pip install '.[local]'`; or put your own llama-server on PATH."
        )


def install_llamacpp() -> Path:
    require_local_extra()
    import rattler

    async def install() -> None:
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], [_LLAMA_CPP], virtual_packages=machine)
        await rattler.install(records, installed_engine(), show_progress=True)

    try:
        asyncio.run(install())
    except Exception as error:  # rattler's errors have no common base
        raise SetupError(
            f"Can't install llama.cpp from conda-forge: {error}\n"
            "Check the network, or put your own llama-server on PATH."
        ) from None
    return installed_engine() / "bin" / "llama-server"
