"""`lowbit doctor`: what is installed, and how each device will step."""

import json
import platform
from importlib import metadata

import torch
from rich.console import Console
from rich.table import Table

from lowbit.backends import COMPILED, BackendError
from lowbit.cli.flags import AsJson
from lowbit.optim.adam import AdamW


def doctor(as_json: AsJson = False) -> None:
    """Show versions and devices, the back end that each gets and why, and its self-check."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {package: _version(package) for package in ("lowbit", "llvmlite", "triton")}
    devices = [
        {"device": str(device), "name": name, **_examine(device)}
        for device, name in _devices().items()
    ]
    if as_json:
        print(json.dumps({"versions": versions, "devices": devices}, indent=2))
        return
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(", ".join(f"{package} {version}" for package, version in versions.items()))
    table = Table("device", "name", "back end", "self-check", "why")
    for row in devices:
        table.add_row(*row.values())
    console.print(table)


def _version(package: str) -> str:
    """Without importing it, which is what may be broken. Triton has several distributions."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        providers = metadata.packages_distributions().get(package)
        return metadata.version(providers[0]) if providers else "not installed"


def _devices() -> dict[torch.device, str]:
    vectors = torch.backends.cpu.get_cpu_capability()
    cpu = f"{platform.machine()}, {vectors}, {torch.get_num_threads()} threads"
    found = {torch.device("cpu"): cpu}
    for kind in ("cuda", "xpu"):
        module = torch.get_device_module(kind)
        for index in range(module.device_count() if module.is_available() else 0):
            found[torch.device(kind, index)] = module.get_device_name(index)
    if torch.backends.mps.is_available():
        found[torch.device("mps")] = "Apple GPU"
    return found


def _examine(device: torch.device) -> dict[str, str]:
    """Take a real step of the default AdamW, which compiles and checks its kernel."""
    name = COMPILED.get(device.type, "torch")
    try:
        param = torch.nn.Parameter(torch.zeros(16, 256, device=device))
        param.grad = torch.ones_like(param)
        AdamW([param], backend=name).step()
    except BackendError as error:
        fallback = "torch, on the CPU" if name == "torch" else "torch"
        return {"backend": fallback, "self_check": "failed", "why": str(error)}
    except RuntimeError as error:
        return {"backend": "none", "self_check": "not run", "why": f"the device failed: {error}"}
    if name == "torch":
        why = f"{device.type} has no compiled back end, and its results agree with the CPU's"
    else:
        why = "its kernel compiled, and agrees with the torch back end"
    return {"backend": name, "self_check": "passed", "why": why}
