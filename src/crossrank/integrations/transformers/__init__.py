"""Importing this registers "crossrank" with transformers, as an experts and as an expert-parallel implementation."""

import importlib
import warnings
from typing import Any

from crossrank.errors import require_extra
from crossrank.integrations.transformers.experts import experts_forward
from crossrank.integrations.transformers.parallel import CrossrankEP

__all__: list[str] = []

_NAME = "crossrank"


def _register(module: str, registry: str, entry: Any, option: str, version: str) -> None:
    transformers = require_extra("transformers", "models")
    try:
        found = getattr(importlib.import_module(module), registry, None)
    except ModuleNotFoundError as error:
        if not module.startswith(error.name or "?"):
            raise
        found = None
    if found is None:
        warnings.warn(
            f'transformers {transformers.__version__} has no {registry}, so {option}="{_NAME}" is not available. '
            f"It works with transformers {version} or later",
            stacklevel=2,
        )
    else:
        found.register(_NAME, entry)


_register("transformers.integrations.moe", "ALL_EXPERTS_FUNCTIONS", experts_forward, "experts_implementation", "5.17")
_register(
    "transformers.distributed.expert_parallel", "EPImplementationInterface", CrossrankEP, "ep_implementation", "5.27"
)
