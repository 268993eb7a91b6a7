"""expert_mlp and its gradients equal plain PyTorch's, in every form that a model can choose."""

import pytest
import torch
from support.backends import on_real_devices, only_numba

from crossrank import kernels
from crossrank.kernels import Activation
from crossrank.kernels.mlp import reference, steps

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter meets unused rows
GPT_OSS = Activation(gate="interleaved", alpha=1.702, limit=1.0, up_offset=1.0)
ACTIVATIONS = [
    Activation(),
    GPT_OSS,
    Activation("gelu", limit=0.75, clamp_after=True),
    Activation("gelu_tanh"),
    Activation("relu", "none"),
    Activation("relu2", "none"),
]
BF16, F32 = torch.bfloat16, torch.float32


def inputs(device, dtype, sizes, activation, transposed=False, biased=False, top_k=2):
    (num_tokens, num_experts, hidden, width), generator = sizes, torch.Generator().manual_seed(0)
    height = width if getattr(activation, "gate", "") == "none" else 2 * width

    def draw(*shape, scale=1.0):
        return (torch.randn(shape, generator=generator) * scale).to(device, dtype)

    up, down = (
        draw(num_experts, height, hidden, scale=hidden**-0.5),
        draw(num_experts, hidden, width, scale=width**-0.5),
    )
    if transposed:
        up, down = up.mT.contiguous().mT, down.mT.contiguous().mT
    tensors = {"x": draw(num_tokens, hidden), "up": up, "down": down, "weights": draw(num_tokens, top_k).float()}
    if biased:
        tensors |= {"up_bias": draw(num_experts, height), "down_bias": draw(num_experts, hidden)}
    ids = torch.randint(-1, num_experts + 1, (num_tokens, top_k), generator=generator)
    ids[ids == 1] = 0  # an expert without rows
    return {name: tensor.requires_grad_() for name, tensor in tensors.items()}, ids.to(device), draw(num_tokens, hidden)


def plain(x, up, down, ids, weights, activation, up_bias=None, down_bias=None, finish=None):
    y = x * 0 + (weights.sum() + up.sum() + down.sum()).to(x.dtype) * 0
    for expert in range(len(up)):
        tokens, slots = torch.where(ids == expert)
        rows = torch.nn.functional.linear(x[tokens], up[expert], None if up_bias is None else up_bias[expert])
        rows = activation(rows) if callable(activation) else reference.activated(rows, *activation.arguments)
        rows = torch.nn.functional.linear(rows, down[expert], None if down_bias is None else down_bias[expert])
        rows = rows if finish is None else finish(rows, torch.full_like(tokens, expert))
        y = y.index_add(0, tokens, (rows * weights[tokens, slots, None]).to(y.dtype))
    return y


def results(function, tensors, ids, direction, extra=(), **options):
    y = function(ids=ids, **tensors, **options)
    return [y, *torch.autograd.grad(y, [*tensors.values(), *extra], direction.to(y.dtype))]


def assert_like_plain(tensors, ids, direction, function=kernels.expert_mlp, **options):
    """Against float64, no further off than twice PyTorch in the same dtype."""
    exact = {name: tensor.detach().double().requires_grad_() for name, tensor in tensors.items()}
    expected, theirs = (results(plain, each, ids, direction, **options) for each in (exact, tensors))
    ours = results(function, tensors, ids, direction, **options)
    for name, got, peer, wanted in zip(["y", *tensors], ours, theirs, expected, strict=True):
        assert (got.shape, got.dtype) == (peer.shape, peer.dtype), name
        assert (got - wanted).norm() <= 2 * (peer - wanted).norm() + 1e-6 * wanted.norm(), name
    return ours


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda each: f"{each.function}-{each.gate}")
def test_each_activation(backend, activation):
    assert_like_plain(*inputs(backend.device, F32, (7, 3, 24, 21), activation), activation=activation)


@pytest.mark.parametrize(
    ("dtype", "sizes", "transposed", "biased"),
    [
        (BF16, (2, 3, 64, 32), True, True),
        (BF16, (45, 3, 64, 32), False, False),
        (BF16, (150, 3, 144, 80), True, True),
        (torch.float16, (23, 4, 37, 19), False, True),
        (F32, (23, 4, 37, 19), True, False),
    ],
)
def test_layouts_and_biases(backend, dtype, sizes, transposed, biased):
    activation = Activation(gate="interleaved" if transposed else "halves")
    tensors, ids, direction = inputs(backend.device, dtype, sizes, activation, transposed, biased)
    ours = assert_like_plain(tensors, ids, direction, activation=activation)
    assert [grad.stride() for grad in ours[2:4]] == [tensors["up"].stride(), tensors["down"].stride()]


@on_real_devices
@pytest.mark.parametrize(("dtype", "hidden", "width"), [(BF16, 1056, 288), (BF16, 531, 301), (F32, 531, 301)])
@pytest.mark.parametrize("transposed", [False, True])
def test_sizes_beyond_one_tile(backend, dtype, hidden, width, transposed):
    assert_like_plain(
        *inputs(backend.device, dtype, (400, 3, hidden, width), GPT_OSS, transposed, True), activation=Activation()
    )


