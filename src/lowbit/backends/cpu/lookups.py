"""Two ways to look up a vector of positions in a table."""

from collections.abc import Sequence

from llvmlite import ir

from lowbit.backends.cpu.builder import I1, I32, Builder, Type, Value


def gathered(b: Builder, levels: Sequence[float], type_: Type, positions: Value) -> Value:
    lanes, array = positions.type.count, ir.ArrayType(type_, len(levels))
    table = ir.GlobalVariable(b.module, array, b.module.get_unique_name("table"))
    table.initializer = array([type_(level) for level in levels])
    table.global_constant, table.linkage, table.unnamed_addr = True, "private", True
    addresses = b.at(table, type_, positions)
    addresses.type = ir.VectorType(ir.PointerType(), lanes)
    result, everywhere = ir.VectorType(type_, lanes), b.splat(I1(1), lanes)
    arguments = addresses, I32(4), everywhere, result(None)
    return b.intrinsic("masked.gather", [result, addresses.type], result, *arguments)


def permuted(b: Builder, levels: Sequence[float], type_: Type, positions: Value) -> Value:
    """With AVX-512, 32 fp32 levels at a time. Many processors gather several times slower."""
    lanes = positions.type.count
    if len(levels) > 2 * lanes:
        half = 1 << (len(levels) - 1).bit_length() - 1
        upper = b.icmp_unsigned(
            "!=", b.and_(positions, b.splat(I32(half), lanes)), positions.type(None)
        )
        halves = (permuted(b, part, type_, positions) for part in (levels[half:], levels[:half]))
        return b.select(upper, *halves)
    vector, padded = ir.VectorType(type_, lanes), [*levels, *[0.0] * 2 * lanes]
    low, high = (vector([type_(x) for x in padded[i : i + lanes]]) for i in (0, lanes))
    return b.intrinsic("x86.avx512.vpermi2var.ps.512", [], vector, low, positions, high)
