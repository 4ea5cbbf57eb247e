"""The threads of a launch. They run in step, so an instruction is one operation on arrays."""

import re
from functools import cache

import numpy as np

from emulator import Fault
from emulator.memory import POISON, SCRATCH_BASE, WARP, Accessors, Memory, Scratch

#: NumPy's dtype for each of PTX's types.
DTYPES = {
    **{f"{kind}{8 * size}": np.dtype(f"u{size}") for kind in "bu" for size in (1, 2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "pred": np.dtype(bool),
}
#: The dtype that holds the bits of each of those, as a register does.
BITS = {x: x if x.kind == "b" else np.dtype(f"u{x.itemsize}") for x in DTYPES.values()}


class Launch:
    """One run of a kernel, with what all its threads share.

    `arguments` are an int for each of its parameters, and `ranges` are the global memory that it
    may use. `shared_size` is the number of bytes of shared memory for each block.
    """

    def __init__(self, kernel, blocks, arguments, ranges, shared_size, errors):
        self.kernel, self.errors = kernel, errors
        self.arguments = dict(zip(kernel.parameters, arguments, strict=True))
        size, numbers = kernel.block_size, np.arange(blocks * kernel.block_size)
        self.memories = {
            "global": Memory("global", ranges),
            "shared": Scratch("shared", shared_size, size, len(numbers)),
            "local": Scratch("local", kernel.stack_size, 1, len(numbers)),
        }
        special = {"%ctaid.x": numbers // size, "%tid.x": numbers % size, "%laneid": numbers % WARP}
        registers = {name: values.astype(np.uint32) for name, values in special.items()}
        self.waiting = [Threads(self, numbers, registers)]

    def run(self):
        with np.errstate(all="ignore"):
            while self.waiting:
                self.waiting.pop().run()
        for memory in self.memories.values():
            memory.check_races(self.kernel.block_size)


class Threads:
    """The threads of those blocks that have taken the same branches so far.

    Attributes:
        numbers: each thread's number, counted through all the blocks of the launch.
        lanes: each thread's place in its warp.
    """

    def __init__(self, launch, numbers, registers, position=0, barriers=(0, 0)):
        self.launch, self.numbers, self.lanes = launch, numbers, numbers % WARP
        self._registers, self._position = registers, position
        self._block_barriers, self._warp_barriers = barriers
        self._active = None  # which threads execute this instruction, unless all of them do

    def run(self):
        instructions = self.launch.kernel.instructions
        while self._position < len(instructions):
            guard, execute, arguments, text = instructions[self._position]
            self._position += 1
            self._active = guard and self.get(guard.lstrip("!"), "pred") ^ guard.startswith("!")
            try:
                execute(self, *arguments)
            except Fault as fault:
                raise Fault(f"{fault}, in `{text}`") from None

    def get(self, operand, kind):
        """Each thread's value of an operand. A register wider than the type gives its low bits."""
        bits = self._registers.get(operand)
        if bits is None:
            bits = self._registers[operand] = self._initial_bits(operand)
        dtype = DTYPES[kind]
        return bits.astype(BITS[dtype], copy=False).view(dtype)

    def _initial_bits(self, operand):
        if (dtype := self.launch.kernel.dtype_of(operand)) is not None:
            return np.full(len(self.numbers), POISON, np.uint64).astype(dtype)
        value = self.launch.arguments.get(operand)
        value = literal(operand) if value is None else value
        return np.full(len(self.numbers), value % 2**64, np.uint64)

    def put(self, register, values):
        """Write to the active threads. A register that is wider than the values gets their sign."""
        if register == "_":
            return
        dtype = self.launch.kernel.dtype_of(register)
        if dtype is None or values.itemsize > dtype.itemsize:
            raise Fault(f"{register} cannot hold {values.dtype}")
        if values.dtype.kind == "f":
            values = values.view(BITS[values.dtype])
        bits = values.astype(dtype, copy=False)
        if self._active is not None:
            old = self._registers.get(register)
            bits = np.where(
                self._active, bits, self._initial_bits(register) if old is None else old
            )
        self._registers[register] = bits

    def access(self, space, operand, size, written=None, among=None):
        """Read or write `size` bytes at an operand such as `[%rd1+16]`, in the active threads."""
        base, _, offset = operand.strip("[]").partition("+")
        addresses = self.get(base, "s32" if space == "shared" else "s64") + np.int64(offset or 0)
        chosen = self._active if among is None else among
        if chosen is None or chosen.all():
            chosen = slice(None)
        accessors = Accessors(self.numbers[chosen], self._block_barriers, self._warp_barriers)
        found = np.zeros((len(self.numbers), size), np.uint8)
        found[chosen] = self.launch.memories[space].access(
            accessors, addresses[chosen], size, None if written is None else written[chosen]
        )
        return found

    def wait_for_warp(self):
        """Every instruction that a warp's lanes execute together counts as a barrier for them."""
        if self._active is not None and not self._active.all():
            raise Fault("a collective instruction that some threads skip")
        self._warp_barriers += 1

    def wait_for_block(self):
        self.wait_for_warp()
        self._block_barriers += 1

    def jump(self, target):
        """If only some blocks jump, the two parts are left with the launch, to run in turn."""
        jumps = self._active
        if jumps is None or jumps.all():
            self._position = target
        elif jumps.any():
            by_block = jumps.reshape(-1, self.launch.kernel.block_size)
            if (by_block != by_block[:, :1]).any():
                raise Fault("a branch that splits a block")
            self.launch.waiting += [self._part(jumps, target), self._part(~jumps, self._position)]
            self._position = len(self.launch.kernel.instructions)

    def _part(self, kept, position):
        registers = {name: bits[kept] for name, bits in self._registers.items()}
        barriers = self._block_barriers, self._warp_barriers
        return Threads(self.launch, self.numbers[kept], registers, position, barriers)


@cache
def literal(text):
    """The bits of a number, or the address of the start of shared memory or the stack."""
    if text in ("global_smem", "__local_depot0"):
        return SCRATCH_BASE
    if re.fullmatch(r"0[fd][0-9A-F]+", text):
        return int(text[2:], 16)
    if re.fullmatch(r"-?(0x[0-9A-Fa-f]+|\d+)U?", text):
        return int(text.rstrip("U"), 0)
    raise Fault(f"unknown operand {text}")
