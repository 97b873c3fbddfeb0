"""llama.cpp as a peer: write the model in float32, serve it on this machine, and feed it token ids."""

import json
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from einops import rearrange
from timing import timed

from workbench.model.rows import common_length

Tokens = list[int]

START_SECONDS = 120
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def obstacle(plain: Any) -> str | None:
    if shutil.which("llama-server") is None:
        return "llama-server is not on the PATH"
    if plain.device.type != "cpu" or plain.dtype != torch.float32:
        return "it is compared only in float32 on a CPU"
    return None if "SmolLM2" in plain.name_or_path else "only SmolLM2's file can be written"


def write_model(plain: Any, tokenizer: Any, path: Path) -> None:
    import gguf

    config, writer = plain.config, gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    # The server needs the vocabulary to see a stop string.
    ids, kinds = range(config.vocab_size), gguf.TokenType
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    special = tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(ids))
    writer.add_token_types([kinds.CONTROL if number in special else kinds.NORMAL for number in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in plain.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # Hugging Face rotates a head's two halves against each other, and llama.cpp neighbouring rows.
            pattern = "(head half pair) width -> (head pair half) width"
            weight = rearrange(weight, pattern, half=2, pair=config.head_dim // 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def serving(path: Path, slots: int, context: int, *arguments: str) -> Iterator[Callable[..., Tokens]]:
    """A server of our own on a free loopback port. It yields a function that completes one prompt."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = {"--model": path, "--host": "127.0.0.1", "--port": port, "--threads": torch.get_num_threads()}
    options |= {"--parallel": slots, "--ctx-size": slots * context, "--cache-ram": 0}
    # By default its keys and values are float16, and so is its flash attention.
    options |= {"--cache-type-k": "f32", "--cache-type-v": "f32", "--flash-attn": "off"}
    command = [
        "llama-server",
        "--offline",
        *arguments,
        *(str(part) for pair in options.items() for part in pair),
    ]

    def complete(prompt: Tokens, **settings: Any) -> Tokens:
        body = {
            "prompt": prompt,
            "samplers": ["top_k"],
            "top_k": 1,
            "cache_prompt": True,
            "return_tokens": True,
        }
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/completion", json.dumps(body | settings).encode()
        )
        request.add_header("Content-Type", "application/json")
        with DIRECT.open(request, timeout=600) as response:
            return json.load(response)["tokens"]

    log = path.with_suffix(".log")
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            deadline = time.monotonic() + START_SECONDS
            while "server is listening" not in log.read_text(errors="replace"):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(
                        f"llama-server did not start:\n{log.read_text(errors='replace')[-2000:]}"
                    )
                time.sleep(0.1)
            yield complete
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(10)
            server.kill()


def generate(
    plain: Any, tokenizer: Any, prompts: list[Tokens], new_tokens: int, stop: str | None, slots: Sequence[int]
) -> dict[int, tuple[list[Tokens], float]]:
    """For each number of parallel slots, the greedy replies and the seconds that they took.

    Slots do not share a prompt's opening, so each gets it before the clock starts. That favours llama.cpp.
    """
    runs, context = {}, max(map(len, prompts)) + new_tokens + 1
    shared = min(common_length(np.array(prompts[0]), np.array(prompt)) for prompt in prompts)
    with tempfile.TemporaryDirectory() as folder:
        write_model(plain, tokenizer, path := Path(folder) / "model.gguf")
        for count in slots:
            with serving(path, count, context) as complete, ThreadPoolExecutor(count) as pool:
                for slot in range(count):
                    complete(prompts[0][: shared or 1], n_predict=1, id_slot=slot)
                reply = partial(complete, n_predict=new_tokens, stop=[stop] if stop else [])
                runs[count] = timed(partial(_all, pool, reply, prompts))
    return runs


def _all(pool: ThreadPoolExecutor, reply: Callable[[Tokens], Tokens], prompts: list[Tokens]) -> list[Tokens]:
    return list(pool.map(reply, prompts))
