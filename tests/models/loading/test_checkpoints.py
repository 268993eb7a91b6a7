"""Reading checkpoints. Every refusal here comes before a rank starts."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.backends import only_numba
from support.checkpoints import random_prompts, tiny_model
from support.generation import generate

import crossrank.engine.llm
from crossrank.engine import LLM
from crossrank.engine.setup import Setup
from crossrank.models.loading.checkpoint import Checkpoint
from crossrank.models.loading.tensors import RandomTensors

EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def refusal(monkeypatch):
    monkeypatch.setattr(crossrank.engine.llm, "OwnRanks", lambda *args: pytest.fail("ranks were started"))

    def message(*args, **options):
        with pytest.raises((ValueError, OSError)) as caught:
            LLM(*args, **options)
        assert "\n" not in str(caught.value)
        return str(caught.value)

    return message


def copy_of(family, folder, **changes):
    shutil.copytree(tiny_model(family).folder, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(changes)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("granitemoe", {"model_type": "gpt2"}, "family 'gpt2' is unknown; crossrank runs deepseek_v3, gpt_oss"),
        ("granitemoe", {"hidden_size": None}, "config.json lacks hidden_size"),
        ("granitemoe", {"num_hidden_layers": "2"}, "num_hidden_layers"),
        ("granitemoe", {"num_hidden_layers": 0}, "num_hidden_layers in config.json should be a positive integer"),
        ("granitemoe", {"num_hidden_layers": 3}, "lack the tensor model.layers.2."),
        ("granitemoe", {"vocab_size": 130}, "has shape [131, 32], and config.json implies [130, 32]"),
        ("granitemoe", {"tie_word_embeddings": False}, "lack the tensor lm_head.weight"),
        ("granitemoe", {"num_experts_per_tok": 6}, "to 6 of only 5 experts"),
        ("granitemoe", {"hidden_act": "gelu"}, "sets hidden_act to 'gelu'"),
        ("granitemoe", {"quantization_config": {"bits": 4}}, "quantised by an unnamed method"),
        ("qwen3_moe", {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}, "sets rope_type to 'dynamic'"),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 0.0}}, "frequencies that aren't finite"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "isn't a valid config"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"mlp_bias": True}, "sets mlp_bias to True"),
        ("mixtral", {"sliding_window": 0}, "sliding_window in config.json should be a positive integer"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "no sliding_window is in use"),
        ("gpt_oss", {"layer_types": ["full_attention", "chunked_attention"]}, "layer_types"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "sets scoring_func to 'softmax'"),
        ("deepseek_v3", {"topk_method": "greedy"}, "sets topk_method to 'greedy'"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "sets moe_layer_freq to 2"),
        ("deepseek_v3", {"n_group": 5}, "don't make 5 equal groups"),
        ("deepseek_v3", {"kv_lora_rank": 1024}, "a latent of at most 512"),
        ("deepseek_v3", {"num_key_value_heads": 3}, "sets num_key_value_heads to 3"),
        ("deepseek_v3", {"n_shared_experts": -1}, "n_shared_experts in config.json should be an integer of at least 0"),
        ("qwen3_5_moe", {"layer_types": ["full_attention", "sliding"]}, "layer_types"),
    ],
)
def test_a_bad_config(refusal, tmp_path, family, changes, expected):
    assert expected in refusal(copy_of(family, tmp_path, **changes))


def test_yarn_stretches_the_context(tmp_path):
    yarn = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 100}
    assert Checkpoint.open(copy_of("qwen3", tmp_path, rope_scaling=yarn)).config.count("max_position_embeddings") == 800


def test_a_null_turns_a_feature_off(tmp_path):
    config = Checkpoint.open(copy_of("qwen3_moe", tmp_path, use_sliding_window=True)).config
    assert json.loads((tmp_path / "config.json").read_text())["sliding_window"] is None
    assert config.flag("use_sliding_window") and "sliding_window" not in config


def test_a_nested_field_shadows_no_other(tmp_path):
    rotary = {"rope_type": "default", "rope_theta": 5.0, "max_position_embeddings": 7}
    config = Checkpoint.open(copy_of("granitemoe", tmp_path, rope_parameters=rotary, max_position_embeddings=99)).config
    assert (config.count("max_position_embeddings"), config.section("rope_parameters").number("rope_theta")) == (99, 5)


def test_old_spellings_are_understood(tmp_path):
    old = {"rope_parameters": None, "rope_scaling": None, "rope_theta": 5.0, "dtype": None, "torch_dtype": "float16"}
    checkpoint = Checkpoint.open(copy_of("qwen3_moe", tmp_path, **old))
    assert (checkpoint.dtype, checkpoint.config.section("rope_parameters").number("rope_theta")) == (torch.float16, 5)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe"])
@pytest.mark.parametrize("size", [None, 0, 100, -1])
def test_a_missing_or_truncated_weight_file(refusal, tmp_path, family, size):
    file = max(copy_of(family, tmp_path).glob("*.safetensors"))
    file.unlink() if size is None else file.write_bytes(file.read_bytes()[:size])
    message = refusal(tmp_path)
    assert str(file) in message and ("is missing" if size is None else "is truncated") in message


def test_integer_weights(refusal, tmp_path):
    tensors = load_file(tiny_model("granitemoe").folder / "model.safetensors")
    save_file(tensors | {EMBEDDING: tensors[EMBEDDING].char()}, copy_of("granitemoe", tmp_path) / "model.safetensors")
    assert f"{EMBEDDING} is stored as torch.int8" in refusal(tmp_path)


def test_bad_places_and_settings(refusal, tmp_path):
    folder = tiny_model("granitemoe").folder
    assert "3 ranks don't divide the model's 4 attention heads" in refusal(folder, ranks=3)
    assert "ranks must be at least 1" in refusal(folder, ranks=0)
    assert "parallel must be" in refusal(folder, parallel="expert")
    assert "dtype must be one of" in refusal(folder, dtype=torch.int8)
    assert "max_batch must be at least 1" in refusal(folder, max_batch=0)
    assert "neither a folder nor a Hugging Face name" in refusal(tmp_path / "absent")
    assert "is a file" in refusal(folder / "config.json")
    assert "config.json is missing" in refusal(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": ')
    assert "isn't valid JSON" in refusal(tmp_path)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe", "qwen3_5_moe"])
def test_tensor_mode_holds_each_weight_about_once(family):
    model = tiny_model(family)
    stored = sum(parameter.nbytes for parameter in model.reference.parameters())
    assert stored <= 2 * Setup(model.folder, 2).weight_bytes <= 1.3 * stored


@only_numba
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
def test_random_weights_need_no_file_and_are_the_same_in_every_layout(backend, ranks, tmp_path, family):
    shutil.copy(tiny_model(family).folder / "config.json", tmp_path)
    one, *others = (
        ranks(size, generate, tmp_path, {"random_weights": True, "parallel": mode}, random_prompts(9, 4), options)[0]
        for size, mode in [(1, "tensor"), (2, "tensor"), (2, "data")]
        for options in [{"max_new_tokens": 8, "temperature": 1.0, "seed": 1}]
    )
    assert others == [one, one] and len(set(one[0])) > 4


def test_random_routers_spread_tokens_over_the_experts():
    tensors = RandomTensors(torch.device("cpu"))
    logits = tensors.get(EMBEDDING, (4096, 512), 0.0) @ tensors.get("router", (64, 512), None).T
    counts = logits.topk(8).indices.flatten().bincount()
    assert 0.7 * 512 < counts.min() and counts.max() < 1.3 * 512
