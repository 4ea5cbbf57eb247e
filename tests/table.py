"""The one table of optimizers, formats and back ends, and helpers for the tests that use it."""

import copy
import io
import os
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import product
from unittest import mock

import papers
import pytest
import torch

import lowbit
from lowbit.backends import COMPILED

#: The class, in lowbit and in torch.optim or papers.py, and arguments that make it use its slots.
OPTIMIZERS = {
    "adamw": ("AdamW", {"weight_decay": 0}),
    "amsgrad": ("Adam", {"amsgrad": True}),
    "sgd": ("SGD", {"momentum": 0.9}),
    "rmsprop": ("RMSprop", {"lr": 1e-3, "momentum": 0.9, "centered": True}),
    "adagrad": ("Adagrad", {}),
    "lion": ("Lion", {"betas": (0.9, 0.95)}),  # at 4 bits, its default gets a warning
    "ademamix": ("AdEMAMix", {"weight_decay": 0}),
    "lamb": ("LAMB", {"lr": 0.1, "weight_decay": 0}),
    "lars": ("LARS", {"lr": 10.0}),
    "muon": ("Muon", {"lr": 0.01, "weight_decay": 0}),
}
#: Between them these have every common format, so the others need not cross with all of those.
BASIC = ["adamw", "amsgrad", "sgd"]
WHOLE_TENSOR = ["lamb", "lars", "muon"]
ANY_SHAPE = [name for name in OPTIMIZERS if name != "muon"]
ELEMENTWISE = [name for name in OPTIMIZERS if name not in WHOLE_TENSOR]

#: Options, and the most error against torch that ordinary gradients may cause.
FORMATS = {
    "auto8": ({}, 0.03),
    "auto4": ({"bits": 4}, 0.3),
    "auto16": ({"bits": 16}, 0.002),
    "dynamic": ({"scheme": "dynamic"}, 0.05),
    "dynamic2048sr": ({"scheme": "dynamic", "block_size": 2048, "rounding": "stochastic"}, 0.05),
    "fp32": ({"bits": 32}, 1e-5),
}
QUANTIZED = [name for name in FORMATS if name != "fp32"]

_BELL = torch.randn(64, 128, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
#: These differ from the above only inside a kernel, so they skip the tests of the interface.
OTHER_FORMATS = {
    "dynamic4": ({"scheme": "dynamic", "bits": 4}, 0.3),
    "linear8": ({"scheme": "linear"}, 0.05),
    "linear4": ({"scheme": "linear", "bits": 4, "block_size": 32, "rounding": "nearest"}, 0.3),
    "affine16": ({"scheme": "affine", "bits": 16}, 0.002),
    "affine4": ({"scheme": "affine", "bits": 4}, 0.3),
    "codebook8": ({"scheme": lowbit.fit_codebook(_BELL)}, 0.03),
    "codebook4": ({"scheme": lowbit.fit_codebook(_BELL, 4), "bits": 4}, 0.3),
}
EVERY_QUANTIZED = [*QUANTIZED, *OTHER_FORMATS]
EVERY_FORMAT = FORMATS | OTHER_FORMATS
#: To compare with torch after a few steps. Compensation moves a weight ahead of time, so
#: another packed format stands in for the one that has it.
UNCOMPENSATED = ["affine4" if name == "auto4" else name for name in FORMATS]

#: The dtypes of weights whose state is quantized. That of float64 weights never is.
QUANTIZED_DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.complex64]

#: With LOWBIT_TEST_DEVICE=cuda, the table runs there. See conftest.py.
DEVICE = os.environ.get("LOWBIT_TEST_DEVICE", "cpu")
NATIVE = [os.environ.get("LOWBIT_TEST_BACKEND", COMPILED[DEVICE])]
COMPILED[DEVICE] = NATIVE[0]  # so that "auto" follows
BACKENDS = [*NATIVE, "torch"]
#: On the CPU this adds Triton's interpreter, which is too slow for tests of many steps.
EVERY_BACKEND = list(dict.fromkeys([*BACKENDS, *(["triton"] if find_spec("triton") else [])]))
EVERY_COMPILED = [name for name in EVERY_BACKEND if name != "torch"]

