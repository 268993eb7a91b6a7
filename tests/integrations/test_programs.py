"""PyTorch's and transformers' own parallel programs give the one-process result on the backend."""

import copy
import os
import shutil
import signal
import tempfile

import pytest
import torch
import torch.distributed as dist
from support import disposable
from support.backends import on_real_devices, only_numba, only_triton
from support.process_group import on_backend
from torch import nn


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


def network(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 6)).to(device)


def train_in_parallel(rank, size, device, wrapper):
    alone, batches = network(device), torch.randn(3, 12, 6, device=device)
    model = copy.deepcopy(alone)
    train(alone, batches)
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh(device.type, (size,))
        for module in (model[0], model):
            fully_shard(module, mesh=mesh)
    train(model, batches.chunk(size, 1)[rank])
    for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(ours if wrapper == "ddp" else ours.full_tensor(), expected)


@only_numba
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
@pytest.mark.parametrize("size", [2, 3])
def test_data_parallel_training(ranks, size, wrapper):
    ranks(size, on_backend(train_in_parallel), wrapper)


@pytest.mark.gpu
@only_triton
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_data_parallel_training_on_one_gpu(ranks, wrapper):
    ranks(2, on_backend(train_in_parallel), wrapper)


def use_dtensors(rank, size, device):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = dist.device_mesh.init_device_mesh("cpu", (size,))
    alone, x = network(device), torch.randn(7, 6)
    model = parallelize_module(copy.deepcopy(alone), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    for each in (alone, model):
        train(each, [x])
    torch.testing.assert_close(model(x) + 0, alone(x))
    by_columns = distribute_tensor(x, mesh, [Shard(0)]).redistribute(mesh, [Shard(1)])
    gram = (by_columns @ by_columns.T).redistribute(mesh, [Shard(0)]).redistribute(mesh, [Replicate()])
    torch.testing.assert_close(gram.to_local() + 0, x @ x.T)


def compile_functional_collectives(rank, size, device, compiler):
    from torch.distributed import _functional_collectives as functional

    def program(x, group):
        gathered = functional.all_gather_tensor(functional.all_reduce(x * 2, "sum", group) + x, 0, group)
        return functional.all_to_all_single(
            functional.reduce_scatter_tensor(gathered, "sum", 0, group), None, None, group
        )

    torch.compiler.reset()
    xs = torch.arange(size * 6.0).view(size, 6)
    expected = (size * (2 * xs.sum(0) + xs)).chunk(size, 1)[rank].flatten()
    compiled = torch.compile(program, fullgraph=True, backend=compiler)
    assert torch.equal(compiled(xs[rank], dist.group.WORLD), expected)


@only_numba
@pytest.mark.parametrize("size", [2, 3])
def test_dtensor(ranks, size):
    ranks(size, on_backend(use_dtensors))


@only_numba
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("size", [2, 3])
def test_functional_collectives_under_compile(ranks, size, compiler):
    ranks(size, on_backend(compile_functional_collectives), compiler)


def generate_with_transformers(rank, size, device, folder, prompt):
    from transformers import AutoModelForCausalLM, DistributedConfig

    plans = [{}, *({"ep_size": size, "ep_implementation": way} for way in ("all_reduce", "all_to_all"))]
    configs = [DistributedConfig(tp_size=size, **plan) for plan in plans]
    models = [AutoModelForCausalLM.from_pretrained(folder, distributed_config=config) for config in configs]
    return [model.generate(prompt, max_new_tokens=6, do_sample=False).tolist() for model in models]


@only_numba
@pytest.mark.parametrize("size", [2, 3])
def test_transformers_tensor_and_expert_parallel_generation(ranks, size, tmp_path):
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    torch.manual_seed(0)
    sizes = {
        "vocab_size": 120,
        "hidden_size": 48,
        "moe_intermediate_size": 24,
        "num_experts": 6,
        "num_experts_per_tok": 2,
    }
    heads = {"num_attention_heads": 6, "num_key_value_heads": 6, "head_dim": 8}
    model = Qwen3MoeForCausalLM(Qwen3MoeConfig(**sizes, **heads, num_hidden_layers=2, initializer_range=0.3))
    model.save_pretrained(tmp_path)
    prompt = torch.tensor([[5, 17, 3, 99]])
    expected = model.generate(prompt, max_new_tokens=6, do_sample=False).tolist()
    assert ranks(size, on_backend(generate_with_transformers), tmp_path, prompt) == [[expected] * 3] * size


def train_sparse_embedding(rank, size, device):
    model = nn.parallel.DistributedDataParallel(nn.Embedding(5, 2, sparse=True).to(device))
    model(torch.tensor([rank, 4], device=device)).sum().backward()
    return model.module.weight.grad.to_dense()[:, 0].tolist()


@on_real_devices
def test_sparse_gradients(ranks):
    assert ranks(2, on_backend(train_sparse_embedding)) == [[0.5, 0.5, 0, 0, 1]] * 2


def divide_gradients(rank, size, device):
    from torch.distributed.fsdp import fully_shard

    alone, batch = network(device), torch.randn(4 * size, 6, device=device)
    model = fully_shard(copy.deepcopy(alone), mesh=dist.device_mesh.init_device_mesh(device.type, (size,)))
    model.set_gradient_divide_factor(8.0)
    (alone(batch).sum() / 8).backward(), model(batch.chunk(size)[rank]).sum().backward()
    for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), expected.grad)


