"""The emulator itself, on short pieces of PTX: its arithmetic, and the faults that it raises."""

from fractions import Fraction

import pytest
import torch
from emulator import ERRORS, Fault
from table import needs_emulator

np = pytest.importorskip("numpy")

pytestmark = needs_emulator

BLOCK = 64  # two warps
COUNT = 64 * BLOCK

#: Thread %i loads %a, %b and %c from its row of the input, and stores %d at `%output`. It is
#: thread %t of its block, and `%shared` is the address of a word of shared memory for each thread.
_KERNEL = """
.visible .entry piece(.param .u64 input, .param .u64 output) .reqntid 64
{{
    .reg .pred %p; .reg .b16 %h; .reg .b32 %a, %b, %c, %d, %i, %t, %shared;
    .reg .b64 %input, %output;
    mov.u32 %t, %tid.x; mad.lo.u32 %i, %ctaid.x, 64, %t; mad.lo.u32 %shared, %t, 4, global_smem;
    ld.param.b64 %input, [input]; mad.wide.u32 %input, %i, 16, %input;
    ld.param.b64 %output, [output]; mad.wide.u32 %output, %i, 4, %output;
    ld.global.v4.b32 {{ %a, %b, %c, _ }}, [ %input + 0 ];
    {piece}
    st.global.b32 [%output], %d;
    ret;
}}
"""


