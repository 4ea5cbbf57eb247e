"""Every kind of parameter and gradient that torch's optimizers take."""

import pytest
import torch
from table import (
    ANY_SHAPE,
    DEVICE,
    EVERY_BACKEND,
    NATIVE,
    UNCOMPENSATED,
    assert_identical,
    error,
    having,
    is_quantized,
    lacking,
    over,
    raw_snapshot,
    state_error,
    train,
    twins,
    weights,
)
from torch.testing._internal.two_tensor import TwoTensor

from lowbit.backends.base import Kernel
from lowbit.memory import state_bytes

VIEWS = {
    "transposed": lambda flat: flat[: 300 * 70].view(300, 70).t(),
    "sliced": lambda flat: flat[: 70 * 600].view(70, 600)[3:, 1::2],
    "channels_last": lambda flat: flat[: 40 * 9 * 33].view(40, 3, 3, 33).permute(0, 3, 1, 2),
    "offset": lambda flat: flat[3 : 3 + 70 * 300].view(70, 300),
    "long_strided_row": lambda flat: flat[1::2],
}


@pytest.fixture
def small_pieces(monkeypatch):
    """Make tensors of a test's size go through the code that cuts up large ones."""
    monkeypatch.setattr(Kernel, "piece_size", 4096)


@over(ANY_SHAPE)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_are_updated_in_place_like_plain_tensors(setup, view, small_pieces):
    flat = torch.randn(45001)
    expected = flat.clone()
    param = torch.nn.Parameter(view(flat))
    plain = torch.nn.Parameter(param.detach().contiguous().clone())
    strides, pointer = param.stride(), param.data_ptr()
    train(setup.ours([param], min_size=64), setup.ours([plain], min_size=64), steps=2)
    view(expected).copy_(plain.detach())
    assert_identical(flat, expected)  # which also says that nothing around the view moved
    assert (param.stride(), param.data_ptr()) == (strides, pointer)


@over()
@pytest.mark.parametrize("kind", ["transposed", "row", "scalar", "negated"])
def test_gradients_with_any_strides(setup, kind, small_pieces):
    grad = {
        "transposed": torch.randn(300, 70).t(),
        "row": torch.randn(300).expand(70, 300),
        "scalar": torch.randn(()).expand(70, 300),
        "negated": torch._neg_view(torch.randn(70, 300)),
    }[kind]
    [param] = weights((70, 300))
    [plain] = twins([param])
    param.grad, plain.grad = grad, grad.resolve_neg().contiguous().clone()
    for p in (param, plain):
        setup.ours([p], maximize=True, weight_decay=0.1).step()
    assert_identical(param, plain)
    assert param.grad is grad
    assert torch.equal(grad, plain.grad)


@over(ANY_SHAPE, formats=[name for name in UNCOMPENSATED if name != "fp32"])
@pytest.mark.parametrize("shape", [(1001, 101), (2048, 16), (64, 33, 3, 3), (70001,)], ids=str)
def test_any_size_is_quantized(setup, shape):
    [param] = weights(shape)
    [theirs], [start] = twins([param]), twins([param])
    ours, torchs = setup.ours([param]), setup.torchs([theirs])
    train(ours, torchs, steps=3)
    sizes = [4 * torch.as_tensor(x).numel() for x in torchs.state[theirs].values()]
    # Means stay in fp32, and a slot that always has 16 bits takes twice the room of another.
    kept = sum(size for size in sizes if size < param.nbytes)
    kept += setup.row.fine_slots * param.numel()
    per_element = sum(size for size in sizes if size == param.nbytes)
    share = 0.56 if setup.format == "auto16" else 0.32
    assert state_bytes(ours) < kept + per_element * share + 64  # that for counters and shapes
    assert error(param, theirs, start) < setup.tolerance


@over(ANY_SHAPE, formats=["auto8"])
def test_min_size(setup):
    params = weights((63, 65), (64, 64), (65535,), (65536,))
    optimizer = setup.ours(params)
    train(optimizer, steps=1)
    expected = [False, setup.quantizes_matrices, False, True]
    assert [is_quantized(optimizer, p) for p in params] == expected


