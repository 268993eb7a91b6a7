"""The options of the commands that load a model."""

import argparse
from typing import Any

from crossrank.models.loading.checkpoint import DTYPES
from crossrank.models.loading.policy import POLICIES
from crossrank.models.shard import PARALLEL_MODES

_OF_LLM = "dtype parallel random_weights max_batch prefill_chunk cache_tokens prefix_cache mps timeout".split()
_OF_LLM += "quantize", "quantize_activations", "invariant", "survive", "rebalance_every", "redundant_experts"


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or a folder")
    parser.add_argument("--revision", help="of a model on Hugging Face: a branch, a tag or a commit; default: main")


def add_ranks_and_memory(parser: argparse.ArgumentParser) -> Any:
    """Returns the group, to which the command adds its option for `prefix_cache`."""
    model = parser.add_argument_group("ranks and memory")
    model.add_argument("--ranks", type=int, metavar="N", help="default: 1, or for generate the launcher's processes")
    model.add_argument("--parallel", choices=PARALLEL_MODES, default="tensor", help="default: %(default)s")
    model.add_argument("--device", help="cpu, cuda or cuda:N; default: CUDA where there is a GPU")
    model.add_argument("--dtype", choices=DTYPES, help="default: the checkpoint's")
    model.add_argument("--quantize", choices=POLICIES, help="convert a plain checkpoint while loading")
    model.add_argument(
        "--no-quantize-activations", dest="quantize_activations", action="store_false",
        help="with quantised weights, never round activations to 8 bits",
    )  # fmt: skip
    model.add_argument("--invariant", action="store_true", help="the same bits in any batch, on any number of ranks")
    model.add_argument("--survive", action="store_true", help="when a rank is lost, go on with the others")
    model.add_argument("--rebalance-every", type=int, metavar="STEPS", help="in data mode, move experts by their load")
    model.add_argument(
        "--redundant-experts", type=int, default=0, metavar="N",
        help="with --rebalance-every, further replicas of each layer's busiest experts",
    )  # fmt: skip
    model.add_argument("--mps", action="store_true", help="let ranks that share a GPU run at once")
    model.add_argument("--random-weights", action="store_true", help="run config.json without its weights")
    model.add_argument("--max-batch", type=int, metavar="N", help="sequences that run at once")
    model.add_argument("--prefill-chunk", type=int, metavar="N", help="prompt tokens in one step")
    model.add_argument("--cache-tokens", type=int, metavar="N", help="tokens that the cache holds")
    model.add_argument("--timeout", type=float, default=600.0, metavar="SECONDS", help="for each wait for a peer")
    return model


def for_llm(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in _OF_LLM}
