"""Options, and what torch and the frameworks around it expect of an optimizer."""

import copy
import pickle

import pytest
import torch
from table import (
    BASIC,
    EVERY_BACKEND,
    assert_identical,
    error,
    is_quantized,
    over,
    params_of,
    raw_snapshot,
    ready,
    snapshot,
    train,
    twins,
    weights,
)

import lowbit
from lowbit.backends import _build

one_of_each = over(formats=["auto8"], backends=["torch"])


@one_of_each
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"bits": 7}, "one of 2, 4, 8, 16, 32, not 7"),
        ({"bits": "8"}, "one of 2, 4, 8, 16, 32, not '8'"),
        ({"block_size": 100}, "one of None, 32, 64, .*4096, 'tensor', not 100"),
        ({"scheme": "nf4"}, "one of 'auto', 'dynamic'"),
        ({"scheme": "dynamic", "bits": 16}, "one of 4, 8, 32"),
        ({"rounding": "up"}, "'nearest', 'stochastic'"),
        ({"min_size": -1}, "min_size must be an int of at least 0"),
        ({"seed": None}, "seed must be an int"),
        ({"master_bits": 16}, "one of None, 24, 32, not 16"),
        ({"lr": -1e-3}, "lr must be a number of at least 0"),
        ({"lr": float("nan")}, "lr must be a number"),
        ({"lr": "1e-3"}, "lr must be a number"),
        ({"lr": torch.ones(2)}, "lr must be a number"),
        ({"weight_decay": -1}, "weight_decay must be"),
    ],
    ids=str,
)
def test_bad_options_are_refused(setup, bad, message):
    with pytest.raises(ValueError, match=message):
        setup.ours(weights((4, 4)), **bad)
    optimizer = setup.ours(weights((4, 4)))
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": weights((4, 4)), **bad})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(
    ("make", "bad", "message"),
    [
        (lowbit.Adam, {"betas": (0.9, 1.0)}, r"betas\[1\].*below 1"),
        (lowbit.Adam, {"betas": 0.9}, "pair"),
        (lowbit.Adam, {"eps": -1}, "eps"),
        *[
            (make, {"differentiable": True}, "differentiable=True is not supported")
            for make in (lowbit.Adam, lowbit.SGD, lowbit.RMSprop, lowbit.Adagrad)
        ],
        (lowbit.Adam, {"capturable": True}, "capturable=True is not supported"),
        (lowbit.Adam, {"backend": "cuda"}, "one of 'auto', 'cpu', 'triton'"),
        (lowbit.AdamW, {"decoupled_weight_decay": False}, "belongs to Adam"),
        (lowbit.SGD, {"nesterov": True}, "needs a momentum"),
        (lowbit.SGD, {"momentum": -0.1}, "momentum"),
        (lowbit.SGD, {"max_grad_norm": 0}, "max_grad_norm must be a number above 0"),
        (lowbit.RMSprop, {"alpha": 1.5}, "alpha must be a number from 0 to 1"),
        (lowbit.RMSprop, {"capturable": True}, "capturable=True is not supported"),
        (lowbit.Adagrad, {"initial_accumulator_value": -1}, "initial_accumulator_value"),
        (lowbit.Lion, {"betas": (0.9, 0.99, 0.999)}, "pair"),
        (lowbit.AdEMAMix, {"betas": (0.9, 0.999)}, "3 numbers"),
        (lowbit.AdEMAMix, {"t_beta3": -5}, "t_beta3"),
        (lowbit.LAMB, {"eps": -1}, "eps"),
        (lowbit.LARS, {"lr": 1, "trust_coefficient": "big"}, "trust_coefficient"),
        (lowbit.Muon, {"adjust_lr_fn": "spectral"}, "'original', 'match_rms_adamw'"),
        (lowbit.Muon, {"ns_steps": 100}, "from 0 to 99"),
        (lowbit.Muon, {"ns_coefficients": (1, 2)}, "3 numbers"),
    ],
)
def test_bad_hyperparameters_are_refused(make, bad, message):
    with pytest.raises(ValueError, match=message):
        make(weights((4, 4)), **bad)


@one_of_each
@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("optim_bits", "bits"),
        ("bit", "bits"),
        ("num_bits", "bits"),
        ("blocksize", "block_size"),
        ("Scheme", "scheme"),
        ("master_weight_bits", "master_bits"),
        ("max_norm", "max_grad_norm"),
    ],
)
def test_near_misses_name_the_right_key(setup, key, meant):
    with pytest.warns(UserWarning, match=f"{key!r}.*did you mean {meant!r}"):
        setup.ours([{"params": weights((4, 4)), key: 32}])
    with pytest.raises(TypeError, match=f"{key!r}.*did you mean {meant!r}"):
        setup.ours(weights((4, 4)), **{key: 32})


