"""In float32, greedy tokens equal transformers'."""

import pytest
from support.backends import CPU, TRITON, only_numba
from support.checkpoints import RandomModel, random_prompts, tiny_model
from support.generation import generate
from support.layouts import laid_out

LAYOUTS = {
    "deepseek_v3": {"tensor": (1, 2, 3), "data": (1, 2, 3)},
    "gpt_oss": {"tensor": (1, 2, 3), "data": (1, 2, 3)},
    "granitemoe": {"tensor": (1, 2), "data": (1, 2, 3)},
    "llama": {"tensor": (1, 2, 3), "data": (2,)},
    "mixtral": {"tensor": (1, 3), "data": (2, 3)},
    "qwen3": {"tensor": (1, 2), "data": (3,)},
    "qwen3_moe": {"tensor": (1, 2, 4), "data": (1, 2, 4)},
    "qwen3_5_moe": {"tensor": (1, 2, 4), "data": (1, 2, 4)},
}
# Triton's interpreter takes seconds a step, so the other layouts are slow tests there.
QUICK = {("granitemoe", "tensor", 2), ("qwen3_5_moe", "tensor", 1), ("deepseek_v3", "tensor", 1)}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 20}
CASES = [
    pytest.param(
        backend,
        family,
        parallel,
        size,
        id=f"{backend.name}-{family}-{parallel}-{size}",
        marks=[pytest.mark.slow] if backend.interpreted and (family, parallel, size) not in QUICK else [],
    )
    for backend in (CPU, TRITON)
    for size in (1, 2, 3, 4)
    for family, modes in LAYOUTS.items()
    for parallel, sizes in modes.items()
    if size in sizes
]


@pytest.mark.parametrize(("backend", "family", "parallel", "size"), CASES, indirect=["backend"])
def test_a_batch_of_prompts_that_join_and_leave(backend, ranks, family, parallel, size):
    model = tiny_model(family)
    prompts, count = (random_prompts(5, 1), 3) if backend.interpreted else (random_prompts(70, 9, 1, 33, 61, 1, 2), 8)
    settings = {"parallel": parallel, "max_batch": 3, "prefill_chunk": 32}
    if backend.interpreted and family in ("deepseek_v3", "gpt_oss"):
        settings["prefill_chunk"] = 4
    results = ranks(size, generate, model.folder, settings, prompts, {"max_new_tokens": count})
    assert results == [[model.greedy(prompt, count) for prompt in prompts]] * size


@only_numba
@pytest.mark.parametrize("parallel", ["tensor", "data"])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (
            "granitemoe",
            {"attention_bias": True, "tie_word_embeddings": False, "num_local_experts": 1, "num_experts_per_tok": 1},
        ),
        (
            "llama",
            {"attention_bias": True, "rope_parameters": {"rope_type": "linear", "rope_theta": 9.0, "factor": 3.0}},
        ),
        ("mixtral", {"num_key_value_heads": 2, "head_dim": None, "sliding_window": 160}),
        ("mixtral", {"sliding_window": 4}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
        ("qwen3", {"use_sliding_window": False, "sliding_window": 5, "max_window_layers": 0}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 2}),
        ("gpt_oss", {"layer_types": ["full_attention", "sliding_attention"], "num_key_value_heads": 1}),
        ("deepseek_v3", {"attention_bias": True, "first_k_dense_replace": 0, "norm_topk_prob": False}),
        ("deepseek_v3", {"q_lora_rank": None, "attention_bias": True, "n_group": 1, "topk_group": 1}),
        ("deepseek_v3", {"rope_interleave": False, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}),
        ("deepseek_v3", {"n_shared_experts": 0, "rope_parameters": YARN}),
        ("qwen3_moe", {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 2.0, "truncate": False}}),
        ("qwen3_5_moe", {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}}),
        ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": False, "moe_intermediate_size": 12}),
        ("qwen3_5_moe", {"layer_types": ["full_attention", "linear_attention"], "shared_expert_intermediate_size": 5}),
    ],
)
def test_variants_of_each_family(backend, ranks, family, changes, parallel):
    model, prompts = RandomModel(family, **changes), random_prompts(11, 3)
    results = ranks(2, generate, model.folder, {"parallel": parallel}, prompts, {"max_new_tokens": 5})
    assert results[0] == [model.greedy(prompt, 5) for prompt in prompts]


def generate_on_two_hosts(group, *args):
    with laid_out(group, "two-hosts") as spread:
        return generate(spread, *args)


@only_numba
@pytest.mark.parametrize("parallel", ["tensor", "data"])
def test_across_hosts(backend, ranks, parallel):
    model, prompts = tiny_model("qwen3_5_moe"), random_prompts(9, 1)
    results = ranks(4, generate_on_two_hosts, model.folder, {"parallel": parallel}, prompts, {"max_new_tokens": 4})
    assert results == [[model.greedy(prompt, 4) for prompt in prompts]] * 4
