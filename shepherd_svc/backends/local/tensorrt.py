"""How TensorRT-LLM's server is started."""

import shutil
from pathlib import Path

from shepherd_svc.backends.local.runner import Recipe
from shepherd_svc.config.providers import Provider
from shepherd_svc.system.errors import SetupError
from shepherd_svc.system.paths import user_path

_TO_SAVE_MEMORY = "lower --context-size or --parallel, or spread it over more GPUs with --tp"


def recipe(provider: Provider) -> Recipe:
    if (engine := shutil.which("trtllm-serve")) is None:
        raise SetupError("trtllm-serve is not on PATH. Install NVIDIA's tensorrt-llm package.")
    if not provider.model or provider.model.startswith("-"):
        raise SetupError("TensorRT-LLM needs a model. Give its folder, or its hub name, with -m.")
    folders = [
        user_path(each) / user_path(provider.model) for each in (provider.model_path, "~/models")
    ]
    model = next((str(each.absolute()) for each in folders if each.is_dir()), provider.model)
    name = Path(provider.model).name
    options = {
        "--served_model_name": name,
        "--max_seq_len": provider.context_size,
        "--max_batch_size": provider.parallel,
        "--tp_size": provider.tp,
        "--pp_size": provider.pp,
        "--tool_parser": "auto",
        "--reasoning_parser": "auto",
    }
    given = [str(word) for option, value in options.items() if value for word in (option, value)]
    command = (engine, model.removeprefix("hf:"), *given, "--no-telemetry")
    return Recipe(name, command, _TO_SAVE_MEMORY, takes_socket=False)
