"""What each instruction does. An opcode or a modifier that is not listed here raises.

Each function gets the threads, then the groups of its pattern, then the instruction's operands.
A vector operand, such as `{%r1, %r2}`, is a tuple.
"""

import operator
import re
from functools import cache

import numpy as np

from emulator import Fault, floats
from emulator.floats import with_nvidias_nans, without_subnormals
from emulator.memory import WARP
from emulator.threads import DTYPES, literal

_INT, _FLOAT = r"([us](?:16|32|64))", r"(f32|f64)"
_ANY = r"([bus](?:8|16|32|64)|f(?:16|32|64))"
_SPACE = r"(?:\.(global|shared|local)(?:::cta)?)?"

_SHARED_BY_FLOATS_AND_INTS = {"add": np.add, "sub": np.subtract, "abs": np.abs, "neg": np.negative}
_FLOAT_OPERATIONS = _SHARED_BY_FLOATS_AND_INTS | {
    "mul": np.multiply,
    "div": np.divide,
    "fma": floats.fma,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
}
_INT_OPERATIONS = _SHARED_BY_FLOATS_AND_INTS | {
    "mul.lo": np.multiply,
    "mad.lo": lambda a, b, c: a * b + c,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,  # towards zero
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "popc": np.bitwise_count,
}

_FUNCTIONS = []


@cache
def decode(name):
    """The function for an opcode, and the arguments that its modifiers give that function."""
    for pattern, function in _FUNCTIONS:
        if match := re.fullmatch(pattern, name):
            return function, match.groups()
    raise Fault(f"unknown opcode {name}")


def _opcode(pattern):
    def register(function):
        _FUNCTIONS.append((pattern, function))
        return function

    return register


def _as_vector(operand):
    return operand if isinstance(operand, tuple) else (operand,)


@_opcode(rf"(add|sub|mul|abs|neg)\.{_FLOAT}")
@_opcode(rf"(add|sub|mul|div|fma|sqrt|rcp)\.rn\.{_FLOAT}")
def _float_arithmetic(threads, name, kind, target, *sources):
    result = _FLOAT_OPERATIONS[name](*(threads.get(x, kind) for x in sources))
    threads.put(target, with_nvidias_nans(result))


@_opcode(r"(sqrt|rcp)\.approx\.ftz\.f32")
def _estimate(threads, name, target, source):
    estimate = floats.estimate_root if name == "sqrt" else floats.estimate_reciprocal
    result = estimate(without_subnormals(threads.get(source, "f32")), threads.launch.errors)
    threads.put(target, with_nvidias_nans(without_subnormals(result)))


@_opcode(r"div\.full\.f32")
def _estimate_quotient(threads, target, *sources):
    a, b = (threads.get(x, "f32") for x in sources)
    threads.put(target, with_nvidias_nans(floats.estimate_quotient(a, b, threads.launch.errors)))


@_opcode(rf"(min|max)(\.NaN)?\.{_FLOAT}")
def _float_extreme(threads, name, keeps_nan, kind, target, *sources):
    """Unlike NumPy, it takes -0 to be less than +0."""
    a, b = (threads.get(x, kind) for x in sources)
    result = getattr(np, f"{name}imum" if keeps_nan else f"f{name}")(a, b)
    of_equals = np.where(np.signbit(a) == (name == "min"), a, b)
    threads.put(target, with_nvidias_nans(np.where(a == b, of_equals, result)))


@_opcode(rf"(add|sub|mul\.lo|mad\.lo|div|min|max|abs|neg)\.{_INT}")
@_opcode(r"(and|or|xor|not|popc)\.(b16|b32|b64|pred)")
def _int_arithmetic(threads, name, kind, target, *sources):
    threads.put(target, _INT_OPERATIONS[name](*(threads.get(x, kind) for x in sources)))


@_opcode(r"(add|min|max)\.([us]16)x2")
def _arithmetic_on_pairs(threads, name, kind, target, *sources):
    halves = (threads.get(x, "b32").copy().view(DTYPES[kind]) for x in sources)
    threads.put(target, _INT_OPERATIONS[name](*halves).view(np.uint32))


