"""The back ends agree, and fail in a way that users can act on."""

import copy
import functools
import importlib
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
    NATIVE,
    OPTIMIZERS,
    assert_identical,
    codes_of,
    over,
    params_of,
    snapshot,
    train,
    twins,
    values,
    weights,
)

import lowbit
from lowbit import backends
from lowbit.backends import table as tables
from lowbit.backends.base import Job
from lowbit.expr import Buffer, Graph, Level, block_max, element_index, fma, load
from lowbit.layout import Layout
from lowbit.optim.plan import Planner

OTHERS = [name for name in OPTIMIZERS if name not in BASIC]
SHAPES = [(7, 512), (301, 16), (67, 101), (3, 2049), (9, 7, 5, 3), (500, 1), (4099,), (5,)]


def assert_within_a_level(ours, theirs):
    """Codes, scales and bounds each differ by at most one step, and very few of them at all."""
    assert ours.keys() == theirs.keys()
    for key, a in ours.items():
        b = theirs[key]
        if ":" not in key:
            torch.testing.assert_close(a, b, rtol=1e-5, atol=1e-6, equal_nan=True)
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
        elif a.is_floating_point():
            # An fp32 scale is one of the values, and carries its cancellation.
            rtol, atol = (1e-5, 1e-7) if a.itemsize == 4 else (2**-7, 0)
            torch.testing.assert_close(a, b, rtol=rtol, atol=atol)


@over(BASIC, EVERY_FORMAT, EVERY_COMPILED, fully=True)
def test_one_step_from_the_same_state_agrees_with_the_torch_backend(setup):
    assert_one_step_agrees(setup, torch.float32)


@over(BASIC, ["auto8", "auto4", "dynamic", "fp32"], EVERY_COMPILED)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_so_does_one_of_half_precision_weights(setup, dtype):
    assert_one_step_agrees(setup, dtype)


@over(OTHERS, ["auto8", "auto4", "auto16", "fp32"], EVERY_COMPILED, fully=True)
def test_so_does_one_of_every_other_optimizer(setup):
    # With no iterations, since in bf16 they would magnify a last bit to 1%.
    extra = {"ns_steps": 0, "lr": 1e-5} if setup.optimizer == "muon" else {}
    assert_one_step_agrees(setup, torch.float32, [(31, 301)], **extra)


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
    train(compiled, eager, steps=1)
    dense = [optimizer.dense_state_dict()["state"] for optimizer in (compiled, eager)]
    for i, (a, b) in enumerate(zip(params_of(compiled), params_of(eager), strict=True)):
        ulp = torch.finfo(dtype).eps
        torch.testing.assert_close(a, b, rtol=2 * ulp, atol=1e-7)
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
    torch.testing.assert_close(a, b, equal_nan=True)
    for state in (compiled.state[a], eager.state[b]):
        for key in [key for key in state if "ratio" in key and key.endswith("codes")]:
            state[key][[0, 1, 2, 3], -1] = state[key][5] = 0  # these are arbitrary
    assert_within_a_level(compiled.state[a], eager.state[b])


def test_other_devices_take_the_torch_backend():
    param = torch.nn.Parameter(torch.empty(16, 500, device="meta"))
    param.grad = torch.empty_like(param)
    optimizer = lowbit.AdamW([param], lr=1e-3)
    optimizer.param_groups[0]["lr"] = torch.tensor(1e-3, device="meta")  # it cannot be read back
    optimizer.step()
    assert optimizer.state[param]["exp_avg:ratio8:128:codes"].is_meta
    for backend in EVERY_COMPILED:
        with pytest.raises(RuntimeError, match="is on meta"):
            lowbit.AdamW([param], backend=backend).step()


@over(formats=EVERY_FORMAT, backends=["auto"])
def test_no_format_reads_a_value_back_from_its_device(setup):
    with torch.device("meta"):
        optimizer = setup.ours(weights((16, 512)))
        train(optimizer, steps=1)
    assert [state["step"] for state in optimizer.state.values()] == [1]


@over(formats=["auto8"], backends=NATIVE)
def test_one_optimizer_spans_devices(setup):
    [here] = weights((16, 512))
    [alone], elsewhere = twins([here]), torch.nn.Parameter(torch.empty(16, 512, device="meta"))
    mixed, single = (
        setup.ours([here, elsewhere], backend="auto"),
        setup.ours([alone], backend="auto"),
    )
    for param in (here, elsewhere, alone):
        param.grad = torch.ones_like(param)
    mixed.step()
    single.step()
    assert_identical(here, alone)
    assert all(v.is_meta for key, v in mixed.state[elsewhere].items() if ":" in key)


@over(formats=["auto8", "fp32"], backends=EVERY_COMPILED)
def test_scalars_that_are_tensors_reach_the_kernel(setup, monkeypatch):
    """As those on a GPU do, with a different step count for each parameter."""
    plain = setup.ours(weights((16, 512), (16, 512)), lr=0.25, weight_decay=0.5)
    params_of(plain)[0].grad = torch.ones(16, 512)
    plain.step()
    held = copy.deepcopy(plain)
    scalars = held.scalars

    def as_tensors(*args):
        return {name: torch.tensor([x], dtype=torch.float64) for name, x in scalars(*args).items()}

    monkeypatch.setattr(held, "scalars", as_tensors)
    train(plain, held, steps=1)
    assert_identical(snapshot(held), snapshot(plain))


