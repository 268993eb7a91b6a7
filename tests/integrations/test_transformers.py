"""Models of transformers give with crossrank's experts what they give with their own eager ones."""

import copy
import importlib
import sys

import pytest
import torch
import transformers
from support import families
from support.backends import on_real_devices, only_numba

import crossrank.integrations.transformers
from crossrank.integrations.transformers.activations import activation_of
from crossrank.kernels import Activation

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter meets unused rows
FAMILIES = families.families()
OWN_ACTIVATION = {"inkling2", "inkling2_loop"}
IN_FLOAT64 = {"hy_v4_vl"}  # a gradient cancels, so that eager's own rounding in float32 exceeds the bound


def outputs_and_gradients(model, implementation, tokens):
    model.set_experts_implementation(implementation)
    assert {experts.config._experts_implementation for experts in families.experts_of(model)} == {implementation}
    model.zero_grad()
    with torch.no_grad():
        results = {"without gradients": model(tokens, use_cache=False)[0]}
    output = results["output"] = model(tokens, use_cache=False)[0]
    output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output))
    return results | {name: p.grad for name, p in model.named_parameters() if p.grad is not None and p.grad.any()}


def assert_like_eager(family, device):
    model, tokens = families.tiny_model(family).to(device), families.prompts(2, 7).to(device)
    expected = outputs_and_gradients(copy.deepcopy(model).double() if family in IN_FLOAT64 else model, "eager", tokens)
    actual = outputs_and_gradients(model, "crossrank", tokens)
    assert any(name.endswith("down_proj") for name in expected)
    for name, wanted in expected.items():
        assert (actual[name] - wanted).norm() <= 1e-4 * wanted.norm() + 1e-6, name
    assert all(actual[name].norm() <= 1e-6 for name in actual.keys() - expected.keys())
    return model


@only_numba
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(backend, family):
    model = assert_like_eager(family, backend.device)
    in_kernel = {isinstance(activation_of(experts), Activation) for experts in families.experts_of(model)}
    assert in_kernel == {family not in OWN_ACTIVATION}


@pytest.mark.parametrize("family", [name for name in ("mixtral", "gpt_oss", "ergo") if name in FAMILIES])
def test_each_kind_of_family_on_each_device(backend, family):
    assert_like_eager(family, backend.device)


@on_real_devices
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_loading_and_generating(backend, family, tmp_path):
    families.tiny_model(family).save_pretrained(tmp_path)
    tokens, generated = families.prompts(2, 5).to(backend.device), []
    for name in "eager", "crossrank":
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation=name)
        addresses = [tensor.data_ptr() for tensor in model.to(backend.device).state_dict().values()]
        generated.append(model.generate(tokens, max_new_tokens=6, min_new_tokens=6, do_sample=False))
        assert addresses == [tensor.data_ptr() for tensor in model.state_dict().values()]
    assert torch.equal(*generated)


def experts_and_inputs(family, device, count=9):
    model = families.tiny_model(family).to(device)
    model.set_experts_implementation("crossrank")
    weights, ids = torch.rand(count, families.NUM_EXPERTS, device=device).topk(2)
    return families.experts_of(model)[-1], (torch.randn(count, 32, device=device), ids, weights)


def eagerly(experts, *inputs):
    return type(experts).forward.__wrapped__(experts, *inputs)


@only_numba
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_no_weight_is_copied(backend, family):
    experts, inputs = experts_and_inputs(family, "cpu", count=1)
    with torch.no_grad():
        experts(*inputs)  # a thread's first call allocates its scratch
    with torch.profiler.profile(profile_memory=True) as profile:
        y = experts(*inputs)
        with torch.no_grad():
            assert torch.allclose(experts(*inputs), y, atol=1e-6)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < experts.down_proj[0].nbytes


@on_real_devices
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_whole_model_compiles_into_one_graph(backend, family, compiler):
    torch.compiler.reset()
    model, tokens = families.tiny_model(family).to(backend.device), families.prompts(2, 7).to(backend.device)
    expected = outputs_and_gradients(model, "eager", tokens)
    model.compile(fullgraph=True, backend=compiler)
    torch.testing.assert_close(outputs_and_gradients(model, "crossrank", tokens), expected, rtol=1e-3, atol=1e-4)


@only_numba
@pytest.mark.parametrize("dynamic", [None, True])
def test_compiled_code_follows_each_modules_settings(backend, dynamic):
    torch.compiler.reset()
    experts, inputs = experts_and_inputs("gpt_oss", "cpu")
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    with torch.no_grad():
        for experts.limit in 0.5, 0.25, 2.0:
            torch.testing.assert_close(compiled(*inputs), eagerly(experts, *inputs))


@only_numba
def test_a_gate_that_matches_no_kernel_runs_as_written(backend, monkeypatch):
    experts, inputs = experts_and_inputs("gpt_oss", "cpu")
    original, experts.gain = type(experts)._apply_gate, 3.0
    assert activation_of(experts) == Activation(gate="interleaved", alpha=1.702, limit=experts.limit, up_offset=1.0)
    for changed in lambda self, x: original(self, x) * 1.001, lambda self, x: original(self, x) * self.gain:
        monkeypatch.setattr(type(experts), "_apply_gate", changed)
        assert not isinstance(activation_of(experts), Activation)
        torch.testing.assert_close(experts(*inputs), eagerly(experts, *inputs))
    experts, inputs = experts_and_inputs("mixtral", "cpu")
    experts.act_fn = torch.nn.Mish()
    torch.testing.assert_close(experts(*inputs), eagerly(experts, *inputs))


@on_real_devices
def test_autocast_multiplies_in_its_dtype(backend):
    experts, (x, ids, weights) = experts_and_inputs("gpt_oss", backend.device)
    with torch.autocast(backend.device, torch.bfloat16):
        y = experts(x, ids, weights)
    y.sum().backward()
    assert y.dtype == experts.down_proj.grad.dtype == torch.float32
    assert torch.equal(y, y.bfloat16().float())
    exact = eagerly(experts, x, ids, weights)
    assert (y - exact).norm() < 2**-6 * exact.norm()


def test_a_missing_registry_is_named_with_the_version_that_has_it(monkeypatch):
    registry = transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS
    monkeypatch.delitem(type(registry)._global_mapping, "crossrank")
    monkeypatch.setitem(sys.modules, "transformers.distributed.expert_parallel", None)
    with pytest.warns(UserWarning, match='ep_implementation="crossrank" is not available.*5.27'):
        importlib.reload(crossrank.integrations.transformers)
    assert "crossrank" in registry
