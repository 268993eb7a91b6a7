"""Checkpoints whose files repeat or contradict each other."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.backends import only_numba
from support.checkpoints import random_prompts, tiny_chat_model, tiny_model
from support.generation import generate
from tokenizers import processors
from transformers import AutoModelForCausalLM, AutoTokenizer

from crossrank.engine.setup import Setup
from crossrank.models.loading.checkpoint import Checkpoint

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def changed(model, folder, change=lambda tensors: None, **fields):
    shutil.copytree(model.folder, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))
    if (file := folder / "model.safetensors").exists():
        change(tensors := load_file(model.folder / file.name))
        save_file(tensors, file, {"format": "pt"})
    return folder


@only_numba
@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].flip(0).contiguous()}),
        lambda tensors: tensors.update({HEAD: torch.cat([tensors[EMBEDDING][:100], 3 * tensors[EMBEDDING][100:]])}),
        lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}),
        lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}),
    ],
    ids=["another head", "another on one rank", "the same twice", "only the head"],
)
def test_tied_weights_give_transformers_tokens(ranks, tmp_path, change):
    folder, (prompt,) = changed(tiny_model("granitemoe"), tmp_path, change), random_prompts(9)
    theirs = AutoModelForCausalLM.from_pretrained(folder).generate(torch.tensor([prompt]), max_new_tokens=6)
    assert ranks(2, generate, folder, {}, [prompt], {"max_new_tokens": 6})[0] == [theirs[0, 9:].tolist()]


def test_end_tokens_come_from_the_generation_config_or_else_from_both_others(tmp_path):
    folder = changed(tiny_chat_model(), tmp_path, eos_token_id=7)
    assert Setup(folder, 1).eos_ids == {7, 256}
    (folder / "generation_config.json").write_text('{"temperature": 1.0}')
    assert Setup(folder, 1).eos_ids == {7, 256}
    (folder / "generation_config.json").write_text('{"eos_token_id": [8, 9]}')
    assert Setup(folder, 1).eos_ids == {8, 9}


def test_the_outer_configs_end_token_comes_first(tmp_path):
    assert Setup(changed(tiny_model("qwen3_5_moe"), tmp_path, eos_token_id=5), 1).eos_ids == {5}


def test_a_rendered_prompt_gets_one_bos(tmp_path):
    folder = changed(tiny_chat_model(), tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(folder, bos_token="<end>")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<end> $A", None, [("<end>", 256)])
    tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    codec, chat = Setup(folder, 1).codec, [{"role": "user", "content": "hi"}]
    rendered = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    ids = codec.encode(rendered, raw=True)
    assert ids == codec.encode(chat) == codec.encode(rendered.removeprefix("<end>"), raw=True)
    assert ids[0] == 256 and ids.count(256) == 1


@pytest.mark.parametrize("second", ["router.weight", "experts.gate_up_proj", "experts.0.gate_proj.weight"])
def test_two_spellings_of_one_tensor_are_refused(tmp_path, second):
    name = f"model.layers.1.block_sparse_moe.{second}"
    folder = changed(tiny_model("granitemoe"), tmp_path, lambda tensors: tensors.update({name: torch.ones(1)}))
    with pytest.raises(ValueError, match=f"holds both.*{name}"):
        Setup(folder, 1).check_weights()


def test_the_config_may_name_the_weights_but_only_inside_the_folder(tmp_path):
    folder = changed(tiny_model("granitemoe"), tmp_path, transformers_weights="other.safetensors")
    assert Checkpoint.open(folder).weight_files() == [folder / "other.safetensors"]
    with pytest.raises(ValueError, match="outside"):
        Checkpoint.open(
            changed(tiny_model("granitemoe"), folder, transformers_weights="../a.safetensors")
        ).weight_files()


def test_an_adapter_beside_the_weights_is_warned_of(tmp_path):
    (changed(tiny_model("granitemoe"), tmp_path) / "adapter_config.json").write_text("{}")
    with pytest.warns(UserWarning, match="adapter"):
        Checkpoint.open(tmp_path)
