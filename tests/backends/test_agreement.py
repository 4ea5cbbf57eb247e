"""One step from the same state gives the same result on every back end.

A kernel whose estimates fail its self-check gives a warning, which fails any test here.
"""

import copy
import math
import zlib
from dataclasses import replace
from unittest import mock

import pytest
import torch
from emulator import ERRORS
from int8 import WITH_FEEDBACK, int8_weight
from table import (
    BASIC,
    DEVICE,
    ELEMENTWISE,
    EVERY_COMPILED,
    EVERY_FORMAT,
    EVERY_QUANTIZED,
    OPTIMIZERS,
    TWO_BITS,
    Setup,
    assert_identical,
    codes_of,
    error,
    feed,
    having,
    lacking,
    needs_emulator,
    over,
    params_of,
    train,
    twins,
    values,
    weights,
)

import lowbit
from lowbit import backends

pytestmark = pytest.mark.slow

OTHERS = [name for name in OPTIMIZERS if name not in BASIC]
SHAPES = [(7, 512), (301, 16), (67, 101), (3, 2049), (9, 7, 5, 3), (500, 1), (4099,), (5,)]
#: A shape for each variant of a Triton kernel, in any format. Each takes several tiles.
ONE_OF_EACH_VARIANT = [(11, 512), (23, 304), (23, 301)]
#: Two bands of rows, a stack of matrices, and a vector.
SHAPES_FOR_MEANS = [(131, 133), (2, 3, 128), (1100,)]

#: A weight's dtype, with options that bring further buffers and kernels.
KINDS = {
    "fp32": (torch.float32, {}),
    "bf16": (torch.bfloat16, {}),
    "fp16": (torch.float16, {}),
    "fp64": (torch.float64, {}),
    "bf16-master24": (torch.bfloat16, {"master_bits": 24}),
    "bf16-master32": (torch.bfloat16, {"master_bits": 32}),
    "fp16-master24": (torch.float16, {"master_bits": 24}),
    "fp16-master32": (torch.float16, {"master_bits": 32}),
    "clipped": (torch.float32, {"max_grad_norm": 1.0}),
    "clipped-sums": (torch.bfloat16, {"max_grad_norm": 1.0, "one_byte_sums": True}),
}


def assert_close_for_their_size(a, b, atol):
    """`atol` shrinks for small values, such as LARS's momentum, whose errors it would hide."""
    typical = b[b.isfinite() & (b != 0)].abs().nanmedian().nan_to_num(1).item()
    torch.testing.assert_close(a, b, rtol=1e-5, atol=atol * min(1, 10 * typical), equal_nan=True)


def assert_within_a_level(ours, theirs):
    """Codes, scales and bounds each differ by at most one step, and very few of them at all."""
    assert ours.keys() == theirs.keys()
    for key, a in ours.items():
        b = theirs[key]
        if not torch.is_tensor(a):
            assert a == b
        elif ":" not in key:
            assert_close_for_their_size(a, b, atol=1e-6)
        elif key.endswith(":codes"):
            slot, a, b = key.removesuffix("codes"), codes_of(ours, key), codes_of(theirs, key)
            same_grid = torch.ones(a.shape, dtype=torch.bool)
            for part in ours:
                if part.startswith(slot) and ours[part].dtype != torch.float32 and part != key:
                    block_size = int(key.split(":")[2])
                    same = (values(ours, part) == values(theirs, part)).repeat_interleave(
                        block_size, -1
                    )
                    same_grid &= same[..., : a.shape[-1]]
            assert same_grid.float().mean() > 0.9
            assert ((a - b + 1) % 65536)[same_grid].max() <= 2
            if "16:" not in key:  # Levels of 16 bits may be as fine as fp32's own last bits.
                assert (a != b)[same_grid].float().mean() < 0.02
        elif a.dtype == torch.float32:
            # An fp32 scale is one of the values, and carries its cancellation.
            assert_close_for_their_size(a, b, atol=1e-7)
        elif a.is_floating_point():
            torch.testing.assert_close(a, b, rtol=2**-7, atol=0)


def assert_same_move(a, b, start, through_bf16=False):
    """Two weights moved alike from `start`, as judged by the size of the move too.

    Where the move went `through_bf16`, a last bit may turn one of its two roundings, which
    changes that element's move by about 1%. Very few elements may differ so.
    """
    a, b = a.detach(), b.detach()
    move, allowed = (b - start).abs(), 2 * torch.finfo(b.dtype).eps * b.abs().float() + 1e-7
    differences = (a.float() - b.float()).abs()
    assert (differences <= allowed + through_bf16 * 2**-6 * move).all()
    assert (differences > allowed).float().mean() < 0.001
    if b.dtype == torch.float32:
        assert error(a, b, start) < (1e-3 if through_bf16 else 1e-4)
    else:  # A last place is a large part of a step, but both round with the same noise.
        assert (a != b).sum() < 0.01 * move.count_nonzero()


