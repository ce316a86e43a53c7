"""How the ExLlamaV2 worker is started, and what it is told."""

import sys
from importlib.util import find_spec
from pathlib import Path

from msgspec import Struct, json

from shepherd_svc.backends.local.hub import model_folder
from shepherd_svc.backends.local.runner import Recipe
from shepherd_svc.config.providers import Provider
from shepherd_svc.system.errors import SetupError
from shepherd_svc.system.paths import data_dir, user_path

_TO_SAVE_MEMORY = "lower --context-size, use --cache-type q4_0, or choose a smaller quant"
# Its first import compiles CUDA code.
_INHERITED = ("CUDA_HOME", "CUDA_PATH", "TORCH_CUDA_ARCH_LIST", "MAX_JOBS", "CC", "CXX")


class Options(Struct, frozen=True):
    folder: str
    build_folder: str
    template_file: str = ""
    # With 0, the model's own, within reason.
    context_size: int = 0
    batch_size: int = 0
    cache_type: str = "f16"


def recipe(provider: Provider) -> Recipe:
    if find_spec("exllamav2") is None:
        raise SetupError(
            "ExLlamaV2 is not installed. It needs a Shepherd that was installed with "
            "`pip install 'shepherd-svc[exllama]'`, and not the single file."
        )
    folder = model_folder(provider.model, provider.model_path) if provider.model else None
    if folder is None or not (folder / "config.json").is_file():
        raise SetupError(
            f"'{provider.model}' is no folder with a config.json. Give -m the folder of an EXL2, "
            "GPTQ or FP16 model. For a .gguf file, leave out --backend."
        )
    if provider.tp > 1 or provider.cache_type == "f32":
        raise SetupError(
            "ExLlamaV2 fills one GPU after another, and has no f32 cache. Leave out --tp and f32."
        )
    template = provider.chat_template and str(user_path(provider.chat_template).absolute())
    options = Options(
        str(folder),
        str(data_dir() / "engines" / "exllamav2"),
        template,
        provider.context_size,
        provider.parallel,
        provider.cache_type,
    )
    # -P: a file in the current folder must not stand in for a package.
    command = (sys.executable, "-P", "-m", f"{__package__}.worker", json.encode(options).decode())
    inherits = (*_INHERITED, "PYTHONPATH")
    return Recipe(Path(folder).name, command, _TO_SAVE_MEMORY, title="ExLlamaV2", inherits=inherits)
