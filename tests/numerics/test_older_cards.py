"""A card's limits, and that a card without FP8 instructions gets the same bits."""

from types import SimpleNamespace

import pytest
import torch
from support.compiler import A100, run_as
from support.numbers import RULES, assert_same_bits
from support.word_fold import fold_words

import crossrank as cr
from crossrank import kernels
from crossrank.numerics.formats import BFLOAT16, FP8_FORMATS
from crossrank.toolchain.cuda import cards
from crossrank.toolchain.cuda.cards import Limits, limits_of

SETTING = "CROSSRANK_MAX_SHARED_MEMORY"
SUMS = [rule for rule in RULES if rule.src in FP8_FORMATS and rule.op == "sum"]


@pytest.fixture
def two_cards(monkeypatch):
    gpus = [
        SimpleNamespace(multi_processor_count=132, major=9, minor=0, shared_memory_per_block_optin=232448),
        SimpleNamespace(multi_processor_count=128, major=8, minor=9, shared_memory_per_block_optin=101376),
    ]
    monkeypatch.delenv(SETTING, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
    monkeypatch.setattr(cards, "_ask_driver", cards._ask_driver.__wrapped__)
    return torch.device("cuda", 0), torch.device("cuda", 1)


def test_each_device_has_its_own_limits(two_cards):
    assert [limits_of(device) for device in two_cards] == [Limits(132, 90, 232448), Limits(128, 89, 101376)]


def test_the_setting_lowers_a_limit_and_raises_none(two_cards, monkeypatch):
    monkeypatch.setenv(SETTING, "166912")
    assert [limits_of(device).shared_memory for device in two_cards] == [166912, 101376]


@pytest.mark.parametrize("value", ["99K", "-1", "0", "101375", "1e6"])
def test_a_bad_setting_is_refused(monkeypatch, value):
    monkeypatch.setenv(SETTING, value)
    with pytest.raises(ValueError, match=f"{SETTING} must be .* 101376 or more"):
        limits_of(torch.device("cpu"))


def encode_every_float32(format, device, step):
    """The codes of all bit patterns in order, without loss: each run's first pattern, and its code or -1 for NaN."""
    runs = []
    for first in range(-(1 << 31), 1 << 31, 1 << 26):
        bits = torch.arange(0, 1 << 26, step, dtype=torch.int32, device=device) + first
        codes = cr.encode_fp8(bits.view(torch.float32), format.name)
        codes = codes.view(torch.uint8).short().masked_fill(cr.decode_fp8(codes, format.name).isnan(), -1)
        starts = torch.cat([codes.new_ones(1), codes[1:] ^ codes[:-1]]).nonzero()[:, 0]
        runs += zip(bits[starts].tolist(), codes[starts].tolist(), strict=True)
    return runs


def fp8_results(device="cuda", step=1):
    """The runs of each format's codes, the sums by rule, and a product."""
    runs = {format.name: encode_every_float32(format, device, step) for format in FP8_FORMATS}
    codes = torch.arange(256, device=device).to(torch.uint8)
    pairs = torch.cartesian_prod(codes, codes).T.contiguous()
    sums = [fold_words(pairs.view(rule.src.dtype), rule, 256).view(torch.uint8).cpu() for rule in SUMS]
    x = codes[:, None].repeat(1, 128).view(torch.float8_e4m3fn)
    weight, sizes = torch.eye(128, dtype=torch.bfloat16, device=device)[None], torch.tensor([256], device=device)
    product = kernels.grouped_matmul(x, weight, sizes, scales=torch.full((256, 1), 0.3, device=device))
    return runs, sums, product.cpu()


@pytest.mark.gpu
@pytest.mark.timeout(600)
def test_sm80_converts_fp8_as_the_hardware_does():
    """Over every float32 to encode, every pair of codes to sum, and every code in a product."""
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no FP8 instructions to compare with")
    (runs, sums, product), (wanted_runs, wanted_sums, wanted_product) = run_as(A100, fp8_results), fp8_results()
    assert runs == wanted_runs
    for rule, got, wanted in zip(SUMS, sums, wanted_sums, strict=True):
        assert_same_bits(got.view(rule.src.dtype), wanted.view(rule.src.dtype), rule.src, rule.code)
    assert_same_bits(product, wanted_product, BFLOAT16)
