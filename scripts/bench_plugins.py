"""What the plug-ins gain or cost: `python scripts/bench_plugins.py {model,experts,deep-ep}`.

`model` times a whole model in transformers, and `experts` one of its experts modules, against the built-in experts.
`deep-ep` times `compat.deep_ep` against direct calls and, where it is installed, checks it against DeepEP.
"""

import argparse
import functools
import importlib
import importlib.util
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist
import transformers
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import crossrank.compat.deep_ep as ours
import crossrank.integrations.transformers  # noqa: F401
from crossrank.bench import timing
from crossrank.bench.peers import process_group
from crossrank.ep import ExpertParallel
from crossrank.launch.pool import launch
from crossrank.runtime.group import Group

_BUILT_IN = ("eager", "grouped_mm", "batched_mm")
_QWEN3_30B = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
_ROUNDS, _NEW_TOKENS = 7, 8


def _report(title: str, times: dict[str, float], unit: str) -> None:
    best = min(value for name, value in times.items() if name != "crossrank")
    figures = ", ".join(f"{name} {value:,.1f}" for name, value in times.items())
    print(f"{title}, {unit}: {figures}; {best / times['crossrank']:.2f}× the fastest other", flush=True)


@torch.inference_mode()
def model(options: argparse.Namespace) -> None:
    """`batched_mm` copies an expert for each slot, so it is left out of prefill."""
    device = torch.device(options.device)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)
    text = transformers.AutoTokenizer.from_pretrained(options.model)(argparse.__doc__ * 4, return_tensors="pt")
    prompt = text.input_ids[:, : (options.tokens or [512])[0]].to(device)

    def timed(tokens: torch.Tensor, cache: Any) -> tuple[float, Any]:
        start = time.perf_counter()
        output = loaded(tokens, past_key_values=cache, logits_to_keep=1)
        output.logits.sum().item()
        return 1e3 * (time.perf_counter() - start), output

    prefill: dict[str, list[float]] = {name: [] for name in ("crossrank", *_BUILT_IN[:2])}
    decode: dict[str, list[float]] = {name: [] for name in ("crossrank", *_BUILT_IN)}
    logits = {}
    for _ in range(_ROUNDS):
        for name in decode:
            loaded.set_experts_implementation(name)
            if name in prefill:
                elapsed, output = timed(prompt, None)
                prefill[name].append(elapsed)
                logits[name] = output.logits.float()
            cache = timed(prompt[:, :1], None)[1].past_key_values
            decode[name] += [timed(token, cache)[0] for token in prompt[:, 1 : 1 + _NEW_TOKENS].split(1, 1)]
    _check(logits["crossrank"], logits["eager"], 0.1)
    _report(f"prefill of {prompt.shape[1]}", {name: statistics.median(each) for name, each in prefill.items()}, "ms")
    _report("decode", {name: statistics.median(each) for name, each in decode.items()}, "ms a token")


def experts(options: argparse.Namespace) -> None:
    """At Qwen3-30B-A3B's shapes, called eagerly as transformers does."""
    config, device = transformers.Qwen3MoeConfig(**_QWEN3_30B), torch.device(options.device)
    with device:
        module = Qwen3MoeExperts(config)
    parameters = [torch.nn.init.normal_(each, std=0.02) for each in module.bfloat16().parameters()]

    def step(name: str, inputs: tuple[torch.Tensor, ...], backward: bool) -> list[torch.Tensor]:
        config._experts_implementation = name
        with torch.set_grad_enabled(backward):
            y = module(*inputs)
        return (
            [y, *torch.autograd.grad(y, [inputs[0], inputs[2], *parameters], inputs[0].detach())] if backward else [y]
        )

    for count in options.tokens or [1, 128, 2048, 8192]:
        x = torch.randn(count, config.hidden_size, device=device, dtype=torch.bfloat16, requires_grad=True)
        weights, ids = torch.rand(count, config.num_experts, device=device).topk(config.num_experts_per_tok)
        inputs = x, ids, weights.bfloat16().requires_grad_()
        for backward in False, True:
            calls = {name: functools.partial(step, name, inputs, backward) for name in ("crossrank", "grouped_mm")}
            for pair in zip(calls["crossrank"](), calls["grouped_mm"](), strict=True):
                _check(*pair, 0.02)
            times = timing.compare(calls, device, graph=False, samples=9 if device.type == "cuda" else 3)
            _report(f"{count} tokens, forward{' and backward' * backward}", times, "µs")


