"""Run a function in several real processes, joined over gloo on loopback."""

import functools
import multiprocessing
import os
import sys
import tempfile
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import old_torch
import pytest
import torch
import torch.distributed as dist
from table import DEVICE, HANG_SECONDS

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
_HEAVY = ["table", "torch.distributed.fsdp", "torch.distributed.checkpoint", "torch._dynamo"]

on_the_cpu = pytest.mark.skipif(
    DEVICE != "cpu" or sys.platform == "win32", reason="runs over gloo, in forked processes"
)


@functools.cache
def _start_server():
    """Ranks are forked from one process that has done the slow imports."""
    from multiprocessing import forkserver

    multiprocessing.set_forkserver_preload(_HEAVY)
    path = os.pathsep.join(sys.path)
    with mock.patch.dict(os.environ, PYTHONPATH=path, OMP_NUM_THREADS="1"):
        forkserver.ensure_running()


def run(world_size, function, *arguments):
    """Raises if the function does on any rank. It must be at the top level of its module."""
    _start_server()
    with tempfile.TemporaryDirectory() as folder:
        shared = (world_size, Path(folder) / "store", function, arguments)
        torch.multiprocessing.start_processes(_rank, shared, world_size, start_method="forkserver")


def _rank(rank, world_size, store, function, arguments):
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(world_size))
    warnings.filterwarnings("error", ".*back end is not available")
    old_torch.let_fsdp2_run_on_the_cpu()
    limit = timedelta(seconds=HANG_SECONDS)
    dist.init_process_group("gloo", store.as_uri(), limit, world_size, rank)
    torch.manual_seed(0)
    try:
        function(*arguments)
    except pytest.fail.Exception as failure:  # no Exception, so it would not be reported
        raise AssertionError(failure) from failure
    dist.barrier()
    dist.destroy_process_group()
