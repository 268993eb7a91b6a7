"""llama.cpp as a peer for Granite, where the packages llama-cpp-python and gguf are installed.

Its fork ik_llama.cpp takes part where its `llama-bench` is on the path.
"""

import ctypes
import functools
import importlib
import importlib.util
import json
import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from crossrank.engine.setup import Setup
from crossrank.models.loading.config import Config
from crossrank.runtime.resources import limits


def convert(setup: Setup, tensors: dict[str, Tensor], scratch: Path) -> Path | None:
    """transformers' tensors as a GGUF file, if llama.cpp can take part."""
    installed = all(importlib.util.find_spec(name) for name in ("llama_cpp", "gguf"))
    if not (installed and setup.checkpoint.config.text("model_type") == "granitemoe" and setup.dtype == torch.bfloat16):
        return None
    _write_gguf(setup.checkpoint.config, tensors, file := scratch / "model.gguf")
    return file


def quantize(plain: Path, format: str) -> Path:
    library, file = _library()[0], plain.with_stem(format)
    settings = library.llama_model_quantize_default_params()
    settings.ftype = getattr(library, f"LLAMA_FTYPE_MOSTLY_{format}")
    if library.llama_model_quantize(os.fsencode(plain), os.fsencode(file), ctypes.byref(settings)):
        raise OSError(f"llama.cpp can't convert {plain} to {format}")
    return file


def has_ik_bench() -> bool:
    """Only the fork's has the option that repacks weights while loading."""
    program = shutil.which("llama-bench")
    return bool(program and b"--run-time-repack" in subprocess.run([program, "--help"], capture_output=True).stdout)


def time_ik_bench(file: Path, length: int, num_steps: int) -> tuple[float, float]:
    """Seconds for a prefill, and for a decode step. Of two runs it takes the second."""
    options = "-m", file, "-t", limits.usable_cores(), "-rtr", 1, "-p", length, "-n", num_steps, "-r", 2, "-o", "json"
    output = subprocess.run(["llama-bench", *map(str, options)], capture_output=True, check=True).stdout
    prefill, decode = (test["samples_ns"][-1] / 1e9 for test in json.loads(output[output.index(b"[\n") :]))
    return prefill, decode / num_steps


@functools.cache
def _library() -> tuple[Any, object]:
    """With the callback that silences it, which must stay alive."""
    library: Any = importlib.import_module("llama_cpp")
    library.llama_log_set(silence := library.llama_log_callback(lambda *message: None), None)
    library.llama_backend_init()
    return library, silence


class LlamaCpp:
    def __init__(self, file: Path, setup: Setup) -> None:
        self._lib, self._vocab_size = _library()[0], setup.checkpoint.config.count("vocab_size")
        model = self._model = self._lib.llama_model_load_from_file(
            os.fsencode(file), self._lib.llama_model_default_params()
        )
        settings = self._lib.llama_context_default_params()
        settings.n_ctx = 1024
        settings.n_threads = settings.n_threads_batch = limits.usable_cores()
        self._context = self._lib.llama_init_from_model(model, settings) if model else None
        if not self._context:
            raise OSError(f"llama.cpp can't load {file}")

    def close(self) -> None:
        self._lib.llama_free(self._context)
        self._lib.llama_model_free(self._model)

    def all_logits(self, ids: Sequence[int]) -> Tensor:
        self._lib.llama_memory_clear(self._lib.llama_get_memory(self._context), False)
        self._forward(ids, (ctypes.c_int8 * len(ids))(*[1] * len(ids)))
        logits = self._lib.llama_get_logits(self._context)
        return torch.from_numpy(np.ctypeslib.as_array(logits, (len(ids), self._vocab_size)))

    def start(self, prompt: Sequence[int]) -> Tensor:
        self._lib.llama_memory_clear(self._lib.llama_get_memory(self._context), False)
        return self._forward(prompt)

    def feed(self, token: int) -> Tensor:
        return self._forward([token])

    def _forward(self, ids: Sequence[int], wanted: object = None) -> Tensor:
        batch = self._lib.llama_batch_get_one(tokens := (self._lib.llama_token * len(ids))(*ids), len(tokens))
        batch.logits = wanted
        if status := self._lib.llama_decode(self._context, batch):
            raise OSError(f"llama_decode failed with status {status}")
        logits = self._lib.llama_get_logits_ith(self._context, -1)
        return torch.from_numpy(np.ctypeslib.as_array(logits, (self._vocab_size,)))


def _write_gguf(config: Config, tensors: dict[str, Tensor], file: Path) -> None:
    """Granite's bfloat16 weights, with no tokenizer."""
    gguf = importlib.import_module("gguf")
    writer = gguf.GGUFWriter(file, "granitemoe")
    writer.add_tokenizer_model("none")
    fields: list[tuple[Callable[[Any], None], Callable[[str], float], str]] = [
        (writer.add_vocab_size, config.count, "vocab_size"),
        (writer.add_context_length, config.count, "max_position_embeddings"),
        (writer.add_embedding_length, config.count, "hidden_size"),
        (writer.add_block_count, config.count, "num_hidden_layers"),
        (writer.add_feed_forward_length, config.count, "intermediate_size"),
        (writer.add_head_count, config.count, "num_attention_heads"),
        (writer.add_head_count_kv, config.count, "num_key_value_heads"),
        (writer.add_expert_count, config.count, "num_local_experts"),
        (writer.add_expert_used_count, config.count, "num_experts_per_tok"),
        (writer.add_layer_norm_rms_eps, config.number, "rms_norm_eps"),
        (writer.add_rope_freq_base, config.section("rope_parameters").number, "rope_theta"),
        (writer.add_logit_scale, config.number, "logits_scaling"),
        (writer.add_attention_scale, config.number, "attention_multiplier"),
        (writer.add_embedding_scale, config.number, "embedding_multiplier"),
        (writer.add_residual_scale, config.number, "residual_multiplier"),
    ]
    for write, read, name in fields:
        write(read(name))

    def interleaved(rows: Tensor) -> Tensor:
        """llama.cpp rotates neighbouring pairs, where the checkpoint pairs the two halves of a head."""
        size = config.count("hidden_size") // config.count("num_attention_heads")
        return rows.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)

    named = {"token_embd": tensors["model.embed_tokens.weight"], "output_norm": tensors["model.norm.weight"]}
    for index in range(config.count("num_hidden_layers")):
        layer = {name.removeprefix(f"model.layers.{index}."): tensor for name, tensor in tensors.items()}
        gate, up = layer["block_sparse_moe.experts.gate_up_proj"].chunk(2, dim=1)
        parts = {
            "attn_norm": layer["input_layernorm.weight"],
            "attn_q": interleaved(layer["self_attn.q_proj.weight"]),
            "attn_k": interleaved(layer["self_attn.k_proj.weight"]),
            "attn_v": layer["self_attn.v_proj.weight"],
            "attn_output": layer["self_attn.o_proj.weight"],
            "ffn_norm": layer["post_attention_layernorm.weight"],
            "ffn_gate_inp": layer["block_sparse_moe.router.weight"].float(),
            "ffn_gate_exps": gate,
            "ffn_up_exps": up,
            "ffn_down_exps": layer["block_sparse_moe.experts.down_proj"],
        }
        named |= {f"blk.{index}.{name}": tensor for name, tensor in parts.items()}
    for name, tensor in named.items():
        if tensor.dim() == 1 or tensor.dtype == torch.float32:
            writer.add_tensor(f"{name}.weight", tensor.float().numpy())
        else:
            raw = tensor.contiguous().view(torch.uint8).numpy()
            writer.add_tensor(f"{name}.weight", raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
