"""The one table of optimizers, formats and back ends, and helpers for the tests that use it."""

import copy
import inspect
import io
import os
import re
import subprocess
import sys
import textwrap
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from itertools import product
from unittest import mock

import emulator
import papers
import pytest
import torch

import lowbit
from lowbit.backends import COMPILED
from lowbit.compat import transformers as compat
from lowbit.state.options import DEFAULTS


@dataclass(frozen=True)
class Row:
    """An optimizer, and the traits by which it differs from AdamW.

    A test that cannot apply to a row, or must treat it differently, goes by one of these traits.
    """

    kind: type
    #: They make it use all its slots.
    arguments: dict = field(default_factory=dict)
    #: The independent implementation, if that is not its namesake in torch.optim or papers.py.
    original: str | None = None
    #: Arguments that the original lacks.
    options: dict = field(default_factory=dict)
    #: Arguments for long runs on gradients that ignore the weights, if those make it diverge.
    steady: dict = field(default_factory=dict)

    #: What ties an element's step to other elements: "norms" of its tensor, "means" over its row
    #: and column, or "totals" over all parameters.
    coupled_by: str | None = None
    #: Is a step in proportion to the size of the whole weight?
    scales_by_weight: bool = False
    #: Without state for each element, a matrix has nothing to quantize. Its vectors do.
    quantizes_matrices: bool = True
    #: How many of its slots have 16 bits at every width.
    fine_slots: int = 0
    #: It keeps other slots or shapes than its original, so only `dense_state` has the original's.
    translates_state: bool = False
    #: Quantized, a slot is a distance from the weight. It moves when other code moves the weight,
    #: and is made at the first step after a load.
    state_follows_weight: bool = False
    #: Its groups hold values that each step changes, and that are no arguments.
    keeps_state_in_groups: bool = False
    takes_any_shape: bool = True
    takes_complex: bool = True
    #: If not, the original is shown each complex number as a pair of real ones.
    original_takes_complex: bool = True
    takes_2_bits: bool = False


_LIKE_ADAFACTOR = {"coupled_by": "means", "takes_complex": False}
OPTIMIZERS = {
    "adamw": Row(lowbit.AdamW, {"weight_decay": 0}, takes_2_bits=True),
    "amsgrad": Row(lowbit.Adam, {"amsgrad": True}),
    "sgd": Row(lowbit.SGD, {"momentum": 0.9}),
    "rmsprop": Row(lowbit.RMSprop, {"lr": 1e-3, "momentum": 0.9, "centered": True}),
    "adagrad": Row(lowbit.Adagrad),
    "lion": Row(lowbit.Lion, {"betas": (0.9, 0.95)}),  # at 4 bits, its default gets a warning
    "ademamix": Row(lowbit.AdEMAMix, {"weight_decay": 0}),
    "lamb": Row(
        lowbit.LAMB, {"lr": 0.1, "weight_decay": 0}, coupled_by="norms", scales_by_weight=True
    ),
    "lars": Row(lowbit.LARS, {"lr": 10.0}, coupled_by="norms", scales_by_weight=True),
    "muon": Row(
        lowbit.Muon,
        {"lr": 0.01, "weight_decay": 0},
        coupled_by="norms",
        takes_any_shape=False,
        takes_complex=False,
    ),
    "factored": Row(
        lowbit.AdamW,
        {"weight_decay": 0},
        original="papers.FactoredAdamW",
        options={"factored": True},
        coupled_by="means",
        translates_state=True,
        takes_2_bits=True,
    ),
    "adafactor": Row(
        lowbit.Adafactor,
        {"lr": 0.1},
        **_LIKE_ADAFACTOR,
        scales_by_weight=True,
        quantizes_matrices=False,
    ),
    "transformers": Row(
        compat.Adafactor,
        {"lr": 1e-3, "beta1": 0.9, "relative_step": False, "scale_parameter": False},
        original="transformers.optimization.Adafactor",
        **_LIKE_ADAFACTOR,
    ),
    "came": Row(lowbit.CAME, {"lr": 1e-4}, original="came_pytorch.CAME", **_LIKE_ADAFACTOR),
    "prodigy": Row(
        lowbit.Prodigy,
        {"d0": 1e-4},
        original="prodigyopt.Prodigy",
        steady={"d_coef": 0.0},
        coupled_by="totals",
        fine_slots=1,
        translates_state=True,
        keeps_state_in_groups=True,
        original_takes_complex=False,
    ),
    "schedule-free": Row(
        lowbit.AdamWScheduleFree,
        original="schedulefree.AdamWScheduleFree",
        fine_slots=1,
        translates_state=True,
        state_follows_weight=True,
        keeps_state_in_groups=True,
        original_takes_complex=False,
    ),
}