@over(ANY_SHAPE, formats=UNCOMPENSATED, backends=EVERY_BACKEND)
@pytest.mark.parametrize("min_size", [0, 4096])
def test_empty_scalar_frozen_and_idle_parameters(setup, min_size):
    ours = weights((0,), (5, 0), (0, 5000), (), (1, 1), (8, 600), (8, 600))
    ours[-1].requires_grad_(False)
    theirs, start = twins(ours), twins(ours)
    optimizers = setup.ours(ours, min_size=min_size), setup.torchs(theirs)
    for step in range(6):
        for a, b in zip(ours[:-1], theirs, strict=False):
            a.grad = torch.randn_like(a) + 2
            b.grad = a.grad if b.numel() else None  # torch's Adafactor would divide by zero
        if step % 3 == 0:
            ours[-2].grad = theirs[-2].grad = None
        for optimizer in optimizers:
            optimizer.step()
    for i in (3, 4, 5):
        assert error(ours[i], theirs[i], start[i]) < setup.tolerance
    assert_identical(ours[-1], start[-1])
    assert ours[-1] not in optimizers[0].state
    optimizers[0].load_state_dict(optimizers[0].state_dict())


# Prodigy's original updates the moments for both listings before it moves the weight for either.
@over(lacking(ANY_SHAPE, coupled_by="totals"), UNCOMPENSATED)
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_weight_that_is_listed_twice_steps_twice(setup):
    [a] = weights((300, 512))
    [b], [start] = twins([a]), twins([a])
    ours, theirs = setup.ours([a, a]), setup.torchs([b, b])
    if setup.row.state_follows_weight:  # its original overwrites the gradient, so it needs two
        theirs.param_groups[0]["params"][0] = alias = torch.nn.Parameter(b.data)
        theirs.state[alias] = theirs.state[b]
        theirs.register_step_pre_hook(lambda *_: setattr(alias, "grad", b.grad.clone()))
    if setup.optimizer == "sgd":  # torch would start a twice-listed momentum twice
        for optimizer, param in ((ours, a), (theirs, b)):
            optimizer.state[param] = {"momentum_buffer": torch.zeros_like(param)}
    train(ours, theirs, steps=3)
    assert error(a, b, start) < setup.tolerance


@over(lacking(ANY_SHAPE, state_follows_weight=True), UNCOMPENSATED)
def test_weights_that_share_their_memory_each_step_it(setup):
    [a] = weights((300, 512))
    [b], [start] = twins([a]), twins([a])
    makers = (setup.ours, a), (setup.torchs, b)
    train(*(make([p, torch.nn.Parameter(p.data)]) for make, p in makers), steps=3)
    assert error(a, b, start) < setup.tolerance


@over(ANY_SHAPE, backends=EVERY_BACKEND)
def test_double_precision_stays_double(setup):
    assert_stays_double(setup, torch.float64)


@over(having(takes_complex=True), backends=EVERY_BACKEND)
def test_complex_double_precision_stays_double(setup):
    assert_stays_double(setup, torch.complex128)


@over(lacking(takes_complex=True), ["auto8"])
def test_an_optimizer_for_real_weights_refuses_complex_ones(setup):
    with pytest.raises(ValueError, match="is for real"):
        setup.ours(weights((16, 300), dtype=torch.complex64))


def assert_stays_double(setup, dtype):
    [a] = weights((16, 300), dtype=dtype)
    [b], [start] = twins([a]), twins([a])
    train(setup.ours([a], weight_decay=0.1), setup.torchs([b], weight_decay=0.1))
    assert error(a, b, start) < 1e-13


@over(having(takes_complex=True), formats=UNCOMPENSATED)
@pytest.mark.parametrize("shape", [(16, 300), (40000,), (700, 3), ()], ids=str)
def test_complex(setup, shape):
    [a] = weights(shape, dtype=torch.complex64)
    [b], [start] = twins([a]), twins([a])
    ours, theirs = setup.ours([a]), setup.torchs([b])
    train(ours, theirs, steps=3)
    ours.load_state_dict(ours.state_dict())
    b.grad, a.grad = a.grad.conj().resolve_conj(), a.grad.conj()
    ours.step()
    theirs.step()
    assert error(a, b, start) < setup.tolerance
    assert is_quantized(ours, a) == (setup.format != "fp32" and shape != ())
    for key, value in ours.dense_state_dict()["state"][0].items():
        assert state_error(value, theirs.state[b][key]) < setup.tolerance