@only_numba
def test_the_threads_change_no_bit(backend):
    case, before, runs = inputs("cpu", BF16, (200, 3, 600, 300), GPT_OSS, True, True), torch.get_num_threads(), []
    for count in 1, 2:
        torch.set_num_threads(count)
        runs.append(results(kernels.expert_mlp, *case, activation=GPT_OSS))
    torch.set_num_threads(before)
    assert all(map(torch.equal, *runs))


@pytest.mark.parametrize("compact", [False, True])
def test_the_callers_functions_and_their_parameters(backend, compact, monkeypatch):
    tensors, ids, direction = inputs(backend.device, F32, (9, 3, 24, 8), None)
    scale = torch.rand(3, 24, device=backend.device, requires_grad=True)
    options = {
        "activation": lambda x: x[:, :8].tanh() * x[:, 8:],
        "finish": lambda x, experts: x.cos() * scale[experts],
    }
    expected = results(plain, tensors, ids, direction, [scale], **options)
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda x, *size, **options: poisoned(x, *size, **options))
    ours = results(kernels.expert_mlp, tensors, ids, direction, [scale], compact=compact, **options)
    torch.testing.assert_close(ours, expected)


def poisoned(x, *size, **options):
    new = x.new_zeros(*size, **options)
    return new.fill_(torch.nan) if new.is_floating_point() else new


@pytest.mark.parametrize("sizes", [(0, 3, 8, 4), (5, 0, 8, 4)])
@pytest.mark.parametrize("compact", [False, True])
def test_no_tokens_or_no_experts_still_give_every_gradient(backend, sizes, compact):
    tensors, ids, direction = inputs(backend.device, F32, sizes, GPT_OSS, biased=True)
    ours = results(kernels.expert_mlp, tensors, ids, direction, activation=GPT_OSS, compact=compact)
    assert [each.shape for each in ours] == [direction.shape, *(each.shape for each in tensors.values())]
    assert not any(each.any() for each in ours)


def test_swiglu_without_gradients_is_routed_experts(backend):
    tensors, ids, _ = inputs(backend.device, BF16, (5, 3, 32, 16), Activation())
    x, up, down, weights = tensors.values()
    with torch.no_grad():
        assert torch.equal(
            kernels.expert_mlp(x, up, down, ids, weights), kernels.routed_experts(x, up, down, ids, weights)
        )


def test_each_step_equals_its_definition(backend):
    tensors, ids, grad = inputs(backend.device, F32, (9, 3, 24, 8), GPT_OSS, biased=True)
    x, up, _, weights, bias, _ = (tensor.detach() for tensor in tensors.values())
    slot_to_row, row_to_slot, sizes, plan, _ = steps.sort(ids, 3, 4, compact=False, zeroed=False)
    rows = torch.randn(18, 24, device=backend.device)
    for name, arguments, shapes in [
        ("expert_product", (x, up, bias, sizes, plan, row_to_slot, 2, False), [(18, 16)]),
        ("expert_outer", (rows, rows[:, :5], sizes), [(3, 24, 5)]),
        ("activate", (rows, rows[:, :12], *GPT_OSS.arguments), [(18, 24)]),
        ("combine_gradients", (grad, rows, slot_to_row, weights), [(18, 24), (9, 2)]),
    ]:
        ours, expected = ([x.new_full(shape, 7.0) for shape in shapes] for _ in range(2))
        getattr(steps, f"_{name}")(*arguments, *ours)
        getattr(reference, name)(*arguments, *expected)
        torch.testing.assert_close(ours, expected)


@on_real_devices
def test_both_passes_compile_into_one_graph(backend):
    torch.compiler.reset()
    compiled = torch.compile(kernels.expert_mlp, fullgraph=True, backend="aot_eager")
    for count in 5, 9:
        case = inputs(backend.device, F32, (count, 3, 24, 21), GPT_OSS, True, True)
        assert_like_plain(*case, compiled, activation=GPT_OSS)


@only_numba
def test_refusals(backend):
    tensors, ids, direction = inputs("cpu", F32, (4, 3, 8, 4), Activation())
    for options, error, message in [
        ({"activation": Activation(gate="none")}, ValueError, r"up must have shape \[3, 4, 8\]"),
        ({"activation": "silu"}, TypeError, "an Activation or a function"),
        ({"activation": torch.tanh}, ValueError, "the result of activation"),
        ({"up_bias": torch.zeros(3, 4)}, ValueError, "up_bias"),
    ]:
        with pytest.raises(error, match=message):
            kernels.expert_mlp(ids=ids, **tensors, **options)
    for options in {"function": "tanh"}, {"gate": ""}, {"limit": 0}, {"function": "gelu", "alpha": 2}:
        with pytest.raises(ValueError, match=list(options)[-1]):
            Activation(**options)
    y = kernels.expert_mlp(ids=ids, **tensors)
    tensors["down"].untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="storage has been freed"):
        y.backward(direction)