def test_a_long_memory_at_4_bits_gets_a_warning():
    with pytest.warns(UserWarning, match="momentum=0.99, a 4-bit"):
        lowbit.SGD(weights((4, 4)), momentum=0.99, bits=4)
    with pytest.warns(UserWarning, match=r"betas\[0\]=0.98, a 4-bit"):
        lowbit.Adam([{"params": weights((4, 4)), "bits": 4}], betas=(0.98, 0.999))
    lowbit.SGD(weights((4, 4)), momentum=0.99)


def test_betas_that_unbound_the_ratio_get_a_warning():
    with pytest.warns(UserWarning, match="use scheme='dynamic' or bits=32"):
        lowbit.AdamW([{"params": weights((4, 4)), "betas": (0.99, 0.95)}])
    lowbit.AdamW(weights((4, 4)), betas=(0.99, 0.95), scheme="dynamic")
    lowbit.AdamW(weights((4, 4)), betas=(0.95, 0.95))


@one_of_each
def test_other_group_keys_pass_quietly(setup):
    extras = {"name": "head", "initial_lr": 1.0, "min_lr": 0.0, "lr_scale": 2, "max_momentum": 1}
    optimizer = setup.ours([{"params": weights((4, 4)), **extras}])
    assert extras.items() <= optimizer.state_dict()["param_groups"][0].items()


@one_of_each
def test_backend_is_not_a_group_option(setup):
    with pytest.raises(ValueError, match="whole optimizer"):
        setup.ours([{"params": weights((4, 4)), "backend": "auto"}])
    optimizer = setup.ours(weights((4, 4)))
    optimizer.param_groups[0]["backend"] = "auto"
    with pytest.raises(ValueError, match="whole optimizer"):
        train(optimizer)


@over(formats=["auto8"])
def test_each_group_has_its_own_format(setup):
    groups = [{"bits": 32}, {}, {"scheme": "dynamic", "block_size": 64}, {"bits": 16, "seed": 3}]
    together = weights(*[setup.quantizable((16, 512))] * 4)
    for i, options in enumerate(groups):
        mixed, alike = twins(together), twins(together)
        a = setup.ours([{"params": [p], **o} for p, o in zip(mixed, groups, strict=True)])
        b = setup.ours(alike, **options)
        train(a, b, steps=2)
        assert_identical((mixed[i], a.state[mixed[i]]), (alike[i], b.state[alike[i]]))


@over()
def test_changing_a_groups_format_converts_its_state(setup):
    [a] = weights(setup.quantizable((16, 500)))
    [b], [start] = twins([a]), twins([a])
    ours, theirs = setup.ours([a]), setup.torchs([b])
    changes = [{}, {"bits": 32}, {"bits": 8, "scheme": "dynamic"}, {"block_size": 32}]
    for change in [*changes, {"scheme": "auto", "bits": 16}, {"min_size": 10**6}]:
        ours.param_groups[0].update(change)
        train(ours, theirs, steps=4)
        fresh = setup.ours([{**ours.param_groups[0], "params": twins([a])}])
        train(fresh, steps=1)
        assert ours.state[a].keys() == fresh.state_dict()["state"][0].keys()
    assert error(a, b, start) < (0.15 if setup.bits == 4 else max(setup.tolerance, 0.05))


@one_of_each
def test_a_bad_change_of_format_changes_nothing(setup):
    optimizer = setup.ours([{"params": [p]} for p in weights((16, 512), (16, 512))])
    train(optimizer)
    optimizer.param_groups[1]["bits"] = 7
    before = raw_snapshot(optimizer)
    for action in (optimizer.step, optimizer.state_dict):
        with pytest.raises(ValueError, match="bits must be"):
            action()
    assert_identical(raw_snapshot(optimizer), before)


@over()
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_continue_bit_exactly(setup, clone):
    optimizer = setup.ours(weights((16, 500), (1, 7), dtype=torch.bfloat16), seed=5)
    train(optimizer, steps=2)
    copied = clone(optimizer)
    train(optimizer, copied, steps=2)
    assert_identical(snapshot(copied), snapshot(optimizer))


@over()
def test_rebuilding_from_class_and_defaults(setup):
    optimizer = setup.ours(weights((16, 512)), seed=9, lr=0.02)
    rebuilt = ready(type(optimizer)(twins(params_of(optimizer)), **setup.arguments_of(optimizer)))
    assert not optimizer.state, "state is allocated lazily"
    train(optimizer, rebuilt, steps=2)
    assert_identical(snapshot(rebuilt), snapshot(optimizer))


@over()
def test_swapped_parameters_and_rebound_storage(setup):
    steady, moving = setup.ours(weights((16, 512))), setup.ours(weights((3, 3)))
    moving.param_groups[0]["params"] = [param] = twins(params_of(steady))
    train(steady, moving, steps=2)
    old = [param.data, *filter(torch.is_tensor, moving.state[param].values())]
    frozen = copy.deepcopy(old)
    param.data, moving.state[param] = param.data.clone(), copy.deepcopy(moving.state[param])
    train(steady, moving, steps=2)
    assert_identical(snapshot(moving), snapshot(steady))
    assert_identical(old, frozen)


