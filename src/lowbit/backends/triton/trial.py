"""A trial of Triton's compiler in another process, for a GPU that may be newer than it.

Given a processor that it does not know, LLVM aborts the whole process, which no handler can catch.
The other process runs this file alone, so that it need not import torch.
"""

import json
import os
import signal
import subprocess
import sys
from functools import cache

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

#: Every Triton that comes with a torch we support knows these, so they are spared the wait.
_KNOWN = (75, 80, 86, 89, 90, "gfx90a", "gfx942")


def check_compiles_for(target: GPUTarget) -> None:
    """Raise if compiling would end this process. Any milder failure will show when we compile."""
    if target.backend not in ("cuda", "hip") or target.arch in _KNOWN:
        return
    if _aborts(target.backend, target.arch, target.warp_size):
        name = f"sm_{target.arch}" if target.backend == "cuda" else target.arch
        raise RuntimeError(
            f"Triton {triton.__version__} cannot compile for this GPU, {name}; a torch that was "
            "built for it brings a Triton that can"
        )


@cache
def _aborts(backend: str, arch: int | str, warp_size: int) -> bool:
    command = [sys.executable, __file__, json.dumps([backend, arch, warp_size])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    return done.returncode in (-signal.SIGABRT, -signal.SIGSEGV)


def _largest(values):  # type: ignore[no-untyped-def]  # Triton would read an annotation
    """A reduction takes instructions that LLVM has only for the processors it knows."""
    tl.store(values, tl.max(tl.load(values + tl.arange(0, 128))))


if __name__ == "__main__":
    source = ASTSource(triton.jit(_largest), {"values": "*i32"})
    triton.compile(source, target=GPUTarget(*json.loads(sys.argv[1])))
