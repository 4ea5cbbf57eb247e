"""Run a compiled worker on `torch.get_num_threads()` threads.

torch's own threads keep spinning for a while after backward, and a pool of ours would have
to compete with them for the cores. So the worker runs on those very threads, through
`torch_parallel_for` of torch's stable C interface. Where torch is too old to have that, it
runs on Python threads, without the GIL.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from lowbit.backends import fork

#: The signature that `torch_parallel_for` calls. Ours ignores the range, and reads the table.
Worker = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


@cache
def _torch_parallel_for() -> Callable[..., int] | None:
    for name in ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll"):
        try:
            function = ctypes.CDLL(
                str(Path(torch.__file__).parent / "lib" / name)
            ).torch_parallel_for
        except (OSError, AttributeError):
            continue
        function.argtypes = [ctypes.c_int64] * 3 + [Worker, ctypes.c_void_p]
        function.restype = ctypes.c_int32
        return function
    return None


def run(worker: Callable[[int, int, int], None], table: int, most: int) -> None:
    """Call the worker on up to `most` threads, and return when every call has."""
    count = 1 if fork.in_child else min(most, torch.get_num_threads())
    if count == 1:
        worker(0, 1, table)
    elif parallel_for := _torch_parallel_for():
        if parallel_for(0, count, 1, worker, table):
            raise RuntimeError("torch could not start its threads")
    else:
        with ThreadPoolExecutor(count - 1) as pool:
            with suppress(RuntimeError):  # no more threads: fewer do all the work
                for _ in range(count - 1):
                    pool.submit(worker, 0, 1, table)
            worker(0, 1, table)
