"""A repeated call takes a shorter way, with the same results and the same refusals."""

import contextlib
from unittest import mock

import pytest
import torch
from support.backends import only_triton
from support.routing import LAYOUTS, Case, build, same_bits

from crossrank.ep import calls, reference


def repeat(group, layout):
    ep = build(group, layout)
    cases = [Case(ep, seed, sizes=[4, 3]) for seed in range(2)]  # all alive, and so at different addresses
    for zero_copy in False, True:
        for index, case in enumerate([cases[0], *cases]):
            with mock.patch.multiple(calls, dispatch=None, combine=None) if index == 2 else contextlib.nullcontext():
                case.round_trip(zero_copy=zero_copy)
    for case in [cases[0], *cases] if layout == "padded" else ():
        codes, scales = zip(*map(reference.quantize, case.xs), strict=True)
        case.check_batch(batch := case.dispatch(fp8=True), codes)
        same_bits(batch.scales[case.rows(batch)], case.expected(group.rank, scales).tokens)
        case.check_result(ep.combine(case.run_experts(batch), batch, out=torch.empty_like(case.x)))
    case.x = case.x.clone()
    case.x.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="freed"):
        case.dispatch()


@only_triton
@pytest.mark.parametrize("layout", [pytest.param(each, marks=[pytest.mark.slow] * ("-" in each)) for each in LAYOUTS])
def test_repeats_with_other_tensors(ranks, layout):
    ranks(2, repeat, layout)
