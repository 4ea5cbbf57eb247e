"""Choosing a back end, launching on it, and failing in a way that users can act on."""

import copy
import importlib

import pytest
import torch
from table import (
    EVERY_COMPILED,
    EVERY_FORMAT,
    NATIVE,
    OPTIMIZERS,
    assert_identical,
    lacking,
    over,
    params_of,
    snapshot,
    train,
    twins,
    weights,
)

import lowbit
from lowbit import backends
from lowbit.backends import table as tables
from lowbit.backends.jobs import Job
from lowbit.ir.expr import Buffer, Graph, Level, block_max, element_index, fma, load
from lowbit.ir.layout import Layout

#: Only these can step on the meta device. Totals are read on the host.
NEVER_READING_BACK = lacking(coupled_by="totals")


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


@over(NEVER_READING_BACK, EVERY_FORMAT, ["auto"])
def test_no_format_reads_a_value_back_from_its_device(setup):
    with torch.device("meta"):
        optimizer = setup.ours(weights((16, 512)))
        train(optimizer, steps=1)
    assert [state["step"] for state in optimizer.state.values()] == [1]


@over(OPTIMIZERS, ["auto8"], ["auto"])
def test_a_tensor_as_lr_stays_on_its_device_unless_the_groups_hold_state(setup):
    with torch.device("meta"):
        optimizer = setup.ours(weights((16, 512)))
        optimizer.param_groups[0]["lr"] = torch.tensor(1e-3)
        if setup.row.keeps_state_in_groups:
            with pytest.raises(RuntimeError, match="meta tensors"):
                train(optimizer, steps=1)
        else:
            train(optimizer, steps=2)
            assert [state["step"] for state in optimizer.state.values()] == [2]


@over(NEVER_READING_BACK, ["auto8"], NATIVE)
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
    kernel = backends.kernel_for(graph, tensors[0].device, backend, 4100)
    lay_out = tables.Table.__init__

    def last_task(table, graph, regions, block_size, task_blocks, header_size=0, **others):
        lay_out(table, graph, regions, block_size, task_blocks, header_size, **others)
        table.blank[header_size + tables.Field.FIRST_TASK] = (1 - table.tasks) % 2**64
        table.blank[header_size + tables.Field.STOP_TASK] = table.tasks = table.stop_tasks[0] = 1

    monkeypatch.setattr(tables.Table, "__init__", last_task)
    kernel.run([Job(dict(zip(("codes", "tops"), tensors, strict=True)), layout)])
    assert layout.size > 2**32
    assert tensors[0][-1, -1] == layout.size % 256
    assert tensors[1][-1, -1] == (layout.size - 1) % 2**32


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

    def build_faulty(graph, *others):
        kernel = build(graph, *others)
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
