"""How TensorRT-LLM's server is started."""

import shutil
from pathlib import Path

from shepherd_svc.backends.local.hub import model_folder
from shepherd_svc.backends.local.runner import Recipe, as_words
from shepherd_svc.config.providers import Provider
from shepherd_svc.system.errors import SetupError

_TO_SAVE_MEMORY = "lower --context-size or --parallel, or spread it over more GPUs with --tp"


def recipe(provider: Provider) -> Recipe:
    if (engine := shutil.which("trtllm-serve")) is None:
        raise SetupError("trtllm-serve is not on PATH. Install NVIDIA's tensorrt-llm package.")
    if not provider.model or provider.model.startswith("-"):
        raise SetupError("TensorRT-LLM needs a model. Give its folder, or its hub name, with -m.")
    model = str(model_folder(provider.model, provider.model_path) or provider.model)
    name = Path(provider.model).name
    options = {
        "--served_model_name": name,
        "--max_seq_len": provider.context_size,
        "--max_batch_size": provider.parallel,
        "--tp_size": provider.tp,
        "--pp_size": provider.pp,
        "--tool_parser": "auto",
        "--reasoning_parser": "auto",
        # It takes neither a key nor a Unix socket.
        "--middleware": "shepherd_engine_key.KeyCheck",
    }
    command = (engine, model.removeprefix("hf:"), *as_words(options), "--no-telemetry")
    variables = {"PYTHONPATH": str(Path(__file__).with_name("tensorrt_path"))}
    return Recipe(name, command, _TO_SAVE_MEMORY, takes_socket=False, variables=variables)
