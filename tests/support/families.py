"""A tiny random model of each family of transformers that uses its experts interface."""

import importlib
import inspect
import re
from pathlib import Path

import torch
import transformers

VOCABULARY, NUM_EXPERTS = 64, 4
# Set wherever a family's configuration has them.
SIZES = {
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size"], VOCABULARY),
    **dict.fromkeys(["hidden_size", "intermediate_size", "ffn_hidden_size", "dense_intermediate_size"], 32),
    **dict.fromkeys(["moe_intermediate_size", "expert_ffn_hidden_size", "shared_expert_intermediate_size"], 24),
    **dict.fromkeys(["shared_intermediate_size", "moe_shared_expert_intermediate_size"], 24),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], NUM_EXPERTS),
    **dict.fromkeys(["num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "top_k_experts"], 2),
    **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads", "index_n_heads"], 2),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "linear_num_heads"], 2),
    **dict.fromkeys(["head_dim", "v_head_dim", "kv_lora_rank", "q_lora_rank", "index_head_dim"], 16),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "linear_head_dim"], 16),
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim"], 8),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace", "num_dense_layers"], 1),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
    "swiglu_limit": 0.5,  # so that it clamps
    "max_position_embeddings": 64,
}
SPARSE = {"mlp_layer_types": ["dense", "sparse"]}


def _rope(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}}


SPECIAL = {
    "bailing_hybrid": {"expert_swiglu_limit_list": [0.5, 0.5]},
    "beam": SPARSE,
    "deepseek_ocr2": SPARSE,
    "dots1": {"n_shared_experts": 1},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [24, 8], **_rope(3, 3, 2)},
    "flint": {"mlp_only_layers": [0]},
    "gemma4": {"enable_moe_block": True},
    "glm4v_moe": _rope(2, 1, 1),
    "glm5_next": {"qk_rope_head_dim": 0, "head_dim": 0, **SPARSE},
    "granitemoehybrid": {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "hy_v4_vl": _rope(2, 1, 1),
    "kolibri1_1": {"index_num_heads": 1, "mlp_only_layers": [0]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"num_layers": 1, "head_dim": 8, "zero_expert_num": 2},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 24},
    "step3p7": {"swiglu_limits": [0.5, 0.5], "share_expert_dim": 24, "sliding_window": 8, **SPARSE},
    "zaya": {"num_experts_per_tok": 1},
}


def families():
    """The folders of transformers' models whose code has the decorator."""
    files = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    return [file.parent.name for file in files if re.search(r"^@use_experts_implementation", file.read_text(), re.M)]


def model_class(family):
    """The smallest model of the family that holds its experts: with a head if there is one for text alone."""
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    own = {name: value for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__}
    endings = "ForCausalLM", "TextModel", "ForTokenClassification"
    return next(value for ending in endings for name, value in own.items() if name.endswith(ending))


def tiny_config(family):
    kind = model_class(family).config_class
    fields = inspect.signature(kind.__init__).parameters
    return kind(**{name: value for name, value in SIZES.items() if name in fields} | SPECIAL.get(family, {}))


def experts_of(model):
    return [module for module in model.modules() if hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")]


def tiny_model(family):
    """In float32. Experts and routers are drawn large, so that they matter and every bias counts."""
    torch.manual_seed(0)
    model = model_class(family)(tiny_config(family)).float().eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if re.search(r"\.(experts|gate|router)\.", name):
                parameter.normal_(0, 0.2)
    return model


def prompts(count, length, seed=0):
    return torch.randint(1, VOCABULARY, (count, length), generator=torch.Generator().manual_seed(seed))
