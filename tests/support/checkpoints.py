"""Random checkpoints made with transformers and saved in the published tensor layouts, with its results."""

import copy
import functools
import json
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

_COMMON = {"vocab_size": 131, "hidden_size": 32, "max_position_embeddings": 160, "eos_token_id": None}
_THREE_WAYS = {"num_hidden_layers": 2, "hidden_size": 48, "intermediate_size": 40, "head_dim": 16}
_THREE_WAYS |= {"num_attention_heads": 6, "num_key_value_heads": 6}  # for tensor mode on 1 to 3 ranks
_YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 40}
_FAMILIES = {
    "deepseek_v3": (
        "DeepseekV3",
        {
            **{name: size for name, size in _THREE_WAYS.items() if name != "head_dim"},
            "first_k_dense_replace": 1,
            "q_lora_rank": 20,
            "kv_lora_rank": 24,
            "qk_rope_head_dim": 8,
            "qk_nope_head_dim": 12,
            "v_head_dim": 16,
            "n_routed_experts": 12,
            "num_experts_per_tok": 3,
            "n_group": 4,
            "topk_group": 2,
            "n_shared_experts": 2,
            "moe_intermediate_size": 16,
            "routed_scaling_factor": 2.5,
            "rms_norm_eps": 0.01,
            "rope_parameters": _YARN | {"mscale": 0.8, "mscale_all_dim": 1.0},
        },
    ),
    "gpt_oss": (
        "GptOss",
        {
            **_THREE_WAYS,
            "num_attention_heads": 12,
            "num_local_experts": 5,
            "num_experts_per_tok": 2,
            "sliding_window": 3,
            "swiglu_limit": 1.5,  # so that it clamps
            "rope_parameters": _YARN | {"truncate": False},
        },
    ),
    "granitemoe": (
        "GraniteMoe",
        {
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "num_local_experts": 5,
            "num_experts_per_tok": 2,
            "intermediate_size": 32,
            "tie_word_embeddings": True,
            "embedding_multiplier": 0.3,
            "attention_multiplier": 0.5,
            "residual_multiplier": 0.6,
            "logits_scaling": 2.0,
            "rms_norm_eps": 0.01,
        },
    ),
    "llama": (
        "Llama",
        {
            **_THREE_WAYS,
            "tie_word_embeddings": True,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 500.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 32,
            },
        },
    ),
    "mixtral": ("Mixtral", {**_THREE_WAYS, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3": ("Qwen3", {**_THREE_WAYS, "rope_parameters": _YARN}),
    "qwen3_moe": (
        "Qwen3Moe",
        {
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 24,
            "intermediate_size": 40,
            "norm_topk_prob": True,
        },
    ),
    "qwen3_5_moe": (
        "Qwen3_5MoeText",
        {
            "num_hidden_layers": 2,
            "layer_types": ["linear_attention", "full_attention"],
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 8,
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
            "shared_expert_intermediate_size": 24,
        },
    ),
}
_CHAT_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_TOOLS_TEMPLATE = (
    "{% if tools %}<tools>{{ tools | tojson }}{% endif %}{% for message in messages %}<{{ message.role }}>"
    "{{ message.content }}{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
    "{# An answer may begin with <think> ... </think>. #}<assistant>[{{ cue or 'plain' }}]{{ opening }}"
)
# A word has one successor, so two scripts that share a word end alike.
SCRIPTS = {
    "plain": ["Sunny", " and", " mild."],
    "thinks": ["<think>", "\nLet me", " see.\n", "</think>", "\n\nIt is", " 4."],
    "json": [
        *("I will look. <tool", '_call>\n{"name": "weather", ', '"arguments": {"city": "Zürich"}}\n</tool_call>\n'),
        '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>',
    ],
    "list": ["<|tool_call|>", '[{"name": "weather", "argu', 'ments": {"city": "Zürich"}}]'],
    "xml": [
        "<tool_call>\n<function=weather>\n<parameter=city>\n",
        "1984\n</parameter>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
    ],
    "broken": ["Write <tool_call>", " and then {"],
}


class RandomModel:
    """`reference` is transformers' float32 model, and `folder` holds its checkpoint."""

    def __init__(self, family, *, device="cpu", stored=torch.float32, spread=1.0, **changes):
        import transformers

        name, fields = _FAMILIES[family]
        config = getattr(transformers, f"{name}Config")(**copy.deepcopy({**_COMMON, **fields, **changes}))
        torch.manual_seed(0)
        with pytest.MonkeyPatch.context() as patch, torch.device(device):
            # Where these are installed, some versions of transformers call their CUDA kernels on CPU tensors too.
            patch.setitem(sys.modules, "fla", None)
            patch.setitem(sys.modules, "causal_conv1d", None)
            self.reference = getattr(transformers, f"{name.removesuffix('Text')}ForCausalLM")(config).eval()
        choice_biases = [x for name, x in self.reference.named_buffers() if name.endswith("e_score_correction_bias")]
        for parameter in [*self.reference.parameters(), *choice_biases]:
            # Large enough for every layer, norm weight and bias to decide tokens.
            noise = torch.randn_like(parameter) * (0.3 if parameter.dim() == 1 else 0.2 * spread)
            parameter.data.copy_((parameter.data + noise).to(stored))
        for layer in self.reference.model.layers if family == "gpt_oss" else []:
            layer.mlp.experts.limit = config.swiglu_limit  # older versions of transformers don't read it
        self._directory = tempfile.TemporaryDirectory()
        self.folder = Path(self._directory.name)
        tensors = {name: tensor.to(stored).cpu() for name, tensor in self.reference.state_dict().items()}
        _publish(family, config.to_dict(), tensors, self.folder)

    @torch.inference_mode()
    def logits(self, ids):
        return self.reference(torch.tensor([ids]), use_cache=False).logits[0]

    def greedy(self, prompt, count):
        return list(self._greedy(tuple(prompt), count))

    @functools.cache  # noqa: B019 (models last for the whole run anyway)
    def _greedy(self, prompt, count):
        if count == 0:
            return ()
        earlier = self._greedy(prompt, count - 1)
        return (*earlier, int(self.logits(prompt + earlier)[-1].argmax()))


@functools.cache
def tiny_model(family):
    return RandomModel(family)


@functools.cache
def long_model(family):
    """With room for several pages, and a prefix to share."""
    return RandomModel(family, max_position_embeddings=512)


@functools.cache
def tiny_chat_model(context=160):
    """A Granite with a tokenizer of single bytes and a chat template."""
    model = RandomModel("granitemoe", vocab_size=257, eos_token_id=256, max_position_embeddings=context)
    _add_tokenizer(model, _CHAT_TEMPLATE)
    return model


@functools.cache
def scripted_model():
    """After the cue that `chat_template_kwargs={"cue": name}` puts last in the prompt, it recites SCRIPTS[name]."""
    words = [*dict.fromkeys(word for name, script in SCRIPTS.items() for word in (f"[{name}]", *script))]
    model = RandomModel(
        "granitemoe", vocab_size=257 + len(words), eos_token_id=256, max_position_embeddings=2048,
        hidden_size=128, tie_word_embeddings=False, embedding_multiplier=12.0,
    )  # fmt: skip
    _add_tokenizer(model, _TOOLS_TEMPLATE, words)
    tensors = load_file(model.folder / "model.safetensors")
    # The layers add nothing, so each token alone decides the next.
    tensors = {name: x * (not name.endswith(("o_proj.weight", "output_linear.weight"))) for name, x in tensors.items()}
    tensors["model.norm.weight"].fill_(1)
    tensors["lm_head.weight"][256:] = 0
    pairs = [(f"[{name}]", *script, "<end>") for name, script in SCRIPTS.items()]
    for pair in {pair for chain in pairs for pair in zip(chain, chain[1:], strict=False)}:
        word, following = model.tokenizer.convert_tokens_to_ids(pair)
        tensors["lm_head.weight"][following] += 3 * tensors["model.embed_tokens.weight"][word]
    save_file(tensors, model.folder / "scripted.safetensors")
    (model.folder / "scripted.safetensors").replace(model.folder / "model.safetensors")
    return model


def _add_tokenizer(model, template, words=()):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: token for token, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    model.tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=template)
    for word in words:
        model.tokenizer.add_tokens([word], special_tokens=word.startswith("<|"))
    model.tokenizer.save_pretrained(model.folder)