@_opcode(r"(?:mul|mad)\.wide\.([us])(16|32)")
def _wide_product(threads, sign, width, target, a, b, addend="0"):
    narrow, wide = sign + width, f"{sign}{2 * int(width)}"
    product = threads.get(a, narrow).astype(DTYPES[wide]) * threads.get(b, narrow)
    threads.put(target, product + threads.get(addend, wide))


@_opcode(r"(shl|shr)\.([bus](?:16|32|64))")
def _shift(threads, name, kind, target, source, count):
    """NumPy, like PTX, treats a count beyond the width as the width."""
    counts = np.minimum(threads.get(count, "u32"), 64).astype(DTYPES[kind])
    shift = np.left_shift if name == "shl" else np.right_shift
    threads.put(target, shift(threads.get(source, kind), counts))


@_opcode(r"bfe\.([us](?:32|64))")
def _extract_bits(threads, kind, target, source, start, length):
    start, length, width = literal(start), literal(length), int(kind[1:])
    if not 0 < length <= width - start:
        raise Fault("a field that leaves its register")
    threads.put(target, threads.get(source, kind) << (width - start - length) >> (width - length))


@_opcode(r"prmt\.b32")
def _permute_bytes(threads, target, low, high, selector):
    """Each nibble of the selector picks one of eight bytes. Its top bit asks for the sign."""
    choices = np.stack([threads.get(low, "b32"), threads.get(high, "b32")], 1).view(np.uint8)
    nibbles = threads.get(selector, "b32")[:, None] >> np.arange(0, 16, 4)
    picked = np.take_along_axis(choices, nibbles & 7, 1)
    signs = (picked >> 7) * np.uint8(255)
    threads.put(target, np.where(nibbles & 8, signs, picked).view(np.uint32)[:, 0])


@_opcode(rf"setp\.(eq|ne|lt|le|gt|ge|num|nan)(u?)\.{_ANY}")
def _compare(threads, name, is_true_of_nan, kind, target, *sources):
    a, b = (threads.get(x, kind) for x in sources)
    has_nan = (a != a) | (b != b)
    if name in ("num", "nan"):
        threads.put(target, has_nan ^ (name == "num"))
    else:
        threads.put(target, np.where(has_nan, bool(is_true_of_nan), getattr(operator, name)(a, b)))


@_opcode(rf"selp\.{_ANY}")
def _select(threads, kind, target, if_true, if_false, condition):
    choices = threads.get(if_true, kind), threads.get(if_false, kind)
    threads.put(target, np.where(threads.get(condition, "pred"), *choices))


@_opcode(r"mov\.(pred)")
@_opcode(rf"(?:mov|ld\.param|cvta\.local)\.{_ANY}")
def _move(threads, kind, target, source):
    """A vector on either side holds the parts of the other side, from the lowest."""
    if isinstance(source, tuple):
        parts = [threads.get(x, f"b{int(kind[1:]) // len(source)}") for x in source]
        threads.put(target, np.stack(parts, 1).view(DTYPES[kind])[:, 0])
    elif isinstance(target, tuple):
        parts = threads.get(source, kind).copy().view(DTYPES[f"b{int(kind[1:]) // len(target)}"])
        for i, register in enumerate(target):
            threads.put(register, parts[i :: len(target)])
    else:
        threads.put(target, threads.get(source.strip("[]"), kind))


@_opcode(r"cvt\.([us]\d+)\.([us]\d+)")
@_opcode(r"cvt\.rn\.(f16|f32|f64)\.([us]\d+|f32|f64)")
@_opcode(r"cvt\.(f32|f64)\.(f16|f32)")
def _convert(threads, new_kind, kind, target, source):
    result = threads.get(source, kind).astype(DTYPES[new_kind])
    threads.put(target, with_nvidias_nans(result) if new_kind.startswith("f") else result)


@_opcode(r"cvt\.rn\.f16x2\.f32")
def _convert_pair(threads, target, high, low):
    halves = np.stack([threads.get(x, "f32").astype(np.float16) for x in (low, high)], 1)
    threads.put(target, with_nvidias_nans(halves).view(np.uint32)[:, 0])


@_opcode(r"cvt\.rzi\.([us](?:16|32))\.f32")
def _truncate(threads, kind, target, source):
    """It saturates, and NaN gives zero."""
    values, limits = threads.get(source, "f32").astype(np.float64), np.iinfo(DTYPES[kind])
    inside = np.where(np.isnan(values), 0, values).clip(limits.min, limits.max)
    threads.put(target, inside.astype(DTYPES[kind]))


