"""Run the whole test table on CUDA, and then the speed benchmark.

It needs only torch, Triton and pytest, and a checkout that need not be installed. With
pytest-xdist the tests run in parallel. Arguments that it does not know go to pytest.
"""

import argparse
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
WORKLOADS = ("gpt2", "1b", "lora")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", choices=["tests", "benchmark"])
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS, metavar="NAME")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="with no GPU: the tests through Triton's interpreter",
    )
    args, for_pytest = parser.parse_known_args()
    if not args.rehearse and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no CUDA device")
    device = "cpu" if args.rehearse else "cuda"
    paths = filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "LOWBIT_TEST_DEVICE": device,
        "LOWBIT_TEST_BACKEND": "triton",
        "LOWBIT_TEST_ALL": "" if args.rehearse else "1",
    }

    def run(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=ROOT, env=environment).returncode

    if args.only != "benchmark":
        parallel = ["-n", "auto", "--maxprocesses", "8"] if find_spec("xdist") else []
        if failed := run("-m", "pytest", "-q", "tests", *parallel, *for_pytest):
            sys.exit(failed)  # the speed of a wrong kernel means nothing
    if args.only != "tests":
        speed = ["benchmarks/speed.py", "--device", device, "--workload"]
        codes = [run(*speed, workload) for workload in args.workloads]
        sys.exit(1 if any(codes) else 0)


if __name__ == "__main__":
    main()
