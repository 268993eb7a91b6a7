"""In float32 a quantised checkpoint gives transformers' tokens for its dequantised weights."""

import copy
import functools
import json
import re
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import published
from support.backends import CPU, TRITON, on_real_devices, only_numba
from support.checkpoints import RandomModel, random_prompts
from support.generation import generate, generate_with_logits

from crossrank.cli import main
from crossrank.engine import LLM
from crossrank.engine.setup import Setup

# On 2 and 3 ranks the heads and the widths are cut within blocks of scales, and the heads within chunks of codes too.
HEADS = {"hidden_size": 168, "num_attention_heads": 6, "num_key_value_heads": 6, "head_dim": 24, "spread": 0.5}
WIDE = {
    "llama": HEADS | {"intermediate_size": 200, "attention_bias": True},
    "qwen3_moe": HEADS | {"moe_intermediate_size": 160, "num_experts": 4},
    "granitemoe": {"hidden_size": 64, "intermediate_size": 40, "num_local_experts": 2},
    "qwen3_5_moe": {"hidden_size": 64, "moe_intermediate_size": 40, "shared_expert_intermediate_size": 72},
    "gpt_oss": {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 6},
    "deepseek_v3": {"hidden_size": 168, "num_attention_heads": 6, "q_lora_rank": 136, "v_head_dim": 24, "spread": 0.5},
}
PLAIN_SHARED = ("shared_expert",)
CHECKPOINTS = [
    *(("qwen3_moe", layout, ()) for layout in published.LAYOUTS if layout != "mxfp4"),
    ("llama", "fp8", ("k_proj",)),
    ("llama", "awq", ("down_proj",)),
    ("granitemoe", "ct-int4-zeros", ()),
    ("qwen3_5_moe", "fp8", ()),
    ("qwen3_5_moe", "ct-int4", PLAIN_SHARED),
    ("gpt_oss", "mxfp4", ()),
    ("deepseek_v3", "fp8", ("eh_proj",)),
    ("deepseek_v3", "ct-int4", ("eh_proj", "self_attn")),
]


@functools.cache
def checkpoint(family, layout, leave=()):
    return published.quantize(RandomModel(family, **WIDE[family]), layout, leave)


def layouts(family):
    three = [("tensor", 3)] if WIDE[family].get("num_attention_heads") == 6 else []
    return [("tensor", 1), ("tensor", 2), *three, ("data", 3)]


@pytest.mark.parametrize(
    ("backend", "family", "layout", "leave"),
    [
        pytest.param(
            backend, *each, id=f"{backend.name}-{each[0]}-{each[1]}", marks=[pytest.mark.slow] * backend.interpreted
        )
        for backend in (CPU, TRITON)
        for each in CHECKPOINTS
        if not backend.interpreted or each[1] == "fp8"
    ],
    indirect=["backend"],
)
def test_each_layout_on_1_to_3_ranks(backend, ranks, family, layout, leave):
    model = checkpoint(family, layout, leave)
    prompts, count = (random_prompts(4), 2) if backend.interpreted else (random_prompts(45, 1, 9), 5)
    for parallel, size in layouts(family)[1:2] if backend.interpreted else layouts(family):
        settings = {"parallel": parallel, "prefill_chunk": 32, "max_batch": 2, "dtype": "float32"}
        results = ranks(size, generate, model.folder, settings, prompts, {"max_new_tokens": count})
        assert results == [[model.greedy(prompt, count) for prompt in prompts]] * size, (parallel, size)


@on_real_devices
@pytest.mark.parametrize(("format", "error"), [("int8", 0.05), ("fp8", 0.25), ("int4", 0.5)])
def test_converting_gives_one_model_on_any_number_of_ranks(backend, ranks, format, error):
    model, prompts = RandomModel("llama", **WIDE["llama"]), random_prompts(*range(30, 38))
    exact = torch.stack([model.logits(prompt)[-1:] for prompt in prompts])

    def logits(size, **settings):
        return ranks(size, generate_with_logits, model.folder, {"quantize": format, **settings}, prompts, 1)[0][1]

    alone = logits(1)
    assert 1e-3 < (alone - exact).norm() / exact.norm() < error
    torch.testing.assert_close(logits(3), alone, atol=2e-4, rtol=0)
    rounded, unrounded = (logits(1, dtype="float16", quantize_activations=each) for each in (True, False))
    assert (unrounded - alone).norm() < 0.01 * alone.norm() and (rounded - alone).norm() < error * alone.norm()
    if (format == "fp8") == (backend.device == "cuda"):
        assert (unrounded - alone).norm() < (rounded - alone).norm()