@over(formats=UNCOMPENSATED)
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_gradients(setup):
    tables = [torch.nn.Embedding(100, 64, sparse=True) for _ in range(2)]
    tables[1].load_state_dict(tables[0].state_dict())
    [start] = twins([tables[0].weight])
    optimizers = [setup.ours(tables[0].parameters()), setup.torchs(tables[1].parameters())]
    if setup.optimizer not in ("sgd", "adagrad"):
        tables[0](torch.tensor([1])).sum().backward()
        with pytest.raises(RuntimeError, match="gradient is sparse"):
            optimizers[0].step()
        return
    for _ in range(5):
        rows = torch.randint(100, (40,))
        for table, optimizer in zip(tables, optimizers, strict=True):
            optimizer.zero_grad()
            (table(rows) * 30).square().sum().div(900).backward()
            optimizer.step()
    assert error(tables[0].weight, tables[1].weight, start) < max(setup.tolerance, 1e-4)
    optimizers[0].load_state_dict(optimizers[1].state_dict())  # torch's momentum is sparse too


@over(formats=["auto8", "fp32"])
def test_autograds_zero_gradient_without_memory(setup):
    [a] = weights((64, 128))
    [b] = twins([a])
    torch.sgn(a).sum().backward()
    b.grad = torch.zeros_like(b)
    for param in (a, b):
        setup.ours([param], weight_decay=0.5).step()
    assert_identical(a, b)


@over(formats=["auto8"], backends=NATIVE)
def test_freed_memory_is_an_error(setup):
    [param] = weights((16, 512))
    optimizer = setup.ours([param])
    train(optimizer, steps=1)
    for tensor in (list(optimizer.state[param].values())[4], param.grad):
        tensor.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="memory"):
            optimizer.step()


@over(lacking(scales_by_weight=True))
def test_infinite_weights_stay_as_masks(setup):
    [param] = weights((16, 512))
    param.data[:, 7] = -torch.inf
    train(setup.ours([param]), steps=2)
    assert (param[:, 7] == -torch.inf).all()
    assert param.isfinite().sum() == 16 * 511


def rebind(param, data):
    param.data = data


@over(formats=["auto8"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: rebind(p, torch.ones(8, 512)), "gradient has shape"),
        (lambda p: rebind(p, p.data.double()), "its gradient is torch.float32"),
        (lambda p: rebind(p, torch.ones(512).expand(16, 512)), "share one memory location"),
        (lambda p: setattr(p, "grad", TwoTensor(p.grad, p.grad)), "TwoTensor is not supported"),
    ],
)
def test_an_unfit_parameter_stops_the_step_before_anything_changes(setup, spoil, message):
    params = weights((16, 512), (16, 512))
    optimizer = setup.ours(zip(["good", "bad"], params, strict=True))
    train(optimizer, steps=1)
    spoil(params[1])
    before = raw_snapshot(optimizer)
    with pytest.raises(RuntimeError, match=f"parameter 'bad'.*{message}"):
        optimizer.step()
    assert_identical(raw_snapshot(optimizer), before)


@over(ANY_SHAPE, formats=["auto8", "auto4", "dynamic", "fp32"])
@pytest.mark.parametrize(
    ("shape", "strided"), [((2048, 2048), False), ((2, 1 << 21), True)], ids=str
)
def test_a_steps_extra_memory_is_bounded(setup, shape, strided, monkeypatch):
    if strided and setup.row.coupled_by == "means":  # it needs scratch memory for each column
        shape = (512, 8192)
    assert_bounded_memory(setup, shape, strided, monkeypatch)


@over(["adamw", "sgd", "lars"], ["auto8"], ["torch"])
def test_extra_memory_is_bounded_with_one_scale_for_the_tensor(setup, monkeypatch):
    assert_bounded_memory(setup, (2048, 2048), False, monkeypatch, block_size="tensor")


def assert_bounded_memory(setup, shape, strided, monkeypatch, **options):
    if DEVICE != "cpu":  # a GPU's own pieces are as large as this tensor
        monkeypatch.setattr(Kernel, "piece_size", 1 << 17)
    [param] = weights(shape)
    if strided:
        param.data = torch.randn(shape[::-1]).t()
    param.grad = torch.ones(shape)
    optimizer = setup.ours([param], **options)
    optimizer.step()
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        torch.empty(1000, dtype=torch.uint8)  # shows that the profiler is counting
        optimizer.step()
    events = profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    peak = torch.tensor([size for _, size in changes]).cumsum(0).max()
    assert 1000 <= peak < 8e6  # one fp32 copy of this tensor is 16.8 MB
