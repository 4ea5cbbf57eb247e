"""`Monitor`, against figures worked out from whole tensors and torch's optimizers."""

import copy
import math

import pytest
import torch
from table import (
    NATIVE,
    OPTIMIZERS,
    TWO_BITS,
    assert_identical,
    error,
    needs_llvm,
    over,
    params_of,
    slow_after,
    snapshot,
    train,
    twins,
    weights,
)
from torch import nn

import lowbit
from lowbit.monitor import shadow


def watch(optimizer):
    return lowbit.Monitor(optimizer, nn.ParameterList(params_of(optimizer)))


@pytest.fixture
def large_samples(monkeypatch):
    monkeypatch.setattr(shadow, "_FEWEST", 2048)


@over(OPTIMIZERS, ["auto8", "auto4", "auto16", "dynamic", TWO_BITS], NATIVE)
def test_monitor_gives_the_whole_tensors_figures_and_changes_nothing(setup, large_samples):
    params = weights(setup.quantizable((37, 301)))
    ours, unwatched = setup.ours(params), setup.ours(twins(params))
    train(ours, unwatched)  # it starts from state that is under way
    truth = setup.ours(twins(params), bits=32)
    truth.load_state_dict(ours.dense_state_dict())
    monitor, [start], [param], [exact] = watch(ours), twins(params), params, params_of(truth)
    moves, generator = [], torch.get_rng_state()
    for _ in range(10):
        before = torch.stack([param, exact]).detach()
        train(ours, unwatched, truth, steps=1)
        moves.append(torch.stack([param, exact]).detach() - before)
    assert_identical(snapshot(ours), snapshot(unwatched))
    after, [layer], moves = torch.get_rng_state(), monitor.layers().values(), torch.stack(moves, 1)
    torch.set_rng_state(generator)
    train(unwatched, steps=10)
    assert torch.equal(torch.get_rng_state(), after)

    largest = moves[0].abs().max().item() / ours.defaults["lr"]
    assert 0.5 * largest < layer.largest_step <= largest * 1.0001
    if setup.optimizer == "muon":
        assert (layer.update_error, layer.drift) == (None, None)
    else:
        assert layer.update_error == pytest.approx(error(*moves), rel=0.25)
        assert layer.drift == pytest.approx(error(param, exact, start.detach()), rel=0.25)


@pytest.mark.parametrize("mode", [None, lowbit.step_in_backward, lowbit.quantize_gradients])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_with_32_bit_state_and_weights_it_finds_no_error(mode, dtype):
    params = weights((64, 301), (3,), (0, 2), (), dtype=dtype) + weights((4,), dtype=torch.float64)
    params[0].data = params[0].data.t()
    limit = None if mode is lowbit.step_in_backward else 1.0
    optimizer = lowbit.AdamW(params, bits=32, master_bits=32, maximize=True, max_grad_norm=limit)
    monitor = watch(optimizer)
    if mode:
        mode(optimizer)
    for step in range(4):
        optimizer.zero_grad()
        sum((p * torch.randn_like(p)).sum().real for p in params[: 5 - 3 * (step % 2)]).backward()
        optimizer.step()
        if step == 1:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    layers = monitor.layers()
    assert {name: x.steps for name, x in layers.items()} == {"0": 4, "1": 4, "3": 2}
    assert all(x.update_error == x.lost_updates == 0 < x.largest_step for x in layers.values())


@pytest.mark.parametrize("factored", [False, True])
def test_it_finds_the_same_errors_in_backward(factored):
    errors = []
    for mode in None, "backward":
        param = torch.nn.Parameter(torch.zeros(64, 301))
        optimizer = lowbit.AdamW([param], factored=factored, gradients=mode)
        monitor, generator = watch(optimizer), torch.Generator().manual_seed(0)
        for _ in range(3):
            (param * torch.randn(param.shape, generator=generator)).sum().backward()
            optimizer.step(), optimizer.zero_grad()
        errors.append(monitor.layers()["0"].update_error)
    assert errors[0] == errors[1] > 0


def test_loading_restarts_the_fp32_state_too():
    train(optimizer := lowbit.AdamW(weights((64, 301)), bits=32))
    early, monitor = copy.deepcopy(optimizer.state_dict()), watch(optimizer)
    train(optimizer)
    optimizer.load_state_dict(early)
    optimizer.add_param_group({"params": weights((5,))})
    monitor.reset()
    train(optimizer, steps=2)
    assert {k: (x.steps, x.drift) for k, x in monitor.layers().items()} == {
        "0": (2, 0),
        "unnamed 0": (2, 0),
    }


def test_monitor_counts_lost_updates_and_suggests_master_weights():
    param = nn.Parameter(torch.ones(256, 512, dtype=torch.bfloat16))
    optimizer = lowbit.AdamW([param], lr=1e-5)
    monitor = watch(optimizer)
    train(optimizer, steps=30)
    assert monitor.layers()["0"].lost_updates > 0.95
    assert monitor.suggestions() == {"0": {"master_bits": 24}}


