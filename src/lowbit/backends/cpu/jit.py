"""From LLVM IR to machine code in this process. Nothing is written to disk."""

import os
import threading
from functools import cache
from typing import NamedTuple

from llvmlite import binding, ir

_lock = threading.Lock()  # LLVM's global context takes one caller at a time
if hasattr(os, "register_at_fork"):  # a child would inherit it locked, with no one to unlock it
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )

_OLDER = {"haswell": "+avx2,+fma,+f16c", "x86-64": "+sse2"}


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def has_fp16(self) -> bool:
        return self.is_arm or self.has("f16c")

    @property
    def register_lanes(self) -> int:
        return 16 if self.has("avx512f") else 8 if self.has("avx2") else 4

    def held_to(self, processor: str) -> "Target":
        """As if it were an older x86 processor, for tests and benchmarks."""
        return self._replace(cpu=processor, features=_OLDER[processor])

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


@cache
def host() -> Target:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # some systems do not list them; the processor's name implies them
        features = ""
    target = Target(binding.get_process_triple(), binding.get_host_cpu_name(), features)
    if target.is_arm and not target.has("sve"):
        # LLVM infers SVE from "sve2" or from the processor's name, but a virtual machine can
        # have either without being able to run SVE. The last entry in the list wins.
        return target._replace(features=f"{features},-sve".lstrip(","))
    return target


def optimise(module: ir.Module, target: Target) -> tuple[binding.ModuleRef, binding.TargetMachine]:
    machine = binding.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, jit=True
    )
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    # The vectors are explicit already, and these passes would only add compile time.
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    builder = binding.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(parsed, builder)
    return parsed, machine


def load(module: ir.Module, target: Target) -> binding.ExecutionEngine:
    """Compile the module. Its code lives as long as the engine does."""
    with _lock:
        # Where a security policy forbids executable memory, LLVM reports nothing and the first
        # call of the code crashes. A process can adopt such a policy at any time.
        binding.check_jit_execution()
        engine = binding.create_mcjit_compiler(*optimise(module, target))
        engine.finalize_object()
    return engine
