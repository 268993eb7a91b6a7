import copy

import pytest
import torch
from support.backends import CPU, TRITON, only_numba, only_triton
from support.checkpoints import granite_at_full_size, random_prompts, tiny_model
from support.generation import generate_with_logits

COMPILED = [CPU] if TRITON.interpreted else [CPU, TRITON]
compiled = pytest.mark.parametrize("backend", COMPILED, ids=lambda backend: backend.name, indirect=True)


@torch.inference_mode()
def reference_logits(reference, prompts, tokens):
    """transformers' logits at each position where we chose one of `tokens`."""
    inputs = [torch.tensor([p + new[:-1]], device=reference.device) for p, new in zip(prompts, tokens, strict=True)]
    return torch.stack([reference(ids, use_cache=False).logits[0, -len(tokens[0]) :].float().cpu() for ids in inputs])


@compiled
@pytest.mark.parametrize("chunk", [1, 2, 3, 63, 64, 65])
def test_a_prompt_split_anywhere_equals_one_pass(backend, ranks, chunk):
    model, prompts = tiny_model("qwen3_5_moe"), random_prompts(70)
    [(tokens, logits, _)] = ranks(1, generate_with_logits, model.folder, {"prefill_chunk": chunk}, prompts, 3)
    torch.testing.assert_close(logits, reference_logits(model.reference, prompts, tokens), atol=2e-4, rtol=0)


@compiled
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "granitemoe", "qwen3_moe", "qwen3_5_moe"])
def test_a_one_token_prompt_ignores_what_its_seat_held(backend, ranks, family):
    model, prompts = tiny_model(family), random_prompts(1, 40) * 2
    tokens, logits, num_replays = ranks(2, generate_with_logits, model.folder, {"max_batch": 1}, prompts, 4)[0]
    torch.testing.assert_close(logits, reference_logits(model.reference, prompts, tokens), atol=2e-4, rtol=0)
    assert torch.equal(logits[:2], logits[2:])
    assert num_replays >= 4 * 3 - 2


def check_within_twice_transformers_error(ranks, model, size, dtype, prompts):
    results = ranks(size, generate_with_logits, model.folder, {"dtype": dtype, "cache_tokens": 2048}, prompts, 8)
    tokens, logits, num_replays = results[0]
    exact = reference_logits(model.reference, prompts, tokens)
    theirs = reference_logits(copy.deepcopy(model.reference).to(dtype), prompts, tokens)
    # A near tie in a router sends a few rows far off, theirs as often as ours, so rows are compared by the median.
    our_errors, their_errors = (logits - exact).norm(dim=-1), (theirs - exact).norm(dim=-1)
    print(f"our error over transformers': {our_errors.median() / their_errors.median():.2f}")
    assert our_errors.median() <= 2 * their_errors.median()
    assert all(torch.equal(logits, others) for _, others, _ in results)
    assert num_replays == (6 if model.reference.device.type == "cuda" else 5)
    return our_errors, their_errors


@only_numba
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "granitemoe", "qwen3_5_moe"])
def test_half_precision(backend, ranks, family, dtype):
    check_within_twice_transformers_error(ranks, tiny_model(family), 2, dtype, random_prompts(20, 3, 9))


@pytest.mark.gpu
@only_triton
@pytest.mark.parametrize("size", [1, 2])
def test_granite_at_full_size_from_a_cuda_graph(backend, ranks, size):
    prompts = random_prompts(300, 7, 64, vocab_size=49155)
    ours, theirs = check_within_twice_transformers_error(ranks, granite_at_full_size(), size, torch.bfloat16, prompts)
    assert ours.norm() <= 2 * theirs.norm() and ours.max() <= 2 * theirs.max()
