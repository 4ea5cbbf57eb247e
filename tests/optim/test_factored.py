"""AdamW with `factored=True`, and with `bits=2`."""

import papers
import pytest
import torch
from table import (
    assert_identical,
    error,
    params_of,
    snapshot,
    through_file,
    train,
    twins,
    weights,
)

import lowbit

SMALL = [{"factored": True}, {"factored": True, "bits": 4}, {"factored": True, "bits": 2}]


def run(optimizer, gradients):
    """The weight's change in each step, in units of lr."""
    [param], moves = params_of(optimizer), []
    for param.grad in gradients:
        before = param.detach().clone()
        optimizer.step()
        moves.append((param.detach() - before) / optimizer.param_groups[0]["lr"])
    return torch.stack(moves)


def beside_adamw(gradients, **options):
    start = [torch.nn.Parameter(torch.zeros_like(gradients[0]))]
    ours = lowbit.AdamW(twins(start), weight_decay=0, **options)
    return run(ours, gradients), run(torch.optim.AdamW(twins(start), weight_decay=0), gradients)


def test_it_is_adamw_where_the_squared_gradients_are_a_product():
    sizes = (torch.randn(3, 40, 1) * 0.2).exp() * (torch.randn(3, 1, 130) * 0.2).exp()
    gradients = [sizes * (torch.randn(3, 40, 130) + 0.3).sign() for _ in range(20)]
    ours, truth = beside_adamw(gradients, factored=True, bits=32)
    assert error(ours, truth) < 1e-4


def test_it_follows_its_formula_in_float64():
    """Heavy tails, a row that wakes and a column that does bring every limit into play."""
    gradients = [torch.randn(131, 300) ** 3 * 0.97**step for step in range(70)]
    for grad in gradients[:60]:
        grad[3], grad[:, 5] = grad[3] * 1e-3, grad[:, 5] * 1e-3
    exact = papers.FactoredAdamW(
        [torch.nn.Parameter(torch.zeros(131, 300).double())], weight_decay=0
    )
    truth = run(exact, [x.double() for x in gradients])
    assert error(beside_adamw(gradients, factored=True, bits=32)[0], truth) < 1e-5


def test_a_steady_gradient_that_no_product_fits_steps_at_most_4_lr():
    ours, _ = beside_adamw([torch.eye(256)] * 150, factored=True, bits=32)
    assert ours.abs().max() == pytest.approx(4, abs=0.02)


def test_a_step_does_not_grow_when_an_outlier_elsewhere_lowers_its_divisor():
    sizes = torch.ones(256).index_fill(0, torch.tensor(0), 100)
    gradients = [sizes[:, None] * sizes for _ in range(30)]
    gradients[20][5, 7] = 1e12
    ours, _ = beside_adamw(gradients, factored=True, bits=32)
    assert ours[:, 0, 0].abs().max() < 4


@pytest.mark.parametrize("options", [*SMALL, {"bits": 2}], ids=str)
def test_the_movement_adds_up_to_that_of_fp32_state(options):
    signal = torch.randn(64, 256) * 0.3
    gradients = [signal + torch.randn(64, 256) for _ in range(300)]
    ours, _ = beside_adamw(gradients, **options)
    exact, _ = beside_adamw(gradients, **options | {"bits": 32})
    assert error(ours.sum(0), exact.sum(0)) < 0.1


def rare_rows(step):
    return torch.randn(256, 128) * (torch.rand(256, 1) < torch.logspace(0, -3, 256)[:, None])


def outliers(step):
    grad = torch.randn(256, 128)
    grad[5, 7] *= 1e6
    grad[9, 11] *= 1e30 if step == 50 else 1
    return grad


@pytest.mark.parametrize("stream", [rare_rows, outliers])
def test_rare_rows_and_outliers_get_no_steps_far_beyond_adamws(stream):
    ours, truth = beside_adamw(list(map(stream, range(300))), factored=True)
    truth = truth.nan_to_num(0)
    assert ours.abs().max() < 2.5 * truth.abs().max()
    assert ours.square().mean().sqrt() < 2.5 * truth.square().mean().sqrt()
    assert ours[-50:].abs().sum(0).amax(0).min() > 0  # no column has been stopped


