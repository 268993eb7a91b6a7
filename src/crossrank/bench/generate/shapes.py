"""Published models' configs, for timing with random weights where there is no checkpoint."""

import json
from pathlib import Path
from typing import Any

QWEN3_5 = {
    "model_type": "qwen3_5_moe",
    "dtype": "bfloat16",
    "vocab_size": 248320,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "max_position_embeddings": 262144,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "rope_theta": 1e7,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
QWEN3_HALF = {  # of Qwen3-30B-A3B's 48 layers, so that two copies fit 80 GB
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "max_position_embeddings": 40960,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
GPT_OSS_120B = {
    "model_type": "gpt_oss",
    "dtype": "bfloat16",
    "quantization_config": {"quant_method": "mxfp4"},
    "vocab_size": 201088,
    "hidden_size": 2880,
    "num_hidden_layers": 36,
    "max_position_embeddings": 131072,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "intermediate_size": 2880,
}
SMALL = QWEN3_5 | {"vocab_size": 4096, "hidden_size": 256, "num_hidden_layers": 4, "num_experts": 16}


def write_config(folder: Path, fields: dict[str, Any]) -> Path:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields))
    return folder
