"""What a program does to `.grad` with one-byte sums, against the same on plain gradients."""

import copy
import math
import pickle
import random

import numpy
import pytest
import torch
from table import error, feed
from torch import nn

import lowbit
from lowbit.gradients.gradient_tensor import holder_of

SHAPE = (32, 256)
#: One rounding is 1.8% off for normal values, and 3.6% with heavy tails or beside a NaN.
FEW_ROUNDINGS = 0.05


def assign_data(param, values):
    param.grad.data = values


def in_inference_mode(param, _):
    with torch.inference_mode():
        param.grad.reshape(-1)[:3000].zero_()


#: Each takes a parameter and a random tensor of its shape.
WRITES = {
    "mul_": lambda p, x: p.grad.mul_(-1.5),
    "div_ through data": lambda p, x: p.grad.data.div_(3),
    "div_ by a tensor": lambda p, x: p.grad.div_(torch.tensor(0.7)),
    "foreach": lambda p, x: torch._foreach_mul_([p.grad, p.grad[1]], 2.0),
    "mask": lambda p, x: p.grad.mul_(x > -0.5),
    "index by a mask": lambda p, x: p.grad.__setitem__(x > 0.5, 0),
    "index by rows": lambda p, x: p.grad.__setitem__(torch.tensor([1, 5, 6]), 3.0),
    "slice": lambda p, x: p.grad[4:20, ::2].neg_(),
    "view of a view": lambda p, x: p.grad.detach().t()[7:].unsqueeze(0).mul_(2),
    "as_strided": lambda p, x: p.grad.as_strided([999], [1], p.grad[9:].storage_offset()).zero_(),
    "chunks": lambda p, x: [part.mul_(i) for i, part in enumerate(p.grad.chunk(3))],
    "unsafe chunks": lambda p, x: p.grad.unsafe_chunk(2)[1].zero_(),
    "add_": lambda p, x: p.grad.add_(x, alpha=-0.5),
    "add_ to itself": lambda p, x: p.grad.add_(p.grad),
    "add_ a row": lambda p, x: p.grad.add_(x[0]),
    "centre": lambda p, x: p.grad.add_(1).sub_(p.grad.mean(1, keepdim=True)),
    "out": lambda p, x: torch.add(p.grad, x, out=p.grad),
    "copy_": lambda p, x: p.grad.copy_(x),
    "assign": lambda p, x: setattr(p, "grad", p.grad * 0.5 + x),
    "assign to data": lambda p, x: assign_data(p, p.grad.data - x),
    "clip by norm": lambda p, x: nn.utils.clip_grad_norm_(p, 50.0),
    "clip by value": lambda p, x: nn.utils.clip_grad_value_(p, 2.0),
    "NaN guard": lambda p, x: p.grad.add_(x.where(x < 2, math.nan)).nan_to_num_(),
    "inference mode": in_inference_mode,
    "old zero_grad": lambda p, x: (p.grad.detach_(), p.grad.zero_(), feed(p, x)),
    "zero_grad": lambda p, x: (nn.ParameterList([p]).zero_grad(), feed(p, x)),
    "zero_grad in place": lambda p, x: (torch.optim.SGD([p]).zero_grad(False), feed(p, x)),
}
READS = {
    "norm of rows": lambda grad: grad.norm(dim=1),
    "norm in float64": lambda grad: torch.linalg.vector_norm(grad, dtype=torch.float64),
    "cat": lambda grad: torch.cat([grad.view(-1), grad[0]]),
    "product": lambda grad: grad.mT @ grad,
    "deepcopy": copy.deepcopy,
    "pickle": lambda grad: pickle.loads(pickle.dumps(grad)),
    "numpy": lambda grad: torch.tensor(numpy.asarray(grad.cpu())),
    "tolist": lambda grad: torch.tensor(grad.tolist()),
    "format": lambda grad: torch.tensor(float(f"{grad.view(-1)[grad.argmax()]:.3f}")),
}


class Pair:
    """A parameter with one-byte sums, and one with plain gradients under torch's SGD."""

    def __init__(self, dtype=torch.float32, shape=SHAPE):
        self.ours, self.plain = (nn.Parameter(torch.zeros(shape, dtype=dtype)) for _ in range(2))
        self.optimizer = lowbit.SGD([self.ours], lr=1.0, gradients="quantized")
        self.apply(feed)

    def apply(self, operation):
        values = torch.randn_like(self.plain)
        for param in (self.ours, self.plain):
            operation(param, values.clone())

    def error_of_step(self):
        self.optimizer.step(), torch.optim.SGD([self.plain], lr=1.0).step()
        return error(self.ours, self.plain.detach())


@pytest.mark.parametrize("name", WRITES)
def test_a_write_reaches_the_step(name):
    pair = Pair()
    pair.apply(WRITES[name])
    assert pair.error_of_step() < FEW_ROUNDINGS