@over()
def test_state_written_by_a_wrapper_is_used(setup):
    """ZeroRedundancyOptimizer renumbers parameters, and loads by writing into `state`."""
    params = weights((1, 5), (16, 512), dtype=torch.bfloat16)
    whole = setup.ours(params)
    train(whole, steps=2)
    [param] = twins(params[1:])
    shard = setup.ours([param])
    shard.state[param] = copy.deepcopy(whole.state_dict()["state"][1])
    if setup.row.keeps_state_in_groups:
        shard.param_groups[0].update(whole.param_groups[0], params=[param])
        params[0].grad = None  # or it would count towards the totals
    param.grad = params[1].grad
    whole.step()
    shard.step()
    assert_identical((param, shard.state[param]), (params[1], whole.state[params[1]]))


@over()
def test_state_spoiled_in_place_never_reaches_a_kernel(setup):
    [param] = weights((16, 512))
    optimizer = setup.ours([param])
    train(optimizer, steps=1)
    key = list(optimizer.state[param])[4]
    optimizer.state[param][key] = optimizer.state[param][key][:8]
    with pytest.raises(ValueError, match=f"{key}.* has shape"):
        optimizer.step()


@over(backends=EVERY_BACKEND)
def test_autograd_sees_the_write(setup):
    [param] = weights((16, 512))
    loss = param.square().sum()
    train(setup.ours([param]), steps=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@over(backends=EVERY_BACKEND)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_step_at_lr_zero_leaves_weights_identical(setup, dtype):
    """Distributed checkpointing makes state with such a step."""
    [param] = weights((16, 512), dtype=dtype)
    param.data[0, :4] = torch.tensor([0.0, -0.0, 1e-7, 6e4])
    [before], param.grad = twins([param]), torch.zeros_like(param)
    setup.ours([param], lr=0.0, weight_decay=0.1).step()
    assert_identical(param, before)


@over()
def test_schedulers_and_shapes_compile_nothing_new(setup):
    [a] = weights((16, 512))
    [b], [start] = twins([a]), twins([a])
    both = [make([p], weight_decay=0.1) for make, p in ((setup.ours, a), (setup.torchs, b))]
    top, moving = 10 * both[0].defaults["lr"], bool({"betas", "momentum"} & both[1].defaults.keys())
    cycles = [torch.optim.lr_scheduler.OneCycleLR(o, top, 12, cycle_momentum=moving) for o in both]
    train(*both, steps=1)
    compiled = _build.cache_info().currsize
    for _ in range(10):
        for cycle in cycles:
            cycle.step()
        train(*both, steps=1)
    assert error(a, b, start) < setup.tolerance
    train(setup.ours(weights((231, 391)), lr=torch.tensor(0.5), weight_decay=0.3), steps=1)
    assert _build.cache_info().currsize == compiled


@over(formats=["auto8"])
def test_grad_scaler_unscales_and_skips(setup):
    [a] = weights((16, 512))
    [b] = twins([a])
    scaled, plain = setup.ours([a], fused=True), setup.ours([b])
    assert not hasattr(scaled, "_step_supports_amp_scaling")
    scaler = torch.amp.GradScaler(a.device.type)
    for factor in (1.0, float("inf"), 2.0):
        scaled.zero_grad()
        scaler.scale(a.sum() * factor).backward()
        scaler.step(scaled)
        scaler.update()
    for factor in (1.0, 2.0):
        b.grad = torch.full_like(b, factor)
        plain.step()
    assert_identical(a, b)


@over(formats=["auto8"])
def test_closure_and_hooks(setup):
    [param] = weights((16, 512))
    optimizer, calls = setup.ours([param]), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))

    def closure():
        param.sum().backward()
        calls.append("closure")
        return 1.5

    assert optimizer.step(closure) == 1.5
    assert calls == ["pre", "closure", "post"]
    assert is_quantized(optimizer, param) == setup.quantizes_matrices


@over(BASIC, formats=["auto8"])
def test_noise_depends_on_seed_and_parameter_but_not_on_torchs_generator(setup):
    def run(seed):
        params = [torch.nn.Parameter(torch.ones(16, 512, dtype=torch.bfloat16)) for _ in range(2)]
        for param in params:
            param.grad = torch.ones_like(param)
        setup.ours(params, seed=seed, lr=1e-3).step()
        return params

    generator = torch.get_rng_state()
    first, again, other = run(0), run(0), run(1)
    assert torch.equal(generator, torch.get_rng_state())
    assert_identical(first, again)
    assert not torch.equal(first[0], first[1])
    assert not torch.equal(first[0], other[0])
