"""The gradient modes where ranks average their gradients. Each `_function` runs on every rank."""

import gc
import itertools
import time
from contextlib import nullcontext

import pytest
import ranks
import torch
import torch.distributed as dist
from table import assert_identical, error, feed
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

import lowbit
from lowbit.distributed import compress_gradients
from lowbit.gradients.gradient_tensor import holder_of

pytestmark = [pytest.mark.slow, ranks.on_the_cpu]


class Net(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.optional = (nn.Linear(128, 128, dtype=dtype) for _ in range(2))

    def forward(self, seed, uses_all=True):
        generator = torch.Generator().manual_seed(seed * 9 + dist.get_rank())
        x = self.first(torch.randn(8, 128, generator=generator).to(self.first.weight))
        return (self.optional(x) if uses_all else x).float().square().mean()


def assert_same_on_all_ranks(params):
    own, everyones = [param.detach() for param in params], [None] * dist.get_world_size()
    dist.all_gather_object(everyones, own)
    for other in everyones:
        assert_identical(other, own)


def assert_follows_torch(train, dtype=torch.float32):
    """`train` takes a net and its optimizer. The truth is torch's SGD in fp32."""
    net, plain, start = Net(dtype), Net(dtype).float(), Net(dtype).float().requires_grad_(False)
    options = {"master_bits": 32} if dtype is torch.bfloat16 else {}
    optimizer = lowbit.SGD(net.parameters(), lr=0.1, gradients="quantized", **options)
    train(net, optimizer), train(plain, torch.optim.SGD(plain.parameters(), lr=0.1))
    found = [optimizer.master_weight(param) for param in net.parameters()]
    assert_same_on_all_ranks(found)
    assert max(map(error, found, plain.parameters(), start.parameters())) < 0.05


def _ddp():
    options = [{}, {"find_unused_parameters": True}, {"static_graph": True}]
    for chosen, as_view, syncs_once in itertools.product(options, [False, True], [False, True]):

        def train(net, optimizer, chosen=chosen, as_view=as_view, syncs_once=syncs_once):
            model = DistributedDataParallel(net, gradient_as_bucket_view=as_view, **chosen)
            gc.freeze()
            # Bit by bit, these say in which micro-batches each rank uses the optional layer.
            for step, uses in enumerate([(3, 3), (1, 0), (2, 1), (0, 0), (0, 3), (3, 0), (0, 0)]):
                for i in range(2):
                    uses_all = (
                        "find_unused_parameters" not in chosen or uses[dist.get_rank()] >> i & 1
                    )
                    # With a static graph, DDP itself cannot begin with no_sync.
                    with model.no_sync() if syncs_once and step and not i else nullcontext():
                        model(2 * step + i, uses_all).backward()
                if isinstance(optimizer, lowbit.SGD) and not as_view:
                    assert holder_of(net.first.weight.grad)
                nn.utils.clip_grad_norm_(net.parameters(), 0.2)
                nn.utils.clip_grad_value_(net.parameters(), 0.003)
                optimizer.step()
                if not isinstance(optimizer, lowbit.SGD):  # ours has cleared the gradients
                    optimizer.zero_grad()

        assert_follows_torch(train, torch.bfloat16 if syncs_once else torch.float32)


def test_ddp_with_sums_follows_torch_and_keeps_its_replicas_equal_to_the_bit():
    ranks.run(2, _ddp)


def _ddp_with_more():
    def compressed(net, optimizer):
        compress_gradients(model := DistributedDataParallel(net))
        for step in range(3):
            optimizer.zero_grad(set_to_none=False)
            model(step).backward()
            optimizer.step()

    def scaled(net, optimizer):
        model, scaler = DistributedDataParallel(net), torch.amp.GradScaler("cpu")
        for step in range(3):
            optimizer.zero_grad()
            overflows = (step, dist.get_rank()) == (1, 1)
            scaler.scale(model(step) * (torch.inf if overflows else 1)).backward()
            scaler.step(optimizer), scaler.update()

    assert_follows_torch(compressed), assert_follows_torch(scaled)
    table = nn.Embedding.from_pretrained(torch.zeros(64, 128), freeze=False, sparse=True)
    optimizer = lowbit.SGD(table.parameters(), lr=1.0, gradients="quantized")
    model = DistributedDataParallel(table)
    model(torch.tensor([dist.get_rank()])).sum().backward()
    optimizer.step()
    assert table.weight[:3, 0].tolist() == [-0.5, -0.5, 0]

    lowbit.quantize_weights(net := Net(torch.bfloat16))
    model = DistributedDataParallel(net, find_unused_parameters=True)
    optimizer = lowbit.AdamW(net.parameters(), factored=True, gradients="quantized")
    for step in range(3):
        model(step, uses_all=step % 2 == dist.get_rank()).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        optimizer.step()
    assert_same_on_all_ranks(torch.empty(x.shape).copy_(x) for x in net.parameters())
    assert [state["step"] for state in optimizer.state.values()] == [3] * 4


def test_ddp_with_sums_takes_compression_a_scaler_sparse_gradients_and_8_bit_weights():
    ranks.run(2, _ddp_with_more)


def _async(grads):
    for work in [dist.all_reduce(grad, async_op=True) for grad in grads]:
        work.wait()


def _flat(grads):
    dist.all_reduce(flat := torch.cat([grad.view(-1) for grad in grads]))
    for grad, part in zip(grads, flat.split([x.numel() for x in grads]), strict=True):
        grad.copy_(part.view_as(grad))


def _reduce_and_broadcast(grads):
    for grad in grads:
        dist.reduce(grad, 0), dist.broadcast(grad, 0)


EXCHANGES = [
    lambda grads: [dist.all_reduce(grad) for grad in grads],
    lambda grads: [dist.all_reduce(half) for grad in grads for half in grad.data.chunk(2)],
    lambda grads: [x.copy_(functional.all_reduce(x, "sum", dist.group.WORLD)) for x in grads],
    _async,
    _flat,
    _reduce_and_broadcast,
]


def _by_hand():
    for exchange in EXCHANGES:

        def train(net, optimizer, exchange=exchange):
            for step in range(3):
                optimizer.zero_grad()
                for i in range(1 + dist.get_rank()):
                    net(2 * step + i).backward()
                exchange([param.grad for param in net.parameters()])
                for param in net.parameters():
                    param.grad /= 3
                optimizer.step()

        assert_follows_torch(train)

    param = nn.Parameter(torch.zeros(64, 64))
    with lowbit.quantize_gradients(_optimizer := lowbit.SGD([param])):
        param.sum().backward()
        with pytest.raises(RuntimeError, match="receive into a plain tensor"):
            dist.recv(param.grad, 1 - dist.get_rank())


def test_sums_can_be_averaged_by_hand():
    ranks.run(2, _by_hand)


def _overlapped_with_backward():
    for mode in ("quantized", "backward"):
        param, works = nn.Parameter(torch.zeros(64, 64)), []
        optimizer = lowbit.SGD([param], lr=1.0, gradients=mode)
        param.register_post_accumulate_grad_hook(
            lambda x, works=works: works.append(dist.all_reduce(x.grad, async_op=True))
        )
        if dist.get_rank():  # the other's hook returns long before there is a result
            time.sleep(0.5)
        feed(param, torch.full((64, 64), 1.0 + 2 * dist.get_rank()))
        works.pop().wait()
        optimizer.step()
        assert param.unique().tolist() == [-4]


def test_a_mode_waits_for_an_all_reduce_that_a_hook_has_started():
    ranks.run(2, _overlapped_with_backward)


def _in_backward():
    for options in ({}, {"gradient_as_bucket_view": True}, {"static_graph": True}):
        model = DistributedDataParallel(Net(), **options)
        gc.freeze()
        _optimizer = lowbit.SGD(model.parameters(), gradients="backward")
        with pytest.raises(RuntimeError, match="cannot work with DistributedDataParallel"):
            model(0).backward()
    for exchange in (EXCHANGES[0], EXCHANGES[1], EXCHANGES[2], _async):
        _optimizer = lowbit.SGD((net := Net()).parameters(), gradients="backward")
        net(0).backward()
        with pytest.raises(RuntimeError, match="cannot work with a collective"):
            exchange([param.grad for param in net.parameters()])


def test_averaging_a_spent_gradient_raises():
    ranks.run(2, _in_backward)
