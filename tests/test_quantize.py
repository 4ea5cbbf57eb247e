import math

import pytest
import torch

import lowbit
from lowbit.formats.dynamic import levels


def papers_levels(signed):
    found = [0.0, 1.0]
    for i in range(7):
        n = 2**i if signed else 2 ** (i + 1)
        decade = [10.0 ** (i - 6) * (0.1 + 0.9 * (j + 0.5) / n) for j in range(n)]
        found += decade + [-x for x in decade] * signed
    return torch.tensor(sorted(found), dtype=torch.float64)


@pytest.mark.parametrize("signed", [True, False])
def test_levels_are_the_papers_and_bitsandbytes(signed):
    ours = torch.tensor(levels(signed, 8))
    torch.testing.assert_close(ours.double(), papers_levels(signed), rtol=3e-7, atol=0)
    with torch.device("cpu"):
        theirs = pytest.importorskip("bitsandbytes.functional").create_dynamic_map(signed)
    assert torch.equal(ours.cpu(), theirs)


@pytest.mark.parametrize("signed", [True, False])
def test_every_level_is_kept_exactly(signed):
    values = torch.tensor(levels(signed, 8)) * 4
    assert torch.equal(lowbit.quantize(values).dequantize(), values)


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("block_size", [32, 256, 2048])
def test_nearest_matches_a_search_of_the_table(signed, block_size):
    values = 10 ** (-8 * torch.rand(5, 2500)) * (torch.randn(5, 2500).sign() if signed else 1)
    found = lowbit.quantize(values, block_size=block_size).dequantize()
    pairs = zip(values.split(block_size, 1), found.split(block_size, 1), strict=True)
    for block, result in pairs:
        choices = papers_levels(signed) * block.abs().amax(1, keepdim=True)[..., None]
        best = (choices - block[..., None]).abs().amin(-1)
        assert ((result - block).abs() <= best * 1.001 + 1e-6 * block.abs()).all()


@pytest.mark.parametrize("scheme", ["dynamic", "auto"])
@pytest.mark.parametrize("sign", [1, -1])
def test_stochastic_rounding_has_no_bias(scheme, sign):
    row = sign * torch.logspace(-7, -0.01, 128)
    row[-1] = 1
    values = row.expand(20000, 128)
    found = lowbit.quantize(values, scheme=scheme, rounding="stochastic").dequantize().double()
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


def test_nbytes():
    assert lowbit.quantize(torch.randn(10, 300)).nbytes == 3000 + 10 * 2 * 4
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
def test_bad_input(values, options, error, message):
    with pytest.raises(error, match=message):
        lowbit.quantize(values, **options)
