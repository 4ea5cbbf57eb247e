"""`lowbit doctor`: what is installed, and how each device will step."""

import json
import platform
import re
import warnings
from importlib import metadata
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.table import Table

from lowbit.backends import COMPILED, BackendError, fallbacks
from lowbit.cli import timing
from lowbit.cli.flags import AsJson
from lowbit.optim.adam import AdamW

#: What `--benchmark` times. Each takes up to 2.3 GB.
_WORKLOADS = {
    "GPT-2 small, fp32": (timing.GPT2_SMALL, torch.float32),
    "GPT-2 small, bf16": (timing.GPT2_SMALL, torch.bfloat16),
    "LoRA, fp32": (timing.LORA, torch.float32),
}
_SECONDS_FOR_EACH = 3.0


def doctor(
    as_json: AsJson = False,
    benchmark: Annotated[
        bool,
        typer.Option("--benchmark", help="Also time AdamW's step beside fused torch's."),
    ] = False,
) -> None:
    """Show versions and devices, the back end that each gets and why, and its self-check."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {package: _version(package) for package in ("lowbit", "llvmlite", "triton")}
    names = _devices()
    devices = [{"device": str(x), "name": name, **_examine(x)} for x, name in names.items()]
    timed = next((x for x in names if x.type != "cpu"), torch.device("cpu"))
    if as_json:
        report: dict[str, Any] = {"versions": versions, "devices": devices}
        if benchmark:
            report["benchmark"] = [_time(workload, timed) for workload in _WORKLOADS]
        print(json.dumps(report, indent=2))
        return
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(", ".join(f"{package} {version}" for package, version in versions.items()))
    table = Table("device", "name", "back end", "self-check", "why")
    for row in devices:
        table.add_row(*row.values())
    console.print(table)
    if benchmark:
        _print_times(timed, names[timed])


def _time(workload: str, device: torch.device) -> dict[str, Any]:
    row = {"workload": workload, "device": str(device)}
    try:
        return row | timing.race(*_WORKLOADS[workload], device, _SECONDS_FOR_EACH)._asdict()
    except (MemoryError, RuntimeError) as error:  # a report is most wanted where something fails
        return row | {"error": f"{type(error).__name__}: {error}".splitlines()[0]}


def _print_times(device: torch.device, name: str) -> None:
    """As Markdown, which a bug report shows as a table."""
    print(f"\nAdamW's step on {device} ({name}):\n")
    print("| Workload | Fused torch, ms | lowbit, ms | Times as fast |\n|---|---|---|---|")
    for workload in _WORKLOADS:
        row = _time(workload, device)
        if "error" in row:
            cells = ["failed", "", "`" + re.sub("[`|]", " ", row["error"]) + "`"]
        else:
            milliseconds = 1e3 * row["fused_seconds"], 1e3 * row["our_seconds"]
            cells = [f"{value:.2f}" for value in (*milliseconds, row["speed"])]
        print(f"| {' | '.join([workload, *cells])} |", flush=True)


def _version(package: str) -> str:
    """Without importing it, which is what may be broken. Triton has several distributions."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        providers = metadata.packages_distributions().get(package)
        return metadata.version(providers[0]) if providers else "not installed"


def _devices() -> dict[torch.device, str]:
    vectors = torch.backends.cpu.get_cpu_capability()
    cpu = f"{_processor()}, {vectors}, {torch.get_num_threads()} threads"
    found = {torch.device("cpu"): cpu}
    for kind in ("cuda", "xpu"):
        module = torch.get_device_module(kind)
        for index in range(module.device_count() if module.is_available() else 0):
            found[torch.device(kind, index)] = module.get_device_name(index)
    if torch.backends.mps.is_available():
        found[torch.device("mps")] = "Apple GPU"
    return found


def _processor() -> str:
    """LLVM's name for it tells the generation, on which the kernel's speed depends."""
    try:
        from lowbit.backends.cpu import jit

        return f"{platform.machine()} {jit.host().cpu}"
    except Exception:  # `_examine` reports a broken llvmlite
        return platform.machine()


def _examine(device: torch.device) -> dict[str, str]:
    """Take a real step of the default AdamW, which compiles and checks its kernel."""
    name, earlier = COMPILED.get(device.type, "torch"), len(fallbacks())
    try:
        param = torch.nn.Parameter(torch.zeros(16, 256, device=device))
        param.grad = torch.ones_like(param)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "a lowbit kernel")  # the report says it
            AdamW([param], backend=name).step()
    except BackendError as error:
        fallback = "torch, on the CPU" if name == "torch" else "torch"
        return {"backend": fallback, "self_check": "failed", "why": str(error)}
    except RuntimeError as error:
        return {"backend": "none", "self_check": "not run", "why": f"the device failed: {error}"}
    if slower := fallbacks()[earlier:]:
        return {"backend": name, "self_check": "passed without estimates", "why": slower[0]}
    if name == "torch":
        why = f"{device.type} has no compiled back end, and its results agree with the CPU's"
    else:
        why = "its kernel compiled, and agrees with the torch back end"
    return {"backend": name, "self_check": "passed", "why": why}