#: Before 2.7, torch's Adam has no such key.
DECOUPLES = "decoupled_weight_decay" in torch.optim.Adam([torch.empty(0)]).defaults

#: The limit on any wait for another process. It is there to end a hang, and says nothing about
#: speed: work of a few seconds can take minutes on a busy machine.
HANG_SECONDS = 1800

needs_llvm = pytest.mark.skipif(NATIVE != ["cpu"], reason="tests the cpu back end")


@dataclass(frozen=True)
class Setup:
    optimizer: str
    format: str
    backend: str

    def __str__(self):
        return f"{self.optimizer}-{self.format}-{self.backend}"

    @property
    def tolerance(self):
        """A sign, or bf16's orthogonalisation, magnifies the least error in a momentum."""
        bound = EVERY_FORMAT[self.format][1]
        rounds_as_torch = DEVICE == "cpu" and os.environ.get("LOWBIT_TEST_CPU") != "x86-64"
        if self.optimizer not in ("lion", "muon") or (self.bits == 32 and rounds_as_torch):
            return bound
        return max(bound, 0.1) if self.bits == 8 else max(1.5 * bound, 0.02)

    @property
    def bits(self):
        return EVERY_FORMAT[self.format][0].get("bits", 8)

    @property
    def is_adam(self):
        return self.optimizer in ("adamw", "amsgrad", "ademamix", "lamb")

    @property
    def divides(self):
        """By the root of a squared slot."""
        return self.is_adam or self.optimizer in ("rmsprop", "adagrad")

    def ours(self, params, **extra):
        name, arguments = OPTIMIZERS[self.optimizer]
        options = EVERY_FORMAT[self.format][0] | {"backend": self.backend}
        return getattr(lowbit, name)(params, **(arguments | options | extra))

    def torchs(self, params, **extra):
        name, arguments = OPTIMIZERS[self.optimizer]
        return reference(name)(params, **(arguments | extra))


def reference(name):
    """The independent implementation: torch's plainest, or else the paper's."""
    if name != "Muon":
        return partial(getattr(papers, name, None) or getattr(torch.optim, name), foreach=False)
    if not hasattr(torch.optim, name):
        pytest.skip("this torch has no Muon")
    return torch.optim.Muon


def over(optimizers=OPTIMIZERS, formats=FORMATS, backends=BACKENDS, fully=False):
    """Run a test with a `setup` for each optimizer, in some of the formats and back ends.

    The whole product would be too slow for most tests. Unless `fully`, an optimizer takes only
    so many of the given formats, from the first one on:

                   on the first back end    on each later one
        adamw      all                      2
        sgd        all                      1
        amsgrad    2                        1
        others     1                        none

    With LOWBIT_TEST_ALL=1, the first three take everything. OTHER_FORMATS never run on the slow
    torch back end, where the tests of agreement cover them.

    What this leaves out is made up for in optim/test_coverage.py, where each optimizer meets
    every format, back end and dtype.
    """
    formats, everything = list(formats), (len(formats), len(formats))
    counts = {"adamw": (len(formats), 2), "sgd": (len(formats), 1), "amsgrad": (2, 1)}
    if os.environ.get("LOWBIT_TEST_ALL"):
        counts = dict.fromkeys(BASIC, everything)

    def is_kept(setup):
        if setup.format in OTHER_FORMATS and setup.backend == "torch":
            return False
        on_first, on_later = everything if fully else counts.get(setup.optimizer, (1, 0))
        return setup.format in formats[: on_first if setup.backend == backends[0] else on_later]

    setups = [Setup(*row) for row in product(optimizers, formats, backends)]
    return pytest.mark.parametrize("setup", list(filter(is_kept, setups)), ids=str)