@pytest.mark.parametrize("name", READS)
def test_a_read_gives_a_plain_tensor_of_the_sums_values(name):
    pair = Pair()
    pair.apply(lambda param, _: param.grad.mul_(3))
    found, truth = READS[name](pair.ours.grad), READS[name](pair.plain.grad)
    assert (type(found), found.dtype) == (torch.Tensor, truth.dtype)
    assert error(found, truth) < 0.03


@pytest.mark.parametrize(
    ("dtype", "rounding"), [(torch.float32, 0.025), (torch.bfloat16, 0.025), (torch.float64, 1e-14)]
)
def test_random_operations_between_micro_batches_follow_plain_gradients(dtype, rounding):
    """Each write rounds once, and independent errors add up as the root of their number."""
    for seed in range(40):
        pair, names = Pair(dtype), random.Random(seed).choices(list(WRITES), k=6)
        for first, second in zip(names[::2], names[1::2], strict=True):
            for operation in (feed, WRITES[first], WRITES[second]):
                pair.apply(operation)
        assert pair.error_of_step() < rounding * math.sqrt(10), names


@pytest.mark.parametrize(
    "write",
    [
        lambda p, x: p.grad.conj().mul_(1j),
        lambda p, x: p.grad.copy_(p.grad.conj() * x),
        lambda p, x: p.grad.conj().imag.add_(1),
    ],
)
def test_conjugate_views_of_a_complex_sum_are_conjugated(write):
    pair = Pair(torch.complex64)
    pair.apply(write)
    assert pair.error_of_step() < FEW_ROUNDINGS


def test_a_mask_leaves_exact_zeros_where_fp16_cannot_show_the_sum():
    param = nn.Parameter(torch.zeros(SHAPE, dtype=torch.float16))
    optimizer = lowbit.SGD([param], lr=1e9, gradients="quantized")
    feed(param, torch.ones(SHAPE))
    param.grad.mul_(1e-9)[:16].zero_()
    optimizer.step()
    assert not param[:16].any()


def test_a_factor_counts_as_it_was_when_it_was_given():
    """The holder gets a GPU's factor as a tensor, since reading it would mean waiting."""
    pair, factor = Pair(), torch.tensor(0.5)
    pair.apply(lambda param, _: param.grad.mul_(factor))
    holder_of(pair.ours.grad).scale(factor), pair.plain.grad.mul_(factor)
    factor.fill_(100)
    assert pair.ours.grad.norm().item() == pytest.approx(pair.plain.grad.norm().item(), rel=0.01)
    assert pair.error_of_step() < 0.025


@pytest.mark.parametrize("move", [nn.Module.bfloat16, nn.Module.double, nn.Module.share_memory])
def test_a_module_can_be_converted_between_micro_batches(move):
    pair = Pair()
    pair.apply(lambda param, _: move(nn.ParameterList([param])))
    pair.apply(feed)
    assert pair.error_of_step() < FEW_ROUNDINGS


def test_a_channels_last_gradient_keeps_its_strides():
    pair = Pair(shape=(32, 32, 3, 3))
    pair.apply(lambda p, _: nn.ParameterList([p]).to(memory_format=torch.channels_last).zero_grad())
    pair.apply(feed)
    assert pair.ours.grad.stride() == pair.plain.grad.stride() != (288, 9, 3, 1)
    pair.apply(lambda param, _: param.grad.permute(0, 2, 3, 1).view(-1)[:999].zero_())
    assert pair.error_of_step() < FEW_ROUNDINGS


def test_gradients_in_the_programs_own_buffer_stay_there_and_are_cleared():
    params, buffer = [nn.Parameter(torch.zeros(SHAPE)) for _ in range(2)], torch.zeros(2, *SHAPE)
    optimizer = lowbit.SGD(params, lr=1.0, gradients="quantized")
    for param, part in zip(params, buffer, strict=True):
        param.grad = part
    for _ in range(2):
        sum(params).sum().backward()
        buffer.mul_(3)
        optimizer.step()
    assert torch.stack(params).unique().tolist() == [-6]


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_a_gradient_with_a_graph_keeps_it():
    def penalise(param, values):
        param.grad = None
        (param - values).square().sum().backward(create_graph=True)
        param.grad.square().sum().backward()

    pair = Pair()
    pair.apply(penalise)
    assert pair.error_of_step() < 0.025


def test_a_compiled_model_adds_to_the_sums():
    pair = Pair()
    loss = torch.compile(lambda param, x: (param - x).square().sum(), backend="aot_eager")
    for _ in range(2):
        pair.apply(lambda param, x: loss(param, x).backward())
    assert holder_of(pair.ours.grad)
    assert pair.error_of_step() < FEW_ROUNDINGS


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda grad: grad.data_ptr(), "no floats in memory"),
        (torch.from_dlpack, "no floats to share"),
        (lambda grad: grad.unsqueeze_(0), "cannot reshape"),
        (lambda grad: grad.cpu().numpy().fill(0), "read-only"),
    ],
)
def test_what_needs_floats_in_memory_raises(use, message):
    pair = Pair()
    with pytest.raises((RuntimeError, BufferError, ValueError), match=message):
        use(pair.ours.grad)