@over(BASIC, EVERY_FORMAT, EVERY_COMPILED, fully=True)
def test_one_step_from_the_same_state_agrees_with_the_torch_backend(setup):
    is_default = setup.optimizer == "adamw" and setup.format in ("auto8", "auto4")
    assert_one_step_agrees(setup, "fp32", SHAPES if is_default else shapes_for(setup))


@over(BASIC, ["auto8", "auto4", "dynamic", "fp32"], EVERY_COMPILED)
@pytest.mark.parametrize("kind", ["bf16", "fp16"])
def test_one_step_of_half_precision_weights_agrees_with_the_torch_backend(setup, kind):
    assert_one_step_agrees(setup, kind, shapes_for(setup))


@over(["adamw"], ["auto8"], EVERY_COMPILED)
@pytest.mark.parametrize("kind", [x for x in KINDS if x not in ("fp32", "bf16", "fp16")])
def test_one_step_of_each_further_kind_of_weight_and_gradient_agrees(setup, kind):
    assert_one_step_agrees(setup, kind, shapes_for(setup))


@over(
    lacking(OTHERS, coupled_by="means"),
    ["auto8", "auto4", "auto16", "fp32"],
    EVERY_COMPILED,
    fully=True,
)
def test_one_step_of_each_further_optimizer_agrees_with_the_torch_backend(setup):
    assert_one_step_agrees(setup, "fp32", shapes_for(setup, otherwise=ONE_OF_EACH_VARIANT))


@over(having(coupled_by="means"), ["auto8"], EVERY_COMPILED, fully=True)
def test_one_step_with_means_agrees_for_two_bands_of_rows_a_stack_and_a_vector(setup):
    assert_one_step_agrees(setup, "fp32", SHAPES_FOR_MEANS)


@over(formats=[TWO_BITS], backends=EVERY_COMPILED, fully=True)
def test_one_step_at_2_bits_agrees_with_the_torch_backend(setup):
    params = weights((131, 133), *ONE_OF_EACH_VARIANT[:2])
    train(eager := replace(setup, backend="torch").ours(params), steps=2)
    compiled = setup.ours(twins(starts := twins(params)))
    compiled.load_state_dict(eager.state_dict())
    train(compiled, eager, steps=1)
    for found, truth, start in zip(params_of(compiled), params, starts, strict=True):
        assert error(found, truth, start) < 0.01


@pytest.mark.parametrize("backend", EVERY_COMPILED)
def test_one_step_of_8_bit_weights_agrees_with_the_torch_backend(backend):
    assert_one_step_of_8_bit_weights_agrees(backend, ONE_OF_EACH_VARIANT)


@needs_emulator
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("errors", [x for x in ERRORS if x != "seeded"])
@pytest.mark.usefixtures("fresh_kernels")
def test_one_step_agrees_and_keeps_its_estimates_under_the_worst_errors(name, errors):
    from emulator.backend import emulating

    with emulating(errors=errors):
        assert_one_step_agrees(Setup(name, "auto8", "triton"), "fp32", ONE_OF_EACH_VARIANT[-1:])
    assert not backends.fallbacks()


@needs_emulator
@pytest.mark.usefixtures("fresh_kernels")
class TestOnSm75:
    """This is the oldest GPU that torch is built for. Its reductions and NaNs take other code."""

    @pytest.fixture(autouse=True)
    def _on_sm_75(self):
        from emulator.backend import emulating

        with emulating(architecture=75):
            yield

    @pytest.mark.parametrize(
        ("optimizer", "format", "kind", "shapes"),
        [
            ("adamw", "auto8", "fp32", ONE_OF_EACH_VARIANT),
            ("adamw", "auto4", "fp16-master32", [(301, 16)]),
            ("amsgrad", "dynamic2048sr", "bf16", [(3, 2049)]),
            ("lamb", "auto8", "clipped-sums", [(11, 512)]),
            ("factored", "auto8", "fp32", [(131, 136)]),
        ],
    )
    def test_one_step_agrees(self, optimizer, format, kind, shapes):
        assert_one_step_agrees(Setup(optimizer, format, "triton"), kind, shapes)

    def test_one_step_of_8_bit_weights_agrees(self):
        assert_one_step_of_8_bit_weights_agrees("triton", [(23, 304)])

    def test_broken_gradients_agree(self):
        test_agreement_around_broken_gradients(Setup("adamw", "auto8", "triton"))


@pytest.mark.skipif("triton" not in EVERY_COMPILED, reason="needs Triton")
def test_the_shapes_for_the_variants_do_reach_them_all():
    from lowbit.backends.triton import TritonKernel, Variant

    train(optimizer := lowbit.AdamW(weights(*ONE_OF_EACH_VARIANT), backend="triton"), steps=1)
    with mock.patch.object(TritonKernel, "_run", autospec=True) as run:
        optimizer.step()
    assert sorted(call.args[1].name for call in run.call_args_list) == sorted(Variant.__members__)


