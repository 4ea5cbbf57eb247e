"""All that needs a GPU, within 8 minutes: first the tests that only it can run, then speed.

It needs only torch, Triton and pytest, and a checkout that need not be installed. Each part runs
in a process of its own, with a time limit, and writes to a file of its own as it goes. A part that
fails does not stop the others. It exits with 1 if one has failed or missed a target.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[1]
PYTEST = ("-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider")
AGREEMENT = "tests/backends/test_agreement.py"

#: These run side by side, since compiling their kernels on the host takes most of the time. That
#: is about ten seconds for each format and dtype, so no part has more than a few.
TESTS = {
    "adamw": (AGREEMENT, "-k", "same_state and adamw and (auto or fp32)"),
    "sgd-and-amsgrad": (AGREEMENT, "-k", "same_state and not adamw and (auto8 or auto4)"),
    "other-schemes": (AGREEMENT, "-k", "same_state and adamw and (dynamic4 or affine4 or book8)"),
    "half-precision": (AGREEMENT, "-k", "half_precision and adamw and (auto8 or auto4)"),
    "other-optimizers": (AGREEMENT, "-k", "further and auto8"),
    "broken-gradients": (AGREEMENT, "-k", "broken and auto8"),
    "launches": ("tests/backends/test_triton.py", "-k", "adamw and auto8 or uploads"),
    "streams-waiting-and-memory": ("tests/backends/test_gpu.py", "-k", "not offload_model"),
    "grad-scaler": ("tests/gradients/test_grad_scaler.py",),
    "offload": ("tests/backends/test_offload.py", "-k", "adamw and auto8 or residuals"),
    "offloaded-sums": ("tests/backends/test_offload.py", "-k", "sums and factored"),
    "offload-model": ("tests/backends/test_gpu.py", "-k", "offload_model"),
    "past-2-to-the-31": ("tests/backends/test_huge.py",),
}
WORKLOADS = {"gpt2": "float32", "1b": "bfloat16", "lora": "float32", "resnet101": "float32"}
TESTS_SHARE = 0.5  # of the time


class Part(NamedTuple):
    name: str
    arguments: tuple


class Runner:
    def __init__(self, folder, environment):
        self.folder, self.environment, self.has_failed = folder, environment, False
        self.summary = folder / "summary.txt"
        self.summary.write_text("")

    def run_together(self, parts, limit):
        end, started = time.monotonic() + limit, []
        try:
            started.extend(map(self._start, parts))
            for part, process in zip(parts, started, strict=True):
                self._note(part, _outcome(process, end))
        finally:
            for process in started:
                _stop(process)

    def _start(self, part):
        with self._log_of(part).open("w") as log:
            return subprocess.Popen(
                [sys.executable, "-u", *part.arguments],
                cwd=ROOT,
                env=self.environment,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that its compilers can be ended with it
            )

    def _log_of(self, part):
        return self.folder / f"{part.name}.txt"

    def _note(self, part, outcome):
        self.has_failed |= outcome != "passed"
        lines = self._log_of(part).read_text(errors="replace").splitlines()
        shown = lines[-1:] if "pytest" in part.arguments else lines[-40:]
        text = "\n".join([f"== {part.name}: {outcome}", *shown])
        print(text, flush=True)
        with self.summary.open("a") as file:
            print(text, file=file)


def _outcome(process, end):
    try:
        code = process.wait(max(end - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        _stop(process)
        return "OUT OF TIME"
    return "FAILED" if code else "passed"


def _stop(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def speed_parts(workloads, device):
    """Ours go first, since a peer can take minutes to compile."""
    for label, flags in (("speed", ()), ("peers", ("--peers",))):
        for name in workloads:
            options = ("--workload", name, "--dtype", WORKLOADS[name], "--device", device)
            yield Part(f"{label}-{name}", ("benchmarks/gpu_speed.py", *options, *flags))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="gpu-results", help="a folder for the results")
    parser.add_argument("--only", choices=["tests", "benchmark"])
    parser.add_argument("--tests", nargs="+", choices=TESTS, default=list(TESTS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=460, help="the time limit")
    parser.add_argument("--train", action="store_true", help="instead, run gpu_training.py")
    parser.add_argument("--rehearse", action="store_true", help="with no GPU, on the CPU")
    args = parser.parse_args()
    if not args.rehearse and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no CUDA device")
    end, device = time.monotonic() + args.seconds, "cpu" if args.rehearse else "cuda"
    paths = filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "LOWBIT_TEST_DEVICE": device,
        "LOWBIT_TEST_BACKEND": "triton",
        "LOWBIT_TEST_HUGE": "" if args.rehearse else "1",
    }
    args.out.mkdir(parents=True, exist_ok=True)
    runner = Runner(args.out, environment)
    if args.train:
        training = Part("training", ("benchmarks/gpu_training.py", "--device", device))
        runner.run_together([training], args.seconds)
        sys.exit(runner.has_failed)
    if args.only != "benchmark":
        tests = [Part(f"test-{name}", (*PYTEST, *TESTS[name])) for name in args.tests]
        runner.run_together(tests, args.seconds * (1 if args.only else TESTS_SHARE))
    if args.only != "tests":
        parts = list(speed_parts(args.workloads, device))
        for i, part in enumerate(parts):  # each may take up to twice its share of what is left
            runner.run_together([part], (end - time.monotonic()) * min(2 / (len(parts) - i), 1))
    sys.exit(runner.has_failed)


if __name__ == "__main__":
    main()