@functools.cache
def granite_at_full_size():
    shapes = {"vocab_size": 49155, "hidden_size": 1024, "num_hidden_layers": 24, "max_position_embeddings": 131072}
    shapes |= {"num_attention_heads": 16, "num_key_value_heads": 8}
    shapes |= {"num_local_experts": 32, "num_experts_per_tok": 8, "intermediate_size": 512}
    numbers = {"embedding_multiplier": 12.0, "attention_multiplier": 1 / 64, "residual_multiplier": 0.22}
    numbers |= {"logits_scaling": 6.0, "rms_norm_eps": 1e-6, "rope_theta": 1.5e6}
    return RandomModel("granitemoe", device="cuda", stored=torch.bfloat16, spread=0.1, **shapes, **numbers)


def random_prompts(*lengths, vocab_size=131):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(vocab_size, (length,), generator=generator).tolist() for length in lengths]


def _publish(family, config, tensors, folder):
    if config["tie_word_embeddings"]:
        del tensors["lm_head.weight"]
    if family == "granitemoe":
        config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
        tensors = _renamed(tensors, "experts.gate_up_proj", "input_linear.weight")
        tensors = _renamed(tensors, "experts.down_proj", "output_linear.weight")
        tensors = _renamed(tensors, "router.weight", "router.layer.weight")
    elif family != "qwen3_5_moe":
        if family != "gpt_oss":
            tensors = dict(pair for name, tensor in tensors.items() for pair in _one_tensor_an_expert(name, tensor))
        if family == "deepseek_v3":
            config |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "num_nextn_predict_layers": 1}
            tensors[f"model.layers.{config['num_hidden_layers']}.eh_proj.weight"] = torch.ones(3, 7)
        if family == "mixtral":
            for names in (".mlp.", ".block_sparse_moe."), ("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2"):
                tensors = _renamed(tensors, *names)
        elif family != "qwen3_moe":
            config["rope_scaling"] = dict(config.pop("rope_parameters"))
            config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    else:
        config = {"model_type": family, "text_config": config, "vision_config": {"hidden_size": 7}}
        tensors = _renamed(tensors, "model.", "model.language_model.")
        tensors |= {"model.visual.pos_embed.weight": torch.ones(3, 7), "mtp.norm.weight": torch.ones(32)}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    if family == "granitemoe":
        return save_file(tensors, folder / "model.safetensors")
    files = {name: f"model-0000{number % 2 + 1}-of-00002.safetensors" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensor for name, tensor in tensors.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def _renamed(tensors, old, new):
    return {name.replace(old, new): tensor for name, tensor in tensors.items()}


def _one_tensor_an_expert(name, tensor):
    prefix, _, last = name.rpartition(".")
    if not prefix.endswith(".experts"):
        return [(name, tensor)]
    parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else ["down_proj"]
    return [
        (f"{prefix}.{expert}.{part}.weight", matrix)
        for expert, matrices in enumerate(tensor)
        for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True)
    ]
