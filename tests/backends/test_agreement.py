"""One step from the same state gives the same result on every back end."""

import math
from dataclasses import replace

import pytest
import torch
from table import (
    BASIC,
    DEVICE,
    ELEMENTWISE,
    EVERY_COMPILED,
    EVERY_FORMAT,
    EVERY_QUANTIZED,
    OPTIMIZERS,
    TWO_BITS,
    codes_of,
    error,
    having,
    lacking,
    over,
    params_of,
    train,
    twins,
    values,
    weights,
)

OTHERS = [name for name in OPTIMIZERS if name not in BASIC]
SHAPES = [(7, 512), (301, 16), (67, 101), (3, 2049), (9, 7, 5, 3), (500, 1), (4099,), (5,)]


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
    assert_one_step_agrees(setup, torch.float32)


@over(BASIC, ["auto8", "auto4", "dynamic", "fp32"], EVERY_COMPILED)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_one_step_of_half_precision_weights_agrees_with_the_torch_backend(setup, dtype):
    assert_one_step_agrees(setup, dtype)


@over(
    lacking(OTHERS, coupled_by="means"),
    ["auto8", "auto4", "auto16", "fp32"],
    EVERY_COMPILED,
    fully=True,
)
def test_one_step_of_each_further_optimizer_agrees_with_the_torch_backend(setup):
    # With no iterations, since in bf16 they would magnify a last bit to 1%.
    extra = {"ns_steps": 0} if setup.optimizer == "muon" else {}
    assert_one_step_agrees(setup, torch.float32, [(31, 301)], **extra)


@over(having(coupled_by="means"), ["auto8"], EVERY_COMPILED, fully=True)
def test_one_step_with_means_agrees_for_two_bands_of_rows_a_stack_and_a_vector(setup):
    assert_one_step_agrees(setup, torch.float32, [(131, 133), (2, 3, 128), (1100,)])


@over(formats=[TWO_BITS], backends=EVERY_COMPILED, fully=True)
def test_one_step_at_2_bits_agrees_with_the_torch_backend(setup):
    train(eager := replace(setup, backend="torch").ours(weights((131, 133))), steps=2)
    compiled = setup.ours(twins(start := twins(params_of(eager))))
    compiled.load_state_dict(eager.state_dict())
    train(compiled, eager, steps=1)
    assert error(*params_of(compiled), *params_of(eager), *start) < 0.01


def assert_one_step_agrees(setup, dtype, shapes=SHAPES, **extra):
    # Triton's interpreter is slow: only AdamW's defaults get every shape there.
    thorough = str(setup).startswith(("adamw-auto8", "adamw-auto4")) and dtype == torch.float32
    if setup.backend == "triton" and DEVICE == "cpu" and shapes is SHAPES and not thorough:
        shapes = [(23, 301)]
    options = {"min_size": 64, "weight_decay": 0.1, **extra}
    eager = replace(setup, backend="torch").ours(weights(*shapes, dtype=dtype), **options)
    train(eager, steps=3)
    compiled = setup.ours(twins(params_of(eager)), **options)
    compiled.load_state_dict(eager.state_dict())
    starts = [param.detach().clone() for param in params_of(eager)]
    train(compiled, eager, steps=1)
    dense = [optimizer.dense_state_dict()["state"] for optimizer in (compiled, eager)]
    for i, (a, b) in enumerate(zip(params_of(compiled), params_of(eager), strict=True)):
        assert_same_move(a, b, starts[i], through_bf16=setup.optimizer == "muon")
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
