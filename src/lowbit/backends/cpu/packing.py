"""Vector loads and stores of packed buffers, on a little-endian processor."""

from llvmlite import ir

from lowbit.backends.cpu.builder import I8, I16, I32, Builder, Value


def bytes_for(b: Builder, count: Value, bits: int) -> Value:
    """The bytes that hold that many codes."""
    return b.ceil_div(count, 8 // bits)


def read(b: Builder, pointer: Value, bits: int, signed: bool, lanes: int, mask: Value) -> Value:
    """As 32-bit ints. Every lane takes the word that its code is in, and shifts the code out."""
    per_word = 32 // bits
    loaded = b.read(pointer, I8, lanes * bits // 8, _byte_mask(b, mask, bits))
    words = b.bitcast(loaded, ir.VectorType(I32, lanes // per_word))
    spread = b.pick(words, [i // per_word for i in range(lanes)])
    on_top = b.shl(spread, _constants([32 - bits - i % per_word * bits for i in range(lanes)]))
    return b.opaque((b.ashr if signed else b.lshr)(on_top, b.splat(I32(32 - bits), lanes)))


def write(b: Builder, codes: Value, pointer: Value, bits: int, mask: Value) -> None:
    """`codes` is a vector of bytes. Neighbours are joined until each byte is full."""
    joined, filled = b.and_(codes, b.splat(I8(2**bits - 1), codes.type.count)), bits
    if mask is not None:
        joined = b.select(mask, joined, joined.type(None))
    while filled < 8:
        half = joined.type.count // 2
        pairs = b.bitcast(joined, ir.VectorType(I16, half))
        pairs = b.or_(pairs, b.lshr(pairs, b.splat(I16(8 - filled), half)))
        joined, filled = b.trunc(pairs, ir.VectorType(I8, half)), 2 * filled
    b.write(joined, pointer, _byte_mask(b, mask, bits))


def _byte_mask(b: Builder, mask: Value, bits: int) -> Value:
    if mask is None:
        return None
    return b.pick(mask, range(0, mask.type.count, 8 // bits))


def _constants(values: list[int]) -> Value:
    return ir.VectorType(I32, len(values))([I32(value) for value in values])