@pytest.mark.parametrize("mode", [None, lowbit.quantize_gradients])
@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_one_non_finite_element_is_counted_though_no_sample_has_it(mode, bad):
    params = weights((256, 512), (256, 512))
    optimizer = lowbit.AdamW(params)
    monitor = watch(optimizer)
    if mode:
        mode(optimizer)
    for step in range(5):
        for param in params:
            param.grad = torch.randn_like(param)
        params[1].grad[7, 7] = bad if step in (1, 3) else 0
        optimizer.step()
    assert [x.nonfinite_gradients for x in monitor.layers().values()] == [0, 2]
    assert all(map(math.isfinite, monitor.metrics().values()))


def language_model(steps=60, damage=None, **options):
    from lowbit.cli.text import built_in_text
    from lowbit.cli.transformer import Transformer, sample_windows

    torch.manual_seed(0)
    model, text = Transformer(256, 128, 1), torch.tensor(list(built_in_text()[:100_000]))
    named = dict(model.named_parameters())
    groups = [
        {"params": [named.pop("layers.0.up.weight")], **(damage or {})},
        {"params": named.values()},
    ]
    optimizer, generator = lowbit.AdamW(groups, **options), torch.Generator()
    with lowbit.Monitor(optimizer, model) as monitor:
        for _ in range(steps):
            optimizer.zero_grad()
            model(sample_windows(text, 4, generator)).backward()
            optimizer.step()
    return monitor


@needs_llvm
@pytest.mark.parametrize("bits", [8, 4])
def test_monitor_is_quiet_on_a_healthy_run(bits):
    assert language_model(bits=bits).suggestions() == {}


@needs_llvm
@pytest.mark.parametrize(
    "damage",
    slow_after(
        1,
        [
            {"bits": 4, "scheme": "linear", "rounding": "nearest"},
            {"bits": 4, "scheme": "dynamic", "block_size": "tensor"},
            {"bits": 4, "scheme": "affine", "block_size": 4096},
        ],
    ),
    ids=str,
)
def test_monitor_singles_out_a_damaged_layer_and_its_suggestion_mends_it(damage):
    [(name, remedy)] = language_model(damage=damage).suggestions().items()
    assert name == "layers.0.up.weight"
    assert language_model(damage=damage | remedy).suggestions() == {}


def test_the_verdicts_line_can_be_pasted_and_mends_the_layer():
    def monitored(model, groups, steps):
        monitor = lowbit.Monitor(optimizer := lowbit.AdamW(groups), model)
        train(optimizer, steps=steps)
        return str(monitor).splitlines()

    name = 'it\'s "hurt"'
    model = torch.nn.ParameterDict(
        dict(zip([name, "sound"], weights((64, 512), (64, 512)), strict=True))
    )
    model[name].data = model[name].data.bfloat16() * 1000
    assert monitored(model, model.parameters(), steps=3)[-1].startswith("No verdict yet")
    *_, words, line = monitored(model, model.parameters(), steps=40)
    assert words.startswith(f"Rounding hurts {name}.")
    groups = eval(line, {"lowbit": lowbit, "model": model})
    assert [group.get("master_bits") for group in groups] == [24, None]
    assert monitored(model, groups, steps=40)[-1].startswith("Fine")


def test_a_monitors_memory_is_under_a_hundredth_of_fp32_state():
    for make, slots in ((lowbit.AdamW, 2), (lowbit.Lion, 1)):
        optimizer = make(params := weights((512, 512), (512, 2048), (512,), (2048,)))
        monitor = watch(optimizer)
        train(optimizer, steps=1)
        assert 0 < monitor.nbytes < 0.01 * slots * sum(param.nbytes for param in params)


def test_the_table_the_plot_and_the_metrics_keep_names_as_text(tmp_path):
    pytest.importorskip("matplotlib")
    model = nn.ParameterDict({"$\\nothing{$\x1b[2J": weights((64, 128))[0]})
    optimizer = lowbit.AdamW(model.parameters())
    monitor = lowbit.Monitor(optimizer, model)
    assert (str(monitor), monitor.metrics()) == ("No parameter has stepped yet.", {})
    train(optimizer)
    assert str(monitor).splitlines()[2].startswith("$\\nothing{$\\x1b[2J ")
    assert len(monitor.metrics()) == 5
    monitor.plot(tmp_path / "layers.png")
    assert (tmp_path / "layers.png").read_bytes().startswith(b"\x89PNG")


def test_one_monitor_at_a_time_on_a_lowbit_optimizer():
    optimizer = lowbit.AdamW(weights((4,)))
    with watch(optimizer) as monitor:
        train(optimizer, copy.deepcopy(optimizer), steps=2)
        with pytest.raises(RuntimeError, match="has a Monitor already"):
            watch(optimizer)
    train(optimizer)
    assert monitor.layers()["0"].steps == 2
    with pytest.raises(TypeError, match="takes a lowbit optimizer"):
        watch(torch.optim.AdamW(params_of(optimizer)))