def weights(*shapes, dtype=torch.float32):
    return [torch.nn.Parameter(torch.randn(shape, dtype=dtype) * 0.01) for shape in shapes]


def twins(params):
    return [torch.nn.Parameter(p.detach().clone(), p.requires_grad) for p in params]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(*optimizers, steps=5):
    """Step all the optimizers on the same N(0.3, 1) gradients."""
    for _ in range(steps):
        for same in zip(*map(params_of, optimizers), strict=True):
            grad = torch.randn(same[0].shape, dtype=same[0].dtype) + 0.3
            for param in same:
                param.grad = grad.to(param.dtype, copy=True)
        for optimizer in optimizers:
            optimizer.step()


def feed(param, grad):
    """Deliver a gradient through autograd."""
    param.backward(grad.to(param.dtype))


def nothing_prepared():
    """Inside this `with` block, a step fails if it has to prepare any parameter again."""
    return mock.patch("lowbit.engine.stepper.prepare", side_effect=AssertionError("prepared again"))


def error(found, truth, start=0):
    """The L2 error of the movement from `start`, relative to the true movement."""
    wide = torch.complex128 if truth.is_complex() else torch.float64
    found, truth = found.detach().to(wide), truth.detach().to(wide)
    return ((found - truth).norm() / (truth - start).norm()).item()


def is_quantized(optimizer, param):
    return any(key.endswith(":codes") for key in optimizer.state[param])


def values(state, key):
    """A tensor of state, with 16-bit ints joined from their bytes."""
    tensor, wide = state[key], re.search(r"16:.*:codes$|:grids$|^residual:16$", key)
    return tensor.view(torch.int16).squeeze(-1) if wide else tensor


def codes_of(state, key):
    """One int for each element, and one more in a packed row of odd length."""
    codes = values(state, key).int()
    if not re.match(r"\D*4", key.split(":")[1]):
        return codes
    nibbles = torch.stack([codes & 15, (codes >> 4) & 15], -1).flatten(-2)
    return (nibbles ^ 8) - 8 if state[key].dtype == torch.int8 else nibbles


def snapshot(optimizer):
    """A copy of the weights, groups and state."""
    return copy.deepcopy(([p.detach() for p in params_of(optimizer)], optimizer.state_dict()))


def raw_snapshot(optimizer):
    """The same as they stand, for an optimizer that is unfit to save."""
    params = params_of(optimizer)
    states = [dict(optimizer.state.get(param, {})) for param in params]
    groups = [group | {"params": len(group["params"])} for group in optimizer.param_groups]
    return copy.deepcopy(([param.detach() for param in params], states, groups))


def assert_identical(a, b):
    """The same structure, dtypes and bits."""
    if isinstance(a, torch.Tensor):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        raw = [
            torch.empty(x.numel(), dtype=x.dtype, device="cpu")
            .copy_(x.detach().flatten())
            .view(torch.uint8)
            for x in (a, b)
        ]
        assert torch.equal(*raw)
    elif isinstance(a, dict):
        assert a.keys() == b.keys()
        for key in a:
            assert_identical(a[key], b[key])
    elif isinstance(a, list | tuple):
        for pair in zip(a, b, strict=True):
            assert_identical(*pair)
    else:
        assert a == b


def through_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def run_python(script, **environment):
    """What the script prints in a new process, where `step(**options)` takes a checked step."""
    prelude = """
        import sys, warnings, torch
        def step(**options):
            import lowbit
            params = [torch.nn.Parameter(torch.zeros(s)) for s in [(600, 512), (3,)]]
            for param in params:
                param.grad = torch.ones_like(param)
            lowbit.AdamW(params, **options).step()
            assert all(abs(param + 1e-3).max() < 1e-5 for param in params)
    """
    command = [sys.executable, "-c", textwrap.dedent(prelude) + textwrap.dedent(script)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=HANG_SECONDS, env=os.environ | environment
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