def _check(actual: torch.Tensor, theirs: torch.Tensor, tolerance: float) -> None:
    norm = functools.partial(torch.linalg.vector_norm, dtype=torch.float32)
    if not (error := float(norm((actual - theirs).detach()) / norm(theirs.detach()))) <= tolerance:
        raise AssertionError(f"crossrank's result differs from its peer's by {error:.3f} of its norm")


def deep_ep(options: argparse.Namespace) -> None:
    counts, share = options.tokens or [128, 4096], options.device != "cpu" and options.ranks > torch.cuda.device_count()
    for line in launch(_deep_ep_on_rank, options.ranks, counts, device=options.device, mps=share)[0]:
        print(line)


def _deep_ep_on_rank(group: Group, counts: list[int], hidden: int = 7168, num_experts: int = 256) -> list[str]:
    """Normal mode. Like it, the direct call returns just the rows that arrive; the fixed one doesn't wait for them."""
    lines = []
    theirs = importlib.import_module("deep_ep") if importlib.util.find_spec("deep_ep") else ours
    build = functools.partial(
        ExpertParallel, group, num_experts=num_experts, hidden=hidden, top_k=8, reserve_views=False
    )
    torch.manual_seed(group.rank)
    with process_group(group):
        buffer = ours.Buffer(dist.group.WORLD)
        peer = None if theirs is ours or group.device.type != "cuda" else theirs.Buffer(dist.group.WORLD, 1 << 30)
        for count in counts:
            x = torch.randn(count, hidden, device=group.device, dtype=torch.bfloat16)
            weights, ids = torch.rand(count, num_experts, device=group.device).topk(8)
            inputs = x, ids, weights, num_experts
            if peer is not None:
                torch.testing.assert_close(_normal_mode(buffer, *inputs), _normal_mode(peer, *inputs), rtol=0, atol=0)
            calls = {
                name: functools.partial(_direct, build(max_tokens=most, mode="high_throughput"), x, ids, weights)
                for name, most in (("direct", None), ("fixed", count))
            }
            torch.testing.assert_close(_normal_mode(buffer, *inputs)[-1], calls["direct"](), rtol=0, atol=0)
            calls["deep_ep"] = functools.partial(_normal_mode, buffer, *inputs)
            times = timing.compare(calls, group, seconds=1.0, graph=False)
            figures = ", ".join(f"{name} {value:,.0f}" for name, value in times.items())
            added, verdict = times["deep_ep"] / times["direct"] - 1, "equal to DeepEP" if peer else "DeepEP is absent"
            lines.append(f"{count} tokens, µs: {figures}; deep_ep adds {added:.1%}; {verdict}")
        buffer.destroy()
    return lines


def _direct(ep: ExpertParallel, *inputs: torch.Tensor) -> Any:
    batch = ep.dispatch(*inputs)
    return ep.combine(batch.tokens, batch)


def _normal_mode(buffer: Any, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, num_experts: int) -> Any:
    by_rank, by_host, by_expert, in_rank, _ = buffer.get_dispatch_layout(ids, num_experts)
    *received, handle, _ = buffer.dispatch(x, None, by_rank, by_host, in_rank, by_expert, ids, weights)
    return by_rank, by_expert, in_rank, *received, buffer.combine(received[0], handle)[0]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    benchmarks = {"model": model, "experts": experts, "deep-ep": deep_ep}
    parser.add_argument("benchmark", choices=benchmarks, nargs="+")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, nargs="+")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args(arguments)
    for name in options.benchmark:
        benchmarks[name](options)


if __name__ == "__main__":
    main()