def execute(piece, *operands, errors="seeded"):
    """The bits of %d in each thread, as int32."""
    from emulator.memory import Range
    from emulator.parsing import Kernel
    from emulator.threads import Launch

    rows, found = torch.zeros(COUNT, 4, dtype=torch.int32), torch.zeros(COUNT, dtype=torch.int32)
    for column, operand in enumerate(operands):
        rows.numpy()[:, column] = operand.view(np.int32)
    ranges = [Range.of(rows, is_writable=False), Range.of(found, is_writable=True)]
    kernel, addresses = Kernel(_KERNEL.format(piece=piece)), [x.start for x in ranges]
    Launch(kernel, COUNT // BLOCK, addresses, ranges, 4 * BLOCK, ERRORS[errors]).run()
    return found.numpy()


def random_floats(count):
    generator = np.random.default_rng(0)
    sizes = 2 ** generator.uniform(-12, 12, (count, COUNT))
    return (sizes * generator.choice([-1, 1], sizes.shape)).astype(np.float32)


def signed(number, bits=32):
    return (number + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


INTEGER_PIECES = {
    "mad.lo.s32 %d, %a, %b, %c;": lambda a, b, c: a * b + c,
    "div.s32 %d, %a, %c;": lambda a, b, c: int(Fraction(a, c)),
    "div.u32 %d, %a, %c;": lambda a, b, c: a % 2**32 // c,
    "min.u32 %d, %a, %b;": lambda a, b, c: min(a % 2**32, b % 2**32),
    "shl.b32 %d, %a, %c;": lambda a, b, c: a << c,
    "shr.s32 %d, %a, %c;": lambda a, b, c: a >> c,
    "shr.u32 %d, %a, %c;": lambda a, b, c: a % 2**32 >> c,
    "bfe.s32 %d, %a, 4, 3;": lambda a, b, c: signed(a >> 4, 3),
    "cvt.s32.s8 %d, %a;": lambda a, b, c: signed(a, 8),
    "prmt.b32 %d, %a, %b, 0x9914U;": lambda a, b, c: signed(a & 0xFF00 | b & 0xFF, 16),
    "mov.b32 {_, %h}, %a; mov.b32 %d, {%h, 1};": lambda a, b, c: a >> 16 & 0xFFFF | 0x10000,
    "mov.b32 %d, 7; setp.lt.s32 %p, %a, %b; @!%p mov.b32 %d, %c;": (
        lambda a, b, c: 7 if a < b else c
    ),
}


@pytest.mark.parametrize(("piece", "truth"), INTEGER_PIECES.items(), ids=list(INTEGER_PIECES))
def test_integer_arithmetic_is_pythons(piece, truth):
    generator = np.random.default_rng(0)
    a, b = generator.integers(-(2**31), 2**31, (2, COUNT), np.int32)
    c = generator.integers(1, 40, COUNT, np.int32)
    expected = map(truth, a.tolist(), b.tolist(), c.tolist())
    assert execute(piece, a, b, c).tolist() == list(map(signed, expected))


def test_a_fused_multiply_add_rounds_once():
    a, b, c = random_floats(3)
    c[::2] = -(a * b)[::2]
    # This sum is just below a tie, and rounding it to float64 first would put it on the tie.
    a[1], b[1], c[1] = 1 + 2.0**-23, 2.0**-24 - 2.0**-47, 1 + 2.0**-23
    found = execute("fma.rn.f32 %d, %a, %b, %c;", a, b, c).view(np.float32)
    neighbours = [np.nextafter(found, np.float32(end)) for end in (-np.inf, np.inf)]
    for row in np.stack([a, b, c, found, *neighbours], 1)[:500].tolist():
        x, y, z, *candidates = map(Fraction, row)
        distances = [abs(x * y + z - candidate) for candidate in candidates]
        assert distances[0] == min(distances)


@pytest.mark.parametrize(
    ("piece", "a", "b", "bits"),
    [
        ("add.f32 %d, %a, %b;", np.inf, -np.inf, 0x7FFFFFFF),
        ("max.f32 %d, %a, %b;", np.nan, 1, 0x3F800000),
        ("max.NaN.f32 %d, %a, %b;", np.nan, 1, 0x7FFFFFFF),
        ("min.f32 %d, %a, %b;", 0.0, -0.0, 0x80000000),
        ("setp.ne.f32 %p, %a, %b; selp.b32 %d, 1, 0, %p;", np.nan, 1, 0),
        ("setp.geu.f32 %p, %a, %b; selp.b32 %d, 1, 0, %p;", np.nan, 1, 1),
        ("cvt.rzi.s32.f32 %d, %a;", -2.9, 0, -2),
        ("cvt.rzi.s32.f32 %d, %a;", 1e30, 0, 0x7FFFFFFF),
        ("cvt.rzi.s32.f32 %d, %a;", np.nan, 0, 0),
        ("cvt.rn.f16x2.f32 %d, %a, %b;", 1, 1e5, 0x3C007C00),
        ("rcp.approx.ftz.f32 %d, %a;", -1.1e-38, 0, 0xFF800000),
        ("sqrt.approx.ftz.f32 %d, %a;", 1e-40, 0, 0),
        ("sqrt.approx.ftz.f32 %d, %a;", np.inf, 0, 0x7F800000),
        ("div.full.f32 %d, %a, %b;", 0, 3, 0),
    ],
)
@pytest.mark.parametrize("errors", ["up", "down"])
def test_special_values(piece, a, b, bits, errors):
    assert (execute(piece, np.float32(a), np.float32(b), errors=errors) == signed(bits)).all()


@pytest.mark.parametrize(("errors", "signs"), [("up", [1]), ("down", [-1]), ("seeded", [-1, 1])])
def test_estimates_reach_their_bounds_and_stay_within_them(errors, signs):
    a, b = random_floats(2)
    wide = a.astype(np.float64)
    for piece, truth, most_ulps in [
        ("rcp.approx.ftz.f32 %d, %a;", 1 / wide, 1),
        ("div.full.f32 %d, %a, %b;", wide / b, 2),
    ]:
        ulps = execute(piece, a, b, errors=errors) - truth.astype(np.float32).view(np.int32)
        assert {ulps.min(), ulps.max()} == {sign * most_ulps for sign in signs}
    roots = execute("sqrt.approx.ftz.f32 %d, %a;", abs(a), errors=errors).view(np.float32)
    shares = (roots / np.sqrt(abs(wide)) - 1) * 2**23
    assert abs(shares).max() <= 1
    assert [sign for sign in (-1, 1) if (sign * shares).max() > 0.95] == signs


def test_a_seeded_error_depends_on_the_operands_alone():
    a, b = random_floats(2)
    piece = "div.full.f32 %d, %a, %b;"
    assert (execute(piece, a, b) == execute(piece, a[::-1], b[::-1])[::-1]).all()


def exchange(distance, barrier):
    """Through shared memory, each thread gets the number of the thread `%i ^ distance`."""
    return f"""
        st.shared.b32 [%shared], %i; {barrier}
        xor.b32 %shared, %shared, {4 * distance}; ld.shared.b32 %d, [%shared];
    """


@pytest.mark.parametrize(
    ("piece", "truth"),
    [
        ("shfl.sync.bfly.b32 %d, %i, 5, 31, -1;", lambda i: i ^ 5),
        ("shfl.sync.idx.b32 %d, %i, 5, 31, -1;", lambda i: i // 32 * 32 + 5),
        ("redux.sync.max.s32 %d, %i, -1;", lambda i: i | 31),
        (exchange(1, "bar.warp.sync -1;"), lambda i: i ^ 1),
        (exchange(32, "bar.sync 0;"), lambda i: i ^ 32),
        (
            "st.shared.b32 [global_smem], 7; bar.sync 0; ld.shared.b32 %d, [global_smem];",
            lambda i: 7,
        ),
        (
            "mov.b32 %d, 0; $top: add.s32 %d, %d, 1; setp.le.s32 %p, %d, %ctaid.x; @%p bra $top;",
            lambda i: i // BLOCK + 1,
        ),
    ],
    ids=["butterfly", "index", "reduction", "lanes", "warps", "equal-writes", "uneven-loop"],
)
def test_threads_work_together(piece, truth):
    assert execute(piece).tolist() == list(map(truth, range(COUNT)))


@pytest.mark.parametrize(
    ("piece", "message"),
    [
        ("ld.global.v2.b32 {%c, %d}, [%input+4];", "misaligned 8-byte access"),
        ("ld.global.b8 %d, [%input+-1];", "outside global memory"),
        ("st.global.b8 [%output+4], 0;", "outside global memory"),
        ("ld.shared.b32 %d, [%shared+4];", "outside shared memory"),
        ("st.global.b32 [%input], %a;", "only to be read"),
        (exchange(1, ""), "lanes race for shared memory"),
        (exchange(32, "bar.warp.sync -1;"), "warps race for shared memory"),
        ("st.shared.b32 [global_smem], %t;", "warps race for shared memory"),
        (
            "setp.eq.s32 %p, %i, 63; @%p ld.global.b32 %d, [%output+4]; bar.sync 0;",
            "blocks race for global memory",
        ),
        ("setp.eq.s32 %p, %t, 0; @%p bar.sync 0;", "some threads skip"),
        ("setp.eq.s32 %p, %t, 0; @%p ret;", "splits a block"),
        ("add.ftz.f32 %d, %a, %b;", "unknown opcode add.ftz.f32"),
        ("mov.b32 %d, %clock;", "unknown operand %clock"),
    ],
    ids=lambda text: text.strip()[:30],
)
def test_faults_raise(piece, message):
    with pytest.raises(Fault, match=message):
        execute(piece)