def shapes_for(setup, otherwise=SHAPES):
    """Triton compiles a kernel for each variant and width, and with no GPU that has to be spared.

    So there AdamW's formats and each optimizer's default get every variant, and the rest one each.
    """
    if setup.backend != "triton" or DEVICE != "cpu":
        return otherwise
    if setup.optimizer == "adamw" or setup.format == "auto8":
        return ONE_OF_EACH_VARIANT
    return [ONE_OF_EACH_VARIANT[zlib.crc32(str(setup).encode()) % len(ONE_OF_EACH_VARIANT)]]


def assert_one_step_of_8_bit_weights_agrees(backend, shapes):
    kind, _, arguments = WITH_FEEDBACK["AdamW"]
    params = [int8_weight(shape, torch.bfloat16) for shape in shapes]
    train(eager := kind(params, **arguments, backend="torch"), steps=3)
    compiled, starts = copy.deepcopy(eager), [x.parts["weight"].clone() for x in params]
    compiled.defaults["backend"] = backend
    train(compiled, eager, steps=1)
    for a, b, start in zip(params_of(compiled), params, starts, strict=True):
        ours, theirs = dict(a.parts), dict(b.parts)
        codes, true_codes = ours.pop("weight"), theirs.pop("weight")
        assert (codes != true_codes).sum() < 0.02 * (true_codes != start).sum()
        assert_identical(ours, theirs)
        assert_within_a_level(compiled.state[a], eager.state[b])


def step_on_one_byte_sums(*optimizers):
    """Each gradient is the sum of two, which are the same for all the optimizers."""
    for optimizer in optimizers:
        optimizer.zero_grad()
        lowbit.quantize_gradients(optimizer)
    for same in 2 * list(zip(*map(params_of, optimizers), strict=True)):
        grad = torch.randn(same[0].shape) + 0.3
        for param in same:
            feed(param, grad)
    for optimizer in optimizers:
        optimizer.step()


def assert_one_step_agrees(setup, kind, shapes):
    dtype, extra = KINDS[kind]
    options = {"min_size": 64, "weight_decay": 0.1, **extra}
    has_one_byte_sums = options.pop("one_byte_sums", False)
    if setup.optimizer == "muon":  # In bf16, its iterations would magnify a last bit to 1%.
        options["ns_steps"] = 0
    eager = replace(setup, backend="torch").ours(weights(*shapes, dtype=dtype), **options)
    train(eager, steps=3)
    compiled = setup.ours(twins(params_of(eager)), **options)
    compiled.load_state_dict(eager.state_dict())
    starts = [param.detach().clone() for param in params_of(eager)]
    masters = [eager.master_weight(param).clone() for param in params_of(eager)]
    if has_one_byte_sums:
        step_on_one_byte_sums(compiled, eager)
    else:
        train(compiled, eager, steps=1)
    if "max_grad_norm" in options:
        torch.testing.assert_close(compiled.grad_norm, eager.grad_norm)
    dense = [optimizer.dense_state_dict()["state"] for optimizer in (compiled, eager)]
    for i, (a, b) in enumerate(zip(params_of(compiled), params_of(eager), strict=True)):
        assert_same_move(a, b, starts[i], through_bf16=setup.optimizer == "muon")
        if "master_bits" in options:
            assert error(compiled.master_weight(a), eager.master_weight(b), masters[i]) < 1e-4
        assert_within_a_level(compiled.state[a], eager.state[b])
        for key, slot in dense[0][i].items():  # also where a grid did move
            assert (slot - dense[1][i][key]).abs().max() <= 0.15 * slot.abs().max()


@over(ELEMENTWISE, formats=EVERY_QUANTIZED, backends=EVERY_COMPILED)
def test_agreement_around_broken_gradients(setup):
    compiled = setup.ours(weights((67, 101)))
    eager = replace(setup, backend="torch").ours(twins(params_of(compiled)))
    [a], [b] = params_of(compiled), params_of(eager)
    a.grad = b.grad = torch.randn(67, 101)
    a.grad[:4, 100] = torch.tensor([math.nan, math.inf, -math.inf, 1e21])
    a.grad[5], a.grad[6] = math.nan, 0
    compiled.step()
    eager.step()
    torch.testing.assert_close(a, b, rtol=1e-6, atol=1e-8, equal_nan=True)
    for state in (compiled.state[a], eager.state[b]):
        for key in [key for key in state if "ratio" in key and key.endswith("codes")]:
            state[key][[0, 1, 2, 3], -1] = state[key][5] = 0  # these are arbitrary
    assert_within_a_level(compiled.state[a], eager.state[b])