@on_real_devices
def test_fsdp2s_divide_factor(ranks):
    ranks(2, on_backend(divide_gradients))


def join_and_save(rank, size, device, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.algorithms import Join
    from torch.distributed.tensor import Shard, distribute_tensor

    model = nn.parallel.DistributedDataParallel(network(device))
    with Join([model], divide_by_initial_world_size=False):
        train(model, torch.ones(1 + 2 * rank, 3, 6, device=device))
    mesh, x = dist.device_mesh.init_device_mesh(device.type, (size,)), torch.arange(16.0, device=device).view(4, 4)
    by_columns = distribute_tensor(x, mesh, [Shard(0)]).redistribute(mesh, [Shard(1)])
    dcp.async_save({"x": by_columns}, checkpoint_id=folder).result()
    dcp.load(state := {"x": torch.zeros_like(x)}, checkpoint_id=folder)
    assert torch.equal(state["x"], x)
    return [parameter.tolist() for parameter in model.parameters()]


@on_real_devices
def test_uneven_inputs_and_asynchronous_checkpoints(ranks, tmp_path):
    first, second = ranks(2, on_backend(join_and_save), str(tmp_path))
    assert first == second


def die_between_steps(group, hooked):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    path = group.internals.control.gather(f"{tempfile.mkdtemp()}/store" if group.rank == 0 else None, "a path")[0]
    dist.init_process_group("crossrank", store=dist.FileStore(path), rank=group.rank, world_size=2)
    model, batch = nn.parallel.DistributedDataParallel(network(group.device)), torch.ones(1, 3, 6, device=group.device)
    if hooked:
        model.register_comm_hook(None, default_hooks.allreduce_hook)
    train(model, batch.expand(3, 3, 6))
    dist.barrier()
    if group.rank:
        os.kill(os.getpid(), signal.SIGKILL)
    shutil.rmtree(os.path.dirname(path))
    with pytest.raises(RuntimeError, match="rank 1 has left"):
        train(model, batch)
        assert group.device.type == "cuda"  # where a call fails only once it runs
        torch.cuda.synchronize(), train(model, batch)
    for wait in lambda work: work.wait(), lambda work: work.get_future().wait():
        with pytest.raises(RuntimeError, match="rank 1 has left"):
            wait(dist.all_reduce(batch, async_op=True))
    return "raised"


@pytest.mark.fault
@on_real_devices
@pytest.mark.parametrize("hooked", [False, True])
def test_a_peer_that_dies_between_two_ddp_steps_is_named(backend, hooked):
    results, errors = disposable.attempt(backend, 2, die_between_steps, hooked)
    assert results == {0: "raised"}, errors
