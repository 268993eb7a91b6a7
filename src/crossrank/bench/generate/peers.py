"""Other ways to generate from the same checkpoint on the CPU. Each keeps one sequence, and returns its last logits."""

import importlib
import importlib.util
import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from crossrank.engine.setup import Setup
from crossrank.errors import require_extra
from crossrank.models.loading.config import Config
from crossrank.runtime.resources import limits


class Peer(Protocol):
    def start(self, prompt: Sequence[int]) -> Tensor: ...

    def feed(self, token: int) -> Tensor: ...


def load_peers(setup: Setup, scratch: Path) -> dict[str, Peer]:
    """llama.cpp takes part for Granite, where the packages llama-cpp-python and gguf are installed."""
    transformers = Transformers(setup)
    peers: dict[str, Peer] = {"transformers": transformers}
    installed = all(importlib.util.find_spec(name) for name in ("llama_cpp", "gguf"))
    if installed and setup.checkpoint.config.text("model_type") == "granitemoe" and setup.dtype == torch.bfloat16:
        _write_gguf(setup.checkpoint.config, transformers.model.state_dict(), scratch / "model.gguf")
        peers["llama.cpp"] = LlamaCpp(scratch / "model.gguf", setup.checkpoint.config.count("vocab_size"))
    return peers


class Transformers:
    def __init__(self, setup: Setup) -> None:
        library = require_extra("transformers", "models")
        library.logging.disable_progress_bar()
        self.model = library.AutoModelForCausalLM.from_pretrained(setup.checkpoint.folder, dtype=setup.dtype)
        # Later versions renamed it.
        self._name = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"

    def start(self, prompt: Sequence[int]) -> Tensor:
        self._cache = None
        return self._forward(prompt)

    def feed(self, token: int) -> Tensor:
        return self._forward([token])

    @torch.inference_mode()
    def _forward(self, ids: Sequence[int]) -> Tensor:
        result = self.model(torch.tensor([ids]), use_cache=True, logits_to_keep=1, **{self._name: self._cache})
        self._cache = result[self._name]
        return result.logits[0, -1]


class LlamaCpp:
    def __init__(self, file: Path, vocab_size: int) -> None:
        self._lib: Any = importlib.import_module("llama_cpp")
        self._vocab_size = vocab_size
        self._silence = self._lib.llama_log_callback(lambda *message: None)
        self._lib.llama_log_set(self._silence, None)
        self._lib.llama_backend_init()
        model = self._lib.llama_model_load_from_file(os.fsencode(file), self._lib.llama_model_default_params())
        settings = self._lib.llama_context_default_params()
        settings.n_ctx = 1024
        settings.n_threads = settings.n_threads_batch = limits.usable_cores()
        self._context = self._lib.llama_init_from_model(model, settings) if model else None
        if not self._context:
            raise OSError(f"llama.cpp can't load {file}")

    def start(self, prompt: Sequence[int]) -> Tensor:
        self._lib.llama_memory_clear(self._lib.llama_get_memory(self._context), False)
        return self._forward(prompt)

    def feed(self, token: int) -> Tensor:
        return self._forward([token])

    def _forward(self, ids: Sequence[int]) -> Tensor:
        tokens = (self._lib.llama_token * len(ids))(*ids)
        if status := self._lib.llama_decode(self._context, self._lib.llama_batch_get_one(tokens, len(ids))):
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