@pytest.mark.parametrize("backend", EVERY_COMPILED)
def test_offsets_beyond_32_bits(backend, monkeypatch):
    """Only the last task runs, so nearly all of the memory is never touched."""
    codes, tops = Buffer("codes", torch.uint8), Buffer("tops", torch.int32, Level.BLOCK)
    index = element_index()
    graph = Graph({codes: (load(codes) + index) & 255, tops: block_max(index)}, 4096)
    layout = Layout((2**20 + 5,), (4100,))
    tensors = [torch.empty(layout.shape_of(b.span(4096)), dtype=b.dtype) for b in (codes, tops)]
    tensors[0][-1] = 1
    kernel, outline = backends.kernel_for(graph, tensors[0].device, backend, 4100), tables.outline

    def last_task(graph, jobs, block_size, task_blocks, header_size=0):
        whole = outline(graph, jobs, block_size, task_blocks, header_size)
        whole.words[header_size + tables.Field.FIRST_TASK] = 1 - whole.tasks
        whole.words[header_size + tables.Field.STOP_TASK] = 1
        return whole._replace(tasks=1)

    monkeypatch.setattr(tables, "outline", last_task)
    kernel.run([Job(tensors, layout, {}, 0)])
    assert layout.size > 2**32
    assert tensors[0][-1, -1] == layout.size % 256
    assert tensors[1][-1, -1] == (layout.size - 1) % 2**32


@pytest.fixture
def fresh_kernels(monkeypatch):
    monkeypatch.setattr(backends, "_build", functools.cache(backends._build.__wrapped__))
    monkeypatch.setattr(backends, "_warned_about", set())
    monkeypatch.setattr("lowbit.optim.preparation.planner_for", functools.cache(Planner))


def crash(graph, jobs):
    raise OSError("no driver")


def damage(position, change):
    def fault(graph, jobs):
        tensor = jobs[-1].tensors[graph.written[position]]
        change(tensor.as_strided((len(tensor) + 1,), (1,)))

    return fault


@pytest.mark.parametrize("backend", EVERY_COMPILED)
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (crash, "no driver"),
        (damage(0, lambda t: t[-2].add_(1e-3)), "self-check failed: 1 of .*'weight'"),
        (damage(0, lambda t: t[-1].add_(1)), "self-check failed: 1 of .*'weight'"),  # past the end
        (damage(1, lambda t: t[7].add_(3)), "self-check failed: 1 of .*codes"),
        (damage(-1, lambda t: t[0].add_(1)), "self-check failed: 1 of .*grids"),
    ],
)
def test_a_faulty_kernel_never_sees_a_weight(backend, fault, cause, fresh_kernels, monkeypatch):
    module = importlib.import_module(f"lowbit.backends.{backend}")
    build = module.build

    def build_faulty(graph, device, width):
        kernel = build(graph, device, width)
        launch = kernel.launch
        kernel.launch = lambda jobs: (launch(jobs), fault(graph, jobs))
        return kernel

    monkeypatch.setattr(module, "build", build_faulty)
    params = weights((16, 512), (300, 16))
    monkeypatch.setitem(backends.COMPILED, params[0].device.type, backend)
    named, before = lowbit.AdamW(params, backend=backend), twins(params)
    with pytest.raises(RuntimeError, match=f"'{backend}' back end is not available.*{cause}"):
        train(named, steps=1)
    assert_identical(params, before)
    with pytest.warns(UserWarning, match=cause) as caught:
        train(lowbit.AdamW(params), lowbit.AdamW(before, backend="torch"), steps=2)
    assert len(caught) == 1
    assert_identical(params, before)


@pytest.mark.parametrize("backend", EVERY_COMPILED)
def test_the_self_check_passes_a_rule_that_magnifies_last_bits(backend, fresh_kernels):
    x = load(Buffer("x", torch.float32)) / 3.0
    error = fma(x, x, -(x * x)) + (abs(x).sqrt() * abs(x).sqrt() - abs(x))
    graph = Graph({Buffer("y", torch.float32): error * 1e9})
    assert backends.kernel_for(graph, torch.get_default_device(), backend, 128).graph is graph


@over(["adamw", "lamb"], formats=["auto8"], backends=EVERY_COMPILED)
@pytest.mark.filterwarnings("ignore:.*(non-leaf|Dynamo|Profiler)")
def test_a_step_inside_torch_compile(setup):
    torch.compiler.reset()
    models = [torch.nn.Linear(128, 32)]
    models.append(copy.deepcopy(models[0]))
    optimizers = [setup.ours(model.parameters()) for model in models]

    def iteration(model, optimizer, batch):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.param_groups[0]["lr"] *= 0.5
        optimizer.step()

    compiled = torch.compile(iteration, backend="aot_eager")
    for batch in torch.randn(3, 8, 128):
        iteration(models[0], optimizers[0], batch)
        compiled(models[1], optimizers[1], batch)
    torch.testing.assert_close(params_of(optimizers[1]), params_of(optimizers[0]))
    optimizers[1].load_state_dict(optimizers[1].state_dict())
