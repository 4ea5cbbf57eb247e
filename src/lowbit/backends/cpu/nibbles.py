"""Vector loads and stores of packed buffers, on a little-endian processor."""

from llvmlite import ir

from lowbit.backends.cpu.builder import I8, I16, I32, I64, Builder, Value


def bytes_for(b: Builder, count: Value) -> Value:
    return b.lshr(b.add(count, I64(1)), I64(1))


def read(b: Builder, pointer: Value, signed: bool, lanes: int, mask: Value) -> Value:
    """As 32-bit ints. Every lane takes the word that its code is in, and shifts the code out."""
    loaded = b.read(pointer, I8, lanes // 2, _byte_mask(b, mask))
    words = b.bitcast(loaded, ir.VectorType(I32, lanes // 8))
    spread = b.shuffle_vector(words, words, _constants([i // 8 for i in range(lanes)]))
    on_top = b.shl(spread, _constants([28 - i % 8 * 4 for i in range(lanes)]))
    return b.opaque((b.ashr if signed else b.lshr)(on_top, b.splat(I32(28), lanes)))


def write(b: Builder, codes: Value, pointer: Value, mask: Value) -> None:
    """`codes` is a vector of bytes."""
    lanes = codes.type.count
    codes = b.and_(codes, b.splat(I8(15), lanes))
    if mask is not None:
        codes = b.select(mask, codes, codes.type(None))
    pairs = b.bitcast(codes, ir.VectorType(I16, lanes // 2))
    joined = b.or_(pairs, b.lshr(pairs, b.splat(I16(4), lanes // 2)))
    b.write(b.trunc(joined, ir.VectorType(I8, lanes // 2)), pointer, _byte_mask(b, mask))


def _byte_mask(b: Builder, mask: Value) -> Value:
    if mask is None:
        return None
    return b.shuffle_vector(mask, mask, _constants(list(range(0, mask.type.count, 2))))


def _constants(values: list[int]) -> Value:
    return ir.VectorType(I32, len(values))([I32(value) for value in values])
