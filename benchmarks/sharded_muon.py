"""Muon's step under FSDP2's sharding, with each matrix orthogonalised on one rank or on all.

The ranks are processes on this machine's CPU, and the two ways take turns on the matrices of a
small transformer. The gain is the median ratio within a turn. Run it with nothing else running.
"""

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import report
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from turns import Turns

import lowbit
from lowbit.sharding import matrices

WIDTH, LAYERS = 256, 4
SHAPES = [(3 * WIDTH, WIDTH), (WIDTH, WIDTH), (4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)] * LAYERS


def seconds(step):
    dist.barrier()
    start = time.perf_counter()
    step()
    dist.barrier()
    return time.perf_counter() - start


def on_each_rank(rank, args, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store.as_uri(), world_size=args.ranks, rank=rank)
    mesh, params = init_device_mesh("cpu", (args.ranks,)), []
    for shape in SHAPES:
        weight, grad = (distribute_tensor(torch.randn(shape), mesh, [Shard(0)]) for _ in range(2))
        params.append(torch.nn.Parameter(weight))
        params[-1].grad = grad
    shared_out, gathered = lowbit.Muon(params), lowbit.Muon(params)
    on_all_ranks = mock.patch.object(matrices, "ranks_sharing", return_value=None)(gathered.step)
    timers = [partial(seconds, step) for step in (on_all_ranks, shared_out.step)]
    turns = Turns(timers, args.rounds, warm_up=2)
    if rank == 0:
        print(f"{len(SHAPES)} matrices, {args.ranks} ranks on {os.cpu_count()} cores")
        row = [*turns.milliseconds(), f"{turns.ratio(0, 1):.2f}"]
        report.print_table(["On all ranks, ms", "On one, ms", "Gain"], [row])
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_each_rank, (args, Path(folder) / "store"), args.ranks)