def having(among=OPTIMIZERS, /, **traits):
    """The names of the rows with those traits."""
    return [x for x in among if traits.items() <= vars(OPTIMIZERS[x]).items()]


def lacking(among=OPTIMIZERS, /, **traits):
    return [x for x in among if x not in having(**traits)]


#: Between them these have every common format, so the others need not cross with all of those.
BASIC = ["adamw", "amsgrad", "sgd"]
#: In `make test` these stand for all but adamw. One lacks a second moment, and the others take
#: means and norms.
SAMPLE = ["sgd", "factored", "lamb"]
ANY_SHAPE = having(takes_any_shape=True)
ELEMENTWISE = having(coupled_by=None)
WHOLE_TENSOR = having(coupled_by="norms")
WITHOUT_NORMS = lacking(coupled_by="norms")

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
#: A test has to name this one, and then gets it for each optimizer that takes it.
TWO_BITS = "auto2"
_BY_NAME = EVERY_FORMAT | {TWO_BITS: ({"bits": 2}, 0.6)}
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
#: On the CPU this adds Triton in the emulator, which is too slow for tests of many steps.
EVERY_BACKEND = list(dict.fromkeys([*BACKENDS, *(["triton"] if find_spec("triton") else [])]))
EVERY_COMPILED = [name for name in EVERY_BACKEND if name != "torch"]

#: Before 2.7, torch's Adam has no such key.
DECOUPLES = "decoupled_weight_decay" in torch.optim.Adam([torch.empty(0)]).defaults

#: The limit on any wait for another process. It is there to end a hang, and says nothing about
#: speed: work of a few seconds can take minutes on a busy machine.
HANG_SECONDS = 1800

needs_llvm = pytest.mark.skipif(NATIVE != ["cpu"], reason="tests the cpu back end")
needs_emulator = pytest.mark.skipif(bool(emulator.why_unused()), reason=str(emulator.why_unused()))


@dataclass(frozen=True)
class Setup:
    optimizer: str
    format: str
    backend: str

    def __str__(self):
        return f"{self.optimizer}-{self.format}-{self.backend}"

    @property
    def row(self):
        return OPTIMIZERS[self.optimizer]

    @property
    def tolerance(self):
        """A sign, or bf16's orthogonalisation, magnifies the least error in a momentum."""
        bound = _BY_NAME[self.format][1]
        rounds_as_torch = DEVICE == "cpu" and os.environ.get("LOWBIT_TEST_CPU") != "x86-64"
        if self.optimizer not in ("lion", "muon") or (self.bits == 32 and rounds_as_torch):
            return bound
        return max(bound, 0.1) if self.bits == 8 else max(1.5 * bound, 0.02)

    @property
    def bits(self):
        return _BY_NAME[self.format][0].get("bits", 8)

    @property
    def is_adam(self):
        return self.optimizer in ("adamw", "amsgrad", "ademamix", "lamb")

    @property
    def divides(self):
        """By the root of a squared slot."""
        return self.is_adam or self.optimizer in ("rmsprop", "adagrad", "prodigy", "schedule-free")

    @property
    def quantizes_matrices(self):
        return self.bits < 32 and self.row.quantizes_matrices

    def quantizable(self, shape):
        """That shape of a matrix, or else that of the smallest vector which is quantized."""
        return shape if self.row.quantizes_matrices else (65536,)

    def showing_torchs_keys(self, ours):
        """Inside this `with` block, the state takes values under the original's keys."""
        return ours.dense_state() if self.row.translates_state else nullcontext()

    def arguments_of(self, ours):
        """Its `defaults`, less the state in them, which its original does not take either."""
        if not self.row.keeps_state_in_groups:
            return ours.defaults
        taken = {*inspect.signature(type(ours)).parameters, *DEFAULTS, "maximize"}
        return {key: value for key, value in ours.defaults.items() if key in taken}

    def lr_for_a_step_of(self, share, start):
        """The lr at which a first step has that share of the weight's size."""
        [probe] = twins([start])
        train(self.torchs([probe], lr=1.0), steps=1)
        return share / error(probe, start)

    def ours(self, params, **extra):
        return ready(self.as_built(params, **extra))

    def as_built(self, params, **extra):
        options = self.row.options | _BY_NAME[self.format][0] | {"backend": self.backend}
        return self.row.kind(params, **(self.row.arguments | options | extra))

    def torchs(self, params, **extra):
        make = reference(self.row.original or self.row.kind.__name__)
        optimizer = ready(make(params, **(self.row.arguments | extra)))
        if not self.row.original_takes_complex:
            _step_on_real_pairs(optimizer)
        return optimizer


