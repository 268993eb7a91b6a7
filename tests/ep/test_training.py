"""Under DDP, FSDP2 and distributed checkpoints, ExpertParallelMoE is right or raises."""

import copy
import gc
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.backends import on_real_devices, only_numba
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import crossrank as cr
from crossrank.bench.peers import process_group

HIDDEN, WIDTH, TOP_K = 16, 8, 2


def weights(num_experts, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = (HIDDEN, HIDDEN), (num_experts, HIDDEN), (num_experts, 2 * WIDTH, HIDDEN), (num_experts, HIDDEN, WIDTH)
    return [(torch.randn(shape, generator=generator) / 3).requires_grad_() for shape in shapes]


def whole_model(x, dense, gate, w13, w2):
    x = x @ dense.T
    scores, ids = (x @ gate.T).softmax(1).topk(TOP_K)
    first, second = torch.einsum("th,eih->tei", x, w13).chunk(2, -1)
    routed = x.new_zeros(len(x), len(gate)).scatter(1, ids, scores)
    return torch.einsum("te,tei,ehi->th", routed, nn.functional.silu(first) * second, w2)


def build(group, num_experts=4, seed=0, dtype=torch.float32):
    ep = cr.ExpertParallel(
        group, num_experts=num_experts, hidden=HIDDEN, top_k=TOP_K, max_tokens=None, mode="high_throughput", dtype=dtype
    )
    dense, gate, w13, w2 = (each.detach().to(dtype) for each in weights(num_experts, seed))
    mine, linear = list(ep.local_experts), nn.Linear(HIDDEN, HIDDEN, bias=False)
    linear.weight.data = dense
    return nn.Sequential(linear, cr.ExpertParallelMoE(ep, gate, w13[mine], w2[mine])).to(group.device).float(), mine


def tokens(rank):
    return torch.randn([5, 0, 7, 3][rank], HIDDEN, generator=torch.Generator().manual_seed(rank))


def torch_group(group):
    return process_group(group, "gloo" if group.device.type == "cpu" else "crossrank")


def in_torch_group(function):
    """A DDP that holds the last reference to a Gloo group can deadlock as it goes, so it goes first."""

    def on_rank(group):
        with torch_group(group):
            function(group)
            gc.collect()

    return on_rank


def wrap(model, how, group, experts, **options):
    if how == "ddp":
        return DistributedDataParallel(model)
    mesh = init_device_mesh(group.device.type, (group.size,))
    for module in [*model, model] if isinstance(model, nn.Sequential) else [model]:
        fully_shard(module, mesh=mesh, ignored_params=experts, **options)
    return model


def assert_gradients(model, mine, expected, tolerance=1e-5):
    for parameter, wanted in zip(
        model.parameters(), [*expected[:2], expected[2][mine], expected[3][mine]], strict=True
    ):
        grad = parameter.grad.full_tensor() if hasattr(parameter.grad, "full_tensor") else parameter.grad
        assert (grad.cpu() - wanted).norm() <= tolerance * wanted.norm()


def mean_gradients(size, num_experts=4):
    whole = weights(num_experts)
    return torch.autograd.grad(
        sum(whole_model(tokens(rank), *whole).square().sum() for rank in range(size)) / size, whole
    )


@on_real_devices
@pytest.mark.parametrize("how", ["ddp", "fsdp"])
@pytest.mark.parametrize("num_experts", [4, 2])
def test_gradients_and_their_clipping_equal_one_processes(ranks, how, num_experts):
    @in_torch_group
    def on_rank(group):
        (model, mine), expected = build(group, num_experts), mean_gradients(3, num_experts)
        model = wrap(model, how, group, cr.ep.prepare_data_parallel(model))
        for passes in 1, 2:
            model(tokens(group.rank).to(group.device)).square().sum().backward()
            assert_gradients(model, mine, [passes * each for each in expected])
        norm = torch.nn.utils.get_total_norm(expected)
        torch.testing.assert_close(cr.ep.clip_grad_norm_(model, 0.5).cpu(), 2 * norm)
        assert_gradients(model, mine, [each * 0.5 / norm for each in expected])

    ranks(3, on_rank)


@only_numba
def test_fsdps_mixed_precision_keeps_float32_experts(ranks):
    def on_rank(group):
        model, mine = build(group, 2, dtype=torch.bfloat16)
        with torch_group(group):
            policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
            model = wrap(model, "fsdp", group, cr.ep.prepare_data_parallel(model), mp_policy=policy)
            (y := model(tokens(group.rank))).float().square().sum().backward()
            assert (y.dtype, model[1].w13.grad.dtype) == (torch.bfloat16, torch.float32)
            assert_gradients(model, mine, mean_gradients(2, 2), tolerance=2**-4)

    ranks(2, on_rank)


@only_numba
@pytest.mark.parametrize("how", ["ddp", "fsdp"])
@pytest.mark.parametrize("alone", [False, True], ids=["nested", "alone"])
def test_a_wrapper_that_would_mix_the_experts_is_refused_before_it_does(ranks, how, alone):
    @in_torch_group
    def on_rank(group):
        for prepared in False, True:
            model, mine = build(group)
            layer, model = model[1], model[1] if alone else model
            if prepared:
                model = wrap(model, how, group, cr.ep.prepare_data_parallel(model))
                model(tokens(group.rank)).sum().backward()
            else:
                with pytest.raises(ValueError, match="crossrank.ep.prepare_data_parallel"):
                    wrap(model, how, group, None)
            assert torch.equal(layer.w13, weights(4)[2][mine])

    ranks(2, on_rank)


@only_numba
@pytest.mark.slow
def test_replicas_of_the_experts(ranks):
    @in_torch_group
    def on_rank(world):
        with world.split(world.rank // 2) as group, world.split(world.rank % 2) as replicas:
            model, mine = build(group, seed=world.rank // 2)
            with pytest.raises(ValueError, match="Pass as `replicas`"):
                cr.ep.prepare_data_parallel(model)
            with pytest.raises(ValueError, match="other experts"):
                cr.ep.prepare_data_parallel(model, replicas=group)
            same_experts = [dist.new_group(each) for each in ([0, 2], [1, 3])][world.rank % 2]
            DistributedDataParallel(build(group)[0], process_group=same_experts)
            cr.ep.prepare_data_parallel(model, replicas=replicas)
            model = DistributedDataParallel(model)
            model(tokens(world.rank)).square().sum().backward()
            assert_gradients(model, mine, mean_gradients(4))

    ranks(4, on_rank)


def save(group, folder, num_experts, way):
    model, _ = build(group, num_experts)
    with torch_group(group):
        state = model.state_dict()
        if way == "async":
            dcp.async_save(state, checkpoint_id=folder).result()
        elif way == "copied":
            dcp.save({name: each.cpu().clone() for name, each in copy.deepcopy(state).items()}, checkpoint_id=folder)
        else:
            dcp.save(state, checkpoint_id=folder)


def load(group, folder, num_experts):
    model, mine = build(group, num_experts, seed=1)
    with torch_group(group):
        dcp.load(state := model.state_dict(), checkpoint_id=folder)
    model.load_state_dict(state)
    dense, gate, w13, w2 = weights(num_experts)
    assert all(map(torch.equal, model.cpu().parameters(), (dense, gate, w13[mine], w2[mine])))


@on_real_devices
@pytest.mark.parametrize(("before", "after", "num_experts", "way"), [(2, 3, 4, "plain"), (3, 2, 2, "copied")])
def test_a_checkpoint_keeps_every_expert(ranks, before, after, num_experts, way, tmp_path):
    ranks(before, save, str(tmp_path / "dcp"), num_experts, way)
    ranks(after, load, str(tmp_path / "dcp"), num_experts)
    dcp_to_torch_save(tmp_path / "dcp", tmp_path / "whole.pt")
    assert torch.equal(torch.load(tmp_path / "whole.pt")["1.w2"].cpu(), weights(num_experts)[3])


@only_numba
def test_so_does_one_that_is_saved_in_the_background(ranks, tmp_path):
    ranks(3, save, str(tmp_path), 2, "async")
    ranks(2, load, str(tmp_path), 2)


@only_numba
def test_an_optimizers_moments_follow_their_experts(ranks, tmp_path):
    def on_rank(group, folder, saving):
        (model, mine), expected = build(group), weights(4, seed=2)[2].detach()
        optimizer = torch.optim.Adam(model.parameters(), betas=(0.5, 0.5))
        with torch_group(group):
            if saving:
                for parameter in model.parameters():
                    parameter.grad = 2 * expected[mine] if parameter is model[1].w13 else torch.ones_like(parameter)
                optimizer.step()
            state = dict(enumerate(get_state_dict(model, optimizer, options=StateDictOptions(cpu_offload=True))))
            (dcp.save if saving else dcp.load)(state, checkpoint_id=folder)
            set_state_dict(model, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
        moment = optimizer.state[model[1].w13]["exp_avg"]
        assert type(moment) is torch.Tensor and torch.equal(moment, expected[mine])

    ranks(2, on_rank, str(tmp_path), True)
    ranks(3, on_rank, str(tmp_path), False)


@only_numba
def test_state_dicts_of_a_rank_of_the_release_and_of_the_whole(ranks):
    def on_rank(group):
        (dense, gate, w13, w2), (model, mine) = weights(4), build(group)
        torch.save(model.state_dict(), file := io.BytesIO())
        own = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        assert type(own["1.w13"]) is torch.Tensor and own["1.w13"].shape == model.state_dict()["1.w13"].size()
        whole = {"0.weight": dense, "1.gate": gate, "1.w13": w13, "1.w2": w2}
        released = whole | {"1.w13": w13[mine], "1.w2": w2[mine]}
        for state in own, released, whole, model.state_dict():
            for assign in False, True:
                other, _ = build(group, seed=1)
                other.load_state_dict(state, assign=assign)
                assert type(other[1].w13) is nn.Parameter and torch.equal(other[1].w13, w13[mine])
        with torch_group(group):
            dist.broadcast_object_list(first := [own])
        if group.rank:
            with pytest.raises(RuntimeError, match="experts from 0 on, but this rank's start at 2"):
                model.load_state_dict(first[0])
        assert torch.equal(model[1].w13, w13[mine])

    ranks(2, on_rank)


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--fsdp"]], ids=["ddp", "fsdp"])
def test_the_example_resumes_on_three_ranks_and_follows_one_process(options, tmp_path):
    def losses(size, folder, steps):
        launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={size}"
        program = Path(__file__).parents[2] / "examples" / "train_moe.py", tmp_path / folder, f"--steps={steps}"
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        done = subprocess.run([sys.executable, *launcher, *program, *options], env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return [float(loss) for loss in re.findall(rb"loss (\S+)", done.stdout)]

    single = losses(1, "single", 20)
    assert len(single) == 20 and single[-1] < single[0] / 4
    assert losses(2, "several", 10) + losses(3, "several", 10) == pytest.approx(single, abs=1e-4)
