import math

import pytest
import torch
from table import slow_after

import lowbit
from lowbit.formats.dynamic import levels


def papers_levels(signed, bits=8):
    found = [0.0, 1.0]
    for i in range(bits - 1):
        n = 2**i if signed else 2 ** (i + 1)
        decade = [10.0 ** (i + 2 - bits) * (0.1 + 0.9 * (j + 0.5) / n) for j in range(n)]
        found += decade + [-x for x in decade] * signed
    return torch.tensor(sorted(found), dtype=torch.float64)


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("bits", [4, 8])
def test_levels_are_the_papers_and_bitsandbytes(signed, bits):
    ours = torch.tensor(levels(signed, bits))
    torch.testing.assert_close(ours.double(), papers_levels(signed, bits), rtol=3e-7, atol=0)
    create = pytest.importorskip("bitsandbytes.functional").create_dynamic_map
    with torch.device("cpu"):
        theirs = create(signed, bits - 1, bits).unique()  # it pads to 256 with zeros
    assert torch.equal(ours.cpu(), theirs)


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("bits", [4, 8])
def test_every_level_is_kept_exactly(signed, bits):
    values = torch.tensor(levels(signed, bits)) * 4
    assert torch.equal(lowbit.quantize(values, bits).dequantize(), values)


def table_of(scheme, signed, bits):
    if scheme == "dynamic":
        return papers_levels(signed, bits)
    if scheme == "linear":
        return torch.linspace(-1 if signed else 0, 1, 2**bits - signed, dtype=torch.float64)
    return torch.tensor(scheme.levels, dtype=torch.float64)


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("block_size", slow_after(1, [32, 2048, "tensor"]))
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("scheme", ["dynamic", "linear", "codebook"])
def test_nearest_matches_a_search_of_the_table(signed, block_size, bits, scheme):
    values = 10 ** (-bits * torch.rand(5, 2501)) * (torch.randn(5, 2501).sign() if signed else 1)
    values *= torch.arange(1, 6)[:, None]
    scheme = lowbit.fit_codebook(values, bits) if scheme == "codebook" else scheme
    found = lowbit.quantize(values, bits, scheme, block_size).dequantize()
    if block_size == "tensor":
        values, found, block_size = values.view(1, -1), found.view(1, -1), values.numel()
    pairs = zip(values.split(block_size, 1), found.split(block_size, 1), strict=True)
    for block, result in pairs:
        choices = table_of(scheme, signed, bits) * block.abs().amax(1, keepdim=True)[..., None]
        best = (choices - block[..., None]).abs().amin(-1)
        assert ((result - block).abs() <= best * 1.001 + 1e-6 * block.abs()).all()


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize("offset", [-50.0, -1.0, 0.0, 50.0])
def test_affine_spends_its_levels_between_the_extremes(bits, offset):
    values = torch.randn(40, 256) + offset
    values[:, 7] = offset
    found = lowbit.quantize(values, bits, "affine").dequantize()
    step = (values.amax(1, keepdim=True) - values.amin(1, keepdim=True)) / (2**bits - 2)
    assert ((found - values).abs() <= 0.505 * step + 2**-23 * values.abs()).all()
    assert offset or not found[:, 7].any()


@pytest.mark.parametrize("scheme", ["dynamic", "auto", "linear", "affine", "codebook"])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("bits", [4, 8])
def test_stochastic_rounding_has_no_bias(scheme, sign, bits):
    decades = 7 if bits == 8 and scheme in ("dynamic", "auto") else 3
    row = sign * torch.logspace(-decades, -0.06, 128)
    row[-1] = 1
    values = row.expand(20000, 128)
    scheme = lowbit.fit_codebook(sign * torch.rand(900), bits) if scheme == "codebook" else scheme
    found = lowbit.quantize(values, bits, scheme, rounding="stochastic").dequantize().double()
    gap = found.amax(0) - found.amin(0)
    assert (gap > 0).sum() > 100
    assert ((found.mean(0) - row).abs() <= 0.02 * gap + 1e-6 * row.abs())[gap > 0].all()


def test_stochastic_rounding_follows_torchs_seed():
    values = torch.randn(1000)

    def draw():
        return lowbit.quantize(values, rounding="stochastic").dequantize()

    torch.manual_seed(5)
    first, second = draw(), draw()
    torch.manual_seed(5)
    assert torch.equal(first, draw())
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64], ids=str
)
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (300, 7), (3, 4, 200)], ids=str)
@pytest.mark.parametrize("options", [{}, {"bits": 16, "scheme": "auto"}, {"bits": 32}], ids=str)
def test_shape_and_dtype_come_back(dtype, shape, options):
    values = torch.randn(shape[::-1], dtype=dtype).permute(*range(len(shape))[::-1] or [()])
    before = values.clone().requires_grad_()
    packed = lowbit.quantize(values, **options)
    values.zero_()
    torch.testing.assert_close(packed.dequantize(), before, rtol=0, atol=0.05)


def test_the_largest_fp16_values_stay_finite():
    values = torch.tensor([65504.0, 0.0, -65504.0], dtype=torch.float16)
    assert torch.equal(lowbit.quantize(values, scheme="auto").dequantize(), values)


def test_nbytes_counts_codes_and_scales():
    assert lowbit.quantize(torch.randn(10, 300)).nbytes == 3000 + 10 * 2 * 4
    assert lowbit.quantize(torch.randn(10, 301), bits=4).nbytes == 10 * 151 + 10 * 2 * 4
    assert lowbit.quantize(torch.randn(10, 300), block_size="tensor").nbytes == 3000 + 4
    assert lowbit.quantize(torch.randn(4096), block_size=2048).nbytes == 4096 + 2 * 4


@pytest.mark.parametrize(
    ("values", "options", "error", "message"),
    [
        (torch.tensor([1.0, math.nan]), {}, ValueError, "finite"),
        (torch.tensor([1.0, -math.inf]), {}, ValueError, "finite"),
        (torch.tensor([1e300], dtype=torch.float64), {}, ValueError, "finite"),
        (torch.ones(3), {"bits": 7}, ValueError, "bits must be one of"),
        (torch.arange(3), {}, TypeError, "floating-point"),
        ([1.0], {}, TypeError, "tensor"),
    ],
)
def test_quantize_refuses_bad_input(values, options, error, message):
    with pytest.raises(error, match=message):
        lowbit.quantize(values, **options)
