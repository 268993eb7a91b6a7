"""Finds the `Activation` that a family's experts compute.

A family writes its gate as Python code, in `_apply_gate`. That code is run once on a stand-in for the module, and its
results are compared with each form that the kernels have. So a family that is new, or has changed, is never mistaken
for another: code that matches nothing, or reads a setting that isn't known here, runs as it is between the products.
"""

import functools
import itertools
import math
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from crossrank.kernels import Activation
from crossrank.kernels.mlp import reference
from crossrank.toolchain import torch_private

# Only those without settings of their own.
_FUNCTIONS = {
    "torch.nn.functional.silu": "silu",
    "torch.nn.modules.activation.SiLU": "silu",
    "torch.nn.modules.activation.ReLU": "relu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "transformers.activations.ReLUSquaredActivation": "relu2",
}
_LIMITS, _ALPHAS = ("limit", "swiglu_limit"), ("alpha", "swiglu_alpha")
_TRIAL_VALUES = {"limit": 1.5, "swiglu_limit": 2.5, "alpha": 1.3, "swiglu_alpha": 0.7}

# The function, the gate, the names of the attributes that hold alpha and the limit, clamp_after and up_offset.
_Form = tuple[str, str, str, str, bool, float]


def activation_of(experts: Any) -> Activation | Callable[[Tensor], Tensor]:
    act_fn = getattr(experts, "act_fn", None)
    function = _name_of(act_fn if isinstance(act_fn, types.FunctionType) else type(act_fn))
    if not getattr(experts, "has_gate", True):
        return Activation(function, "none") if function else experts.act_fn
    attributes = experts.__dict__
    if "_apply_gate" in attributes:
        return experts._apply_gate
    numbers, absent = "", ""
    for name in _TRIAL_VALUES:
        value = attributes[name] if name in attributes else ""
        if value is None:
            absent += f" {name}"
        elif isinstance(value, (int, float)) and value > 0:
            numbers += f" {name}"
    if (form := _form_of(type(experts)._apply_gate, function, numbers, absent)) is None:
        return experts._apply_gate
    function, gate, alpha, limit, clamp_after, up_offset = form
    return Activation(
        function, gate, attributes[alpha] if alpha else 1.0, attributes[limit] if limit else math.inf, clamp_after,
        up_offset,
    )  # fmt: skip


@torch_private.called_while_tracing
def _name_of(code: Any) -> str:
    return _FUNCTIONS.get(f"{code.__module__}.{code.__qualname__}", "")


@torch_private.called_while_tracing
def _form_of(apply_gate: Any, function: str, numbers: str, absent: str) -> _Form | None:
    return _try_each_form(apply_gate, function, numbers, absent)


@functools.cache
def _try_each_form(apply_gate: Any, function: str, numbers: str, absent: str) -> _Form | None:
    settings = {name: _TRIAL_VALUES[name] for name in numbers.split()}
    known = {"act_fn": reference.FUNCTIONS[function]} if function else {}
    sizes = torch.logspace(-2, 5, 29, dtype=torch.float32, device="cpu")
    pairs = torch.cartesian_prod(*[torch.cat([-sizes, sizes])] * 2)
    x = torch.cat([pairs, pairs.flip(0).roll(7, 0)], 1)
    try:
        result = apply_gate(types.SimpleNamespace(**known, **settings, **dict.fromkeys(absent.split())), x)
    except (AttributeError, TypeError, RuntimeError):
        return None
    name = function or "silu"
    alphas = ["", *(each for each in _ALPHAS if each in settings and name == "silu")]
    limits = ["", *(each for each in _LIMITS if each in settings)]
    for form in itertools.product([name], ["halves", "interleaved"], alphas, limits, [False, True], [0.0, 1.0]):
        expected = reference.activated(
            x, *form[:2], settings.get(form[2], 1.0), settings.get(form[3], math.inf), *form[4:]
        )
        if result.shape == expected.shape and torch.allclose(result.float(), expected, rtol=1e-5, atol=1e-7):
            return form
    return None