def _step_on_real_pairs(optimizer):
    params = [param for param in params_of(optimizer) if param.is_complex()]

    def view_all(view, *_):
        for param in params:
            grad, param.grad = param.grad, None
            param.data = view(param.data)
            param.grad = view(grad)

    optimizer.register_step_pre_hook(partial(view_all, torch.view_as_real))
    optimizer.register_step_post_hook(partial(view_all, torch.view_as_complex))


def reference(name):
    """The independent implementation, in its plainest form.

    A name without a module is that of torch's class, or else of the paper's.
    """
    module, _, name = name.rpartition(".")
    library = pytest.importorskip(module or ("papers" if hasattr(papers, name) else "torch.optim"))
    if not hasattr(library, name):
        pytest.skip(f"this version of {library.__name__} has no {name}")
    kind = getattr(library, name)
    return partial(kind, foreach=False) if "foreach" in inspect.signature(kind).parameters else kind


def ready(optimizer):
    """Schedule-free optimizers start in eval mode."""
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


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
    torch back end, where the tests of agreement cover them. TWO_BITS runs for every optimizer
    that takes it, on the first back end.

    What this leaves out is made up for in optim/test_coverage.py, where each optimizer meets
    every format, back end and dtype.

    Each setup compiles kernels of its own, so most are marked slow. `make test` keeps the first
    setup, and so many formats of each optimizer:

                   on the first back end    with `fully`    on each later one
        adamw      2                        all             1
        SAMPLE     1                        1               none
        others     none                     1               none
    """
    formats, everything = list(formats), (len(formats), len(formats))
    counts = {"adamw": (len(formats), 2), "sgd": (len(formats), 1), "amsgrad": (2, 1)}
    if os.environ.get("LOWBIT_TEST_ALL"):
        counts = dict.fromkeys(BASIC, everything)

    def is_kept(setup):
        if setup.format == TWO_BITS:
            return setup.row.takes_2_bits and (fully or setup.backend == backends[0])
        if setup.format in OTHER_FORMATS and setup.backend == "torch":
            return False
        on_first, on_later = everything if fully else counts.get(setup.optimizer, (1, 0))
        return setup.format in formats[: on_first if setup.backend == backends[0] else on_later]

    def is_quick(setup):
        is_on_first, is_in_first = setup.backend == backends[0], setup.format == formats[0]
        if setup.optimizer == "adamw":
            return is_in_first or (is_on_first and (fully or setup.format in formats[:2]))
        return is_on_first and is_in_first and (fully or setup.optimizer in SAMPLE)

    setups = list(filter(is_kept, (Setup(*row) for row in product(optimizers, formats, backends))))
    cases = [x if x is setups[0] or is_quick(x) else slow(x) for x in setups]
    return pytest.mark.parametrize("setup", cases, ids=str)


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def slow_after(count, values):
    """Values for `parametrize`, of which `make test` runs only the first so many."""
    return [x if i < count else slow(x) for i, x in enumerate(values)]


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
    return mock.patch("lowbit.engine.program.prepare", side_effect=AssertionError("prepared again"))


def error(found, truth, start=0):
    """The L2 error of the movement from `start`, relative to the true movement."""
    wide = torch.complex128 if truth.is_complex() else torch.float64
    found, truth = found.detach().to(wide), truth.detach().to(wide)
    return ((found - truth).norm() / (truth - start).norm()).item()


def state_error(found, truth):
    """Some originals count steps in ints, flatten a slot, or hold real pairs for complex values."""
    both = (torch.as_tensor(x, device=DEVICE) for x in (found, truth))
    return error(*((torch.view_as_real(x) if x.is_complex() else x).flatten() for x in both))


def has_rows(key, values):
    """Does this entry of dense state hold something for each row of its parameter?"""
    return torch.is_tensor(values) and values.dim() > 0 and "col" not in key


def with_rows(state, param, rows):
    """Dense state for those rows of the parameter. A slot that is flattened stays so."""
    return {
        key: x.view(len(param), -1)[rows].view(-1, *x.shape[1:]) if has_rows(key, x) else x
        for key, x in state.items()
    }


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
