"""With expert parallelism, a model of transformers gives the logits and gradients of an eager one in one process."""

import pytest
import torch
import transformers
from support import families
from support.backends import on_real_devices, only_numba

from crossrank.bench.peers import process_group

pytest.importorskip("transformers.distributed.expert_parallel", reason="this transformers has no such registry")
NAMED = ["mixtral", "gpt_oss", "deepseek_v3", "olmoe", "glm4_moe"]
LENGTHS = [9, 4]


def load(folder, experts="crossrank", **sizes):
    from transformers.distributed import DistributedConfig

    import crossrank.integrations.transformers  # noqa: F401

    config = DistributedConfig(**sizes, ep_size=2, ep_implementation="crossrank")
    return transformers.AutoModelForCausalLM.from_pretrained(  # on a GPU it would fetch kernels from the hub
        folder, experts_implementation=experts, distributed_config=config, use_kernels=False
    )


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).cpu()


def loss_of(logits):
    return (logits * torch.randn(logits.shape, generator=torch.Generator().manual_seed(1)).to(logits)).sum()


def compare(group, folder, experts, sizes, prepare=None):
    shared = "tp_size" in sizes
    batches = [families.prompts(1, length, seed) for seed, length in enumerate(LENGTHS[: 1 if shared else 2])]
    single = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager").train()
    expected = [single(tokens).logits for tokens in batches]
    (sum(map(loss_of, expected)) / len(batches)).backward()
    mine = 0 if shared else group.rank

    with process_group(group, "gloo" if group.device.type == "cpu" else "crossrank"):
        model, tokens = load(folder, experts, **sizes), batches[mine].to(group.device)
        with torch.no_grad():
            torch.testing.assert_close(whole(model(tokens).logits), expected[mine], rtol=1e-4, atol=1e-5)
        if prepare:
            prepare(model)
        logits = model.train()(tokens).logits
        loss_of(logits).backward()
        torch.testing.assert_close(whole(logits), expected[mine], rtol=1e-4, atol=1e-5)
        assert {each.num_experts for each in families.experts_of(model)} == {families.NUM_EXPERTS // 2}
        for (name, parameter), wanted in zip(model.named_parameters(), single.parameters(), strict=True):
            wanted = torch.zeros_like(wanted) if wanted.grad is None else wanted.grad
            assert (whole(parameter.grad) - wanted).norm() <= 1e-4 * wanted.norm() + 1e-6, name


def saved(family, folder, change=None):
    model = families.tiny_model(family)
    if change:
        with torch.no_grad():
            change(model)
    model.save_pretrained(folder)
    return str(folder)


@on_real_devices
@pytest.mark.parametrize("family", NAMED)
def test_ranks_with_different_numbers_of_tokens(ranks, family, tmp_path):
    ranks(2, compare, saved(family, tmp_path), "crossrank", {"fsdp_size": 2})


@on_real_devices
def test_ranks_that_share_a_batch(ranks, tmp_path):
    ranks(2, compare, saved("mixtral", tmp_path), "crossrank", {"tp_size": 2})


@only_numba
@pytest.mark.parametrize("experts", ["crossrank", "eager", "grouped_mm"])
def test_a_rank_whose_experts_nobody_chooses(ranks, experts, tmp_path):
    def favour_the_first_two(model):
        for layer in model.model.layers:
            layer.mlp.router.bias[:2] += 100

    ranks(2, compare, saved("gpt_oss", tmp_path, favour_the_first_two), experts, {"fsdp_size": 2})


@only_numba
@pytest.mark.parametrize("how", ["checkpointed", pytest.param("compiled", marks=pytest.mark.slow)])
def test_recomputed_or_compiled_layers(ranks, how, tmp_path):
    def prepare(model):
        if how == "checkpointed":
            return model.gradient_checkpointing_enable()
        for layer in model.model.layers:
            layer.compile(backend="aot_eager")

    ranks(2, compare, saved("mixtral", tmp_path), "crossrank", {"fsdp_size": 2}, prepare)


@on_real_devices
def test_generate(ranks, tmp_path):
    def on_rank(group, folder):
        tokens, options = families.prompts(1, LENGTHS[group.rank]), {"max_new_tokens": 5, "min_new_tokens": 5}
        single = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
        with process_group(group, "gloo" if group.device.type == "cpu" else "crossrank"):
            generated = load(folder, fsdp_size=2).generate(tokens.to(group.device), **options)
        assert torch.equal(generated.cpu(), single.generate(tokens, **options))

    ranks(2, on_rank, saved("olmoe", tmp_path))