def peak_while_loading(group, folder, settings):
    """Of the memory that no file backs, which a thread samples, over the weights' bytes."""

    def anonymous():
        return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    setup, done = Setup(folder, 1, **settings), threading.Event()
    samples = [anonymous()]

    def sample():
        while not done.wait(0.001):
            samples.append(anonymous())

    (thread := threading.Thread(target=sample)).start()
    model, num_bytes = setup.load(group)
    done.set(), thread.join()
    return (max(*samples, anonymous()) - samples[0]) / num_bytes


@only_numba
@pytest.mark.parametrize(("layout", "settings"), [("awq", {}), (None, {"quantize": "int4"})])
@pytest.mark.slow
def test_loading_needs_little_more_than_the_packed_weights(backend, ranks, layout, settings):
    sizes = {"hidden_size": 512, "moe_intermediate_size": 512, "num_experts": 48, "num_hidden_layers": 2}
    model = RandomModel("qwen3_moe", **sizes)
    model = published.quantize(model, layout) if layout else model
    assert ranks(1, peak_while_loading, model.folder, settings, env={"MALLOC_TRIM_THRESHOLD_": "1000000"})[0] < 1.3


def ct(**changes):
    settings = copy.deepcopy(published.LAYOUTS["ct-int4"][2])
    settings["config_groups"]["group_0"]["weights"] |= changes
    return settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quantised by bitsandbytes"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt to 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "two positive integers"),
        ({"quant_method": "gptq", "bits": 3}, "bits to 3"),
        ({"quant_method": "gptq", "desc_act": True}, "desc_act to True"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format to 'marlin'"),
        ({"quant_method": "gptq", "group_size": 16}, "group_size gives 16 columns"),
        ({"quant_method": "awq", "version": "gemv"}, "version to 'gemv'"),
        (ct() | {"format": "nvfp4-pack-quantized"}, "format to 'nvfp4-pack-quantized'"),
        (ct() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (ct() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (ct(actorder="group"), "actorder to 'group'"),
        (ct(num_bits=2), "num_bits to 2"),
        (ct(group_size=32), "q_proj.weight fit none of"),
        (ct(symmetric=False), "lack the tensor .*weight_zero_point"),
        ({"quant_method": "awq"}, "lack the tensor .*q_proj.weight"),
    ],
)
def test_a_variant_is_refused_by_name(tmp_path, settings, message):
    for file in checkpoint("qwen3_moe", "ct-int4").folder.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    published.set_quantization(tmp_path, settings)
    with pytest.raises(ValueError, match=message):
        LLM(tmp_path, 1, "cpu")


def test_tensors_that_the_config_does_not_tell_of_are_refused(tmp_path):
    folder, name = checkpoint("qwen3_moe", "gptq").folder, "model.layers.1.self_attn.o_proj.g_idx"
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {name: tensors[name].flip(0)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    with pytest.raises(ValueError, match=f"{name} puts columns into groups by activation order"):
        Setup(tmp_path, 1).check_weights()
    with pytest.raises(ValueError, match="quantised already, as int4"):
        LLM(folder, 1, "cpu", quantize="int8")
    with pytest.raises(ValueError, match="quantize must be one of int8, int4, fp8"):
        LLM(folder, 1, "cpu", quantize="q4_k")


@pytest.mark.slow
def test_the_command_converts(tmp_path, capsys):
    model = RandomModel("llama", **WIDE["llama"])
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": [5, 6, 7]}))
    options = (
        "--quantize int4 --no-quantize-activations --device cpu --dtype bfloat16 --max-new-tokens 6 --quiet".split()
    )
    assert main(["generate", str(model.folder), "--prompts", str(tmp_path / "prompts.jsonl"), *options]) == 0
    with LLM(model.folder, 1, "cpu", "bfloat16", quantize="int4", quantize_activations=False) as llm:
        expected = llm.generate([[5, 6, 7]], 6)[0].token_ids
    assert json.loads(capsys.readouterr().out)["token_ids"] == expected != model.greedy([5, 6, 7], 6)
