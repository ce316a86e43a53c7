"""ExLlamaV2, as a worker process that speaks Chat Completions. Only gpu.py needs a GPU."""
