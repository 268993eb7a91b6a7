"""Other ways to generate from the same checkpoint on the CPU. Each keeps one sequence, and returns its last logits."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from crossrank.bench.generate import llama_cpp
from crossrank.engine.setup import Setup
from crossrank.errors import require_extra


class Peer(Protocol):
    def start(self, prompt: Sequence[int]) -> Tensor: ...

    def feed(self, token: int) -> Tensor: ...


def load_peers(setup: Setup, scratch: Path) -> tuple[dict[str, Peer], Path | None]:
    """With the model in llama.cpp's format, if that is installed."""
    transformers = Transformers(setup)
    peers: dict[str, Peer] = {"transformers": transformers}
    if file := llama_cpp.convert(setup, transformers.model.state_dict(), scratch):
        peers["llama.cpp"] = llama_cpp.LlamaCpp(file, setup)
    return peers, file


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
    def all_logits(self, ids: Sequence[int]) -> Tensor:
        return self.model(torch.tensor([ids]), use_cache=False).logits[0]

    @torch.inference_mode()
    def _forward(self, ids: Sequence[int]) -> Tensor:
        result = self.model(torch.tensor([ids]), use_cache=True, logits_to_keep=1, **{self._name: self._cache})
        self._cache = result[self._name]
        return result.logits[0, -1]