@_opcode(rf"ld{_SPACE}(?:\.v[24])?\.{_ANY}")
def _load(threads, space, kind, target, address):
    """Our kernels use an address with no space only for their stack. That holds for stores too."""
    registers = _as_vector(target)
    found = threads.access(space or "local", address, len(registers) * DTYPES[kind].itemsize)
    for register, values in zip(registers, found.view(DTYPES[kind]).T, strict=True):
        threads.put(register, values)


@_opcode(rf"st{_SPACE}(?:\.v[24])?\.{_ANY}")
def _store(threads, space, kind, address, source):
    written = np.stack([threads.get(x, kind) for x in _as_vector(source)], 1).view(np.uint8)
    threads.access(space or "local", address, written.shape[1], written)


@_opcode(r"ldmatrix\.sync\.aligned\.m8n8\.x[124](\.trans)?\.shared\.b16")
def _load_matrices(threads, is_transposed, registers, address):
    """Lane 8i + r has the address of row r of matrix i. Lanes 4r to 4r + 3 get its values."""
    threads.wait_for_warp()
    rows = threads.access("shared", address, 16, among=threads.lanes < 8 * len(registers))
    matrices = _four_matrices_per_warp(rows, is_transposed)
    for i, register in enumerate(registers):
        threads.put(register, matrices[:, i].flatten().view(np.uint32))


@_opcode(r"stmatrix\.sync\.aligned\.m8n8\.x[124](\.trans)?\.shared\.b16")
def _store_matrices(threads, is_transposed, address, registers):
    threads.wait_for_warp()
    values = np.stack([threads.get(x, "b32").reshape(-1, WARP) for x in (registers * 4)[:4]], 1)
    rows = _four_matrices_per_warp(values, is_transposed).flatten().view(np.uint8).reshape(-1, 16)
    threads.access("shared", address, 16, rows, among=threads.lanes < 8 * len(registers))


def _four_matrices_per_warp(values, is_transposed):
    matrices = values.view(np.uint16).reshape(-1, 4, 8, 8)
    return matrices.swapaxes(2, 3) if is_transposed else matrices


@_opcode(r"shfl\.sync\.(bfly|idx)\.b32")
def _shuffle(threads, mode, target, source, lane, last_lane, members):
    if literal(last_lane) != WARP - 1 or (threads.get(members, "s32") != -1).any():
        raise Fault("a shuffle in part of a warp")
    threads.wait_for_warp()
    lanes = (threads.get(lane, "s32") ^ (threads.lanes if mode == "bfly" else 0)) % WARP
    first_of_warp = np.arange(len(lanes)) - threads.lanes
    threads.put(target, threads.get(source, "b32")[first_of_warp + lanes])


@_opcode(r"redux\.sync\.(add|min|max|and|or|xor)\.([bus]32)")
def _reduce(threads, name, kind, target, source, members):
    """Each lane has a mask of the lanes whose values it combines."""
    threads.wait_for_warp()
    values = threads.get(source, kind).reshape(-1, 1, WARP)
    masks = threads.get(members, "u32").reshape(-1, WARP, 1)
    is_member = (masks >> np.arange(WARP) & 1) != 0
    if (is_member != (masks == masks.swapaxes(1, 2))).any():
        raise Fault("lanes disagree about their group")
    limits = np.iinfo(values.dtype)
    neutral = {"min": limits.max, "max": limits.min, "and": limits.max}.get(name, 0)
    terms = np.where(is_member, values, values.dtype.type(neutral))
    threads.put(target, _INT_OPERATIONS[name].reduce(terms, 2, values.dtype).flatten())


@_opcode(r"bar\.warp\.sync")
def _warp_barrier(threads, members):
    threads.wait_for_warp()


@_opcode(r"bar\.sync")
def _block_barrier(threads, number):
    threads.wait_for_block()


@_opcode(r"bra(?:\.uni)?")
def _branch(threads, label):
    threads.jump(threads.launch.kernel.labels[label])


@_opcode(r"ret")
def _return(threads):
    threads.jump(len(threads.launch.kernel.instructions))