@pytest.mark.parametrize("options", [*SMALL, {"bits": 2}], ids=str)
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_broken_gradient_spoils_only_its_own_weight(options, bad):
    gradients = [torch.randn(64, 128) for _ in range(4)]
    gradients[1][3, 5] = bad
    spoiled = ~beside_adamw(gradients, **options)[0].sum(0).isfinite()
    assert spoiled.nonzero().tolist() == [[3, 5]]


@pytest.mark.parametrize("options", [*SMALL, {"bits": 2}], ids=str)
def test_weights_that_never_get_a_gradient_stay_put(options):
    gradients = [torch.randn(64, 128) * (torch.arange(64)[:, None] > 9) for _ in range(5)]
    assert (
        beside_adamw([torch.zeros(64, 128), *gradients], **options)[0][:, :10].abs().max() < 1e-20
    )


def test_only_real_matrices_with_long_rows_are_factored():
    params = weights((64, 128), (4, 8, 128), (64, 16, 3, 3), (70_000,))
    params += weights((64, 128), dtype=torch.complex64)
    model = torch.nn.ParameterList(params)
    train(optimizer := lowbit.AdamW(model.named_parameters(), factored=True, bits=2), steps=2)
    assert ["exp_avg_sq_row" in optimizer.state[x] for x in params] == [1, 1, 0, 0, 0]
    report = lowbit.memory_report(optimizer)
    assert list(report.second_moments.values()) == ["factored"] * 2 + ["4-bit"] * 3
    assert "the second moment is 4-bit for 2 and 2 more" in repr(report)


def test_it_swaps_checkpoints_with_torchs_adamw():
    start = weights((131, 300), (5,))
    train(theirs := torch.optim.AdamW(twins(start)), steps=100)
    ours = lowbit.AdamW(twins(params_of(theirs)), factored=True)
    ours.load_state_dict(through_file(theirs.state_dict()))
    assert "exp_avg_sq_row" in ours.state[params_of(ours)[0]]
    for _ in range(2):
        before = params_of(theirs)[0].detach().clone()
        train(ours, theirs, steps=3)
        assert error(params_of(ours)[0], params_of(theirs)[0], before) < 0.05
        theirs = torch.optim.AdamW(twins(params_of(ours)))
        theirs.load_state_dict(through_file(ours.dense_state_dict()))
    assert "factored" not in theirs.param_groups[0]


def test_it_can_be_switched_during_a_run_and_a_checkpoint_restores_it():
    start = weights((131, 300))
    train(ours := lowbit.AdamW(twins(start)), truth := torch.optim.AdamW(twins(start)), steps=100)
    assert "factored" not in ours.state_dict()["param_groups"][0]
    for factored in (True, False):
        ours.param_groups[0]["factored"] = factored
        train(ours, truth, steps=3)
        assert ("exp_avg_sq_row" in ours.state[params_of(ours)[0]]) == factored
        other = lowbit.AdamW(twins(params_of(ours)), factored=not factored)
        with pytest.warns(UserWarning, match=f"factored={factored} in place of"):
            other.load_state_dict(ours.state_dict())
        train(ours, other, truth, steps=1)
        assert_identical(snapshot(other), snapshot(ours))
    assert error(params_of(ours)[0], params_of(truth)[0], start[0]) < 0.03


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"factored": True, "amsgrad": True}, "amsgrad needs a maximum"),
        ({"factored": "yes"}, "factored must be one of"),
        ({"bits": 2, "amsgrad": True}, "without amsgrad"),
        ({"bits": 2, "rounding": "stochastic"}, "only with rounding='auto'"),
        ({"bits": 2, "scheme": "dynamic"}, "bits must be one of 4, 8, 32"),
    ],
)
def test_combinations_that_do_not_train_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        lowbit.AdamW(weights((2, 2)), **options)


def test_2_bits_cannot_be_written_into_another_optimizers_group():
    optimizer = lowbit.Lion(weights((64, 128)))
    optimizer.param_groups[0]["bits"] = 2
    with pytest.raises(ValueError, match="only for Adam and AdamW"):
        train(optimizer, steps=1)
