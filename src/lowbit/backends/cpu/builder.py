"""llvmlite's IR builder, with loops, variables and vector memory access added."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

Value: TypeAlias = Any  # llvmlite has no annotations
Type: TypeAlias = Any

I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
POINTER, VOID = ir.PointerType(), ir.VoidType()


_REDUCTIONS = {"block_max": "smax", "block_min": "smin", "block_sum": "add"}


def _mangled(type_: Type) -> str:
    if isinstance(type_, ir.VectorType):
        return f"v{type_.count}{_mangled(type_.element)}"
    return "p0" if type_ == POINTER else str(type_.intrinsic_name)


class Builder(ir.IRBuilder):  # type: ignore[misc]
    def __init__(self, module: ir.Module, name: str, result: Type, *args: Type) -> None:
        function = ir.Function(module, ir.FunctionType(result, args), name)
        function.attributes.add("nounwind")
        self._entry = ir.IRBuilder(function.append_basic_block())
        super().__init__(function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.block))

    def stack(self, type_: Type, count: int = 1) -> Value:
        """Room for `count` values. Single ones end up in registers."""
        pointer = self._entry.alloca(type_ if count == 1 else ir.ArrayType(type_, count))
        pointer.type = POINTER
        if count > 1:
            pointer.align = 64
        return pointer

    def variable(self, initial: Value) -> Value:
        pointer = self.stack(initial.type)
        self.store(initial, pointer)
        return pointer

    def at(self, pointer: Value, type_: Type, position: Value) -> Value:
        # Python 3.10 would print an enum's member by its name.
        position = I64(int(position)) if isinstance(position, int) else position
        return self.gep(pointer, [position], source_etype=type_)

    def get(self, pointer: Value, type_: Type, position: Value = 0) -> Value:
        return self.load(self.at(pointer, type_, position), typ=type_)

    def put(self, value: Value, pointer: Value, position: Value = 0) -> None:
        self.store(value, self.at(pointer, value.type, position))

    def intrinsic(self, name: str, overloads: list[Type], result: Type, *args: Value) -> Value:
        full = ".".join(["llvm", name, *map(_mangled, overloads)])
        function = self.module.globals.get(full) or ir.Function(
            self.module, ir.FunctionType(result, [arg.type for arg in args]), full
        )
        return self.call(function, args)

    def math(self, name: str, *args: Value) -> Value:
        """An intrinsic whose result has the type of its first argument."""
        return self.intrinsic(name, [args[0].type], args[0].type, *args)

    def ceil_div(self, count: Value, size: int) -> Value:
        return self.udiv(self.add(count, I64(size - 1)), I64(size))

    def combine(self, reduction: str, a: Value, b: Value) -> Value:
        """One step of a reduction, in each lane."""
        if reduction != "block_sum":
            return self.math(_REDUCTIONS[reduction], a, b)
        return self.add(a, b) if a.type.element == I32 else self.fadd(a, b)

    def combine_neighbours(self, reduction: str, vector: Value, count: int) -> Value:
        """Reduce each of `count` runs of lanes. That shares the shuffles between the runs."""
        while (lanes := vector.type.count) > count:
            even, odd = (self.pick(vector, range(i, lanes, 2)) for i in (0, 1))
            vector = self.combine(reduction, even, odd)
        return vector

    def freeze(self, value: Value) -> Value:
        """The same value, or an arbitrary one where it is poison."""
        instruction = ir.Instruction(self.block, value.type, "freeze", [value])
        self._insert(instruction)
        return instruction

    def opaque(self, value: Value) -> Value:
        """The same 32-bit vector, which the optimiser will not rewrite in terms of its origin."""
        type_ = value.type
        floats = ir.VectorType(F32, type_.count)
        return self.bitcast(self.math("arithmetic.fence", self.bitcast(value, floats)), type_)

    @contextmanager
    def forever(self) -> Iterator[Value]:
        """Repeat the body. Yields a function that leaves the loop unless its argument holds."""
        head, done = self.append_basic_block(), self.append_basic_block()
        self.branch(head)
        self.position_at_end(head)

        def only_while(condition: Value) -> None:
            rest = self.append_basic_block()
            self.cbranch(condition, rest, done)
            self.position_at_end(rest)

        yield only_while
        self.branch(head)
        self.position_at_end(done)

    @contextmanager
    def loop(self, start: Value, stop: Value, stride: int = 1) -> Iterator[Value]:
        counter = self.variable(start)
        with self.forever() as only_while:
            position = self.get(counter, I64)
            only_while(self.icmp_signed("<", position, stop))
            yield position
            self.put(self.add(position, I64(stride)), counter)

    def splat(self, value: Value, lanes: int) -> Value:
        empty = ir.VectorType(value.type, lanes)(None)
        single = self.insert_element(empty, value, I32(0))
        return self.shuffle_vector(single, empty, ir.VectorType(I32, lanes)(None))

    def iota(self, lanes: int) -> Value:
        return ir.VectorType(I32, lanes)([I32(i) for i in range(lanes)])

    def pick(self, vector: Value, lanes: Iterable[int], second: Value = None) -> Value:
        """A vector of those lanes. Those of a second vector are numbered after the first's."""
        chosen = [I32(lane) for lane in lanes]
        second = vector if second is None else second
        return self.shuffle_vector(vector, second, ir.VectorType(I32, len(chosen))(chosen))

    def joined(self, vectors: Sequence[Value]) -> Value:
        """Equally long vectors end to end, with the last repeated until they are a power of two."""
        while len(vectors) > 1:
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
            vectors = [self.pick(x, range(2 * x.type.count), y) for x, y in pairs]
        return vectors[0]

    def first_lanes(self, count: Value, lanes: int) -> Value:
        """A mask of the first `count` lanes."""
        return self.icmp_signed("<", self.iota(lanes), self.splat(self.trunc(count, I32), lanes))

    def read(self, pointer: Value, type_: Type, lanes: int, mask: Value = None) -> Value:
        """Load a vector from any address. Lanes outside the mask are zero, and never read."""
        vector = ir.VectorType(type_, lanes)
        if mask is None:
            return self.load(pointer, typ=vector, align=1)
        return self.intrinsic(
            "masked.load", [vector, POINTER], vector, pointer, I32(1), mask, vector(None)
        )

    def write(self, vector: Value, pointer: Value, mask: Value = None) -> None:
        if mask is None:
            self.store(vector, pointer, align=1)
        else:
            overloads = [vector.type, POINTER]
            self.intrinsic("masked.store", overloads, VOID, vector, pointer, I32(1), mask)
