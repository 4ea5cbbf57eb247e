"""Saved state means what docs/formats.md says. Nothing here shares code with the formats."""

import re

import pytest
import torch
from table import EVERY_QUANTIZED, NATIVE, codes_of, over, params_of, train, values, weights

import lowbit
from lowbit.formats.dynamic import levels
from lowbit.memory import state_bytes

WIDTH = 301


def as_float(patterns):
    return patterns.int().view(torch.float32).double()


def decode(state, slot, group):
    [key] = [key for key in state if key.startswith(f"{slot}:") and key.endswith(":codes")]
    _, name, block_size, _ = key.split(":")
    bits, code = int(re.search(r"\d+", name)[0]), codes_of(state, key)[..., :WIDTH]
    top, unsigned = 2 ** (bits - 1) - 1, code % 2**bits

    def part(name):
        tensor = values(state, key.replace(":codes", f":{name}"))
        tensor = tensor.double() if tensor.is_floating_point() else tensor.int()
        return tensor.repeat_interleave(int(block_size), -1)[..., :WIDTH]

    def minifloat_level(c):
        x = as_float(0x3F800000 + (c << (24 - bits + part("exponent_bits"))))
        return torch.minimum(x - 1, x / 2)

    def log_root():
        base = ((127 - 63) << 23) + ((part("grids") >> 5) << 20)
        return as_float(base + ((unsigned - 1) << (part("grids") & 31))).where(unsigned > 0, 0)

    def minifloat():
        return code.sign() * minifloat_level(code.abs()) / minifloat_level(top) * part("scales")

    formulas = {
        "log": lambda: log_root() ** 2,
        "ratio": lambda: code / top * part("scales"),
        "uniform": lambda: code / top * part("scales"),
        "minifloat": minifloat,
        "tangent": lambda: minifloat().atan().sin() * decode(state, "square_avg", group).sqrt(),
        "dynamic": lambda: torch.tensor(levels(True, bits))[code] * part("scales"),
        "udynamic": lambda: torch.tensor(levels(False, bits))[code] * part("scales"),
        "linear": lambda: (unsigned - top) / top * part("scales"),
        "ulinear": lambda: unsigned / (2**bits - 1) * part("scales"),
        "affine": lambda: part("lows") + unsigned * part("steps"),
        "codebook": lambda: torch.tensor(group["codebooks"][0])[code] * part("scales"),
    }
    value = formulas[name.removeprefix("ratio-").partition(str(bits))[0]]()
    if name.startswith("ratio"):
        return value * (decode(state, "exp_avg_sq", group).sqrt() + part("eps"))
    return value


@over(formats=EVERY_QUANTIZED, backends=NATIVE)
def test_state_decodes_by_the_documented_formulas(setup):
    shape = (16, WIDTH) if setup.row.quantizes_matrices else (WIDTH,)
    optimizer = setup.ours(weights(shape), min_size=0)
    train(optimizer)
    [param] = params_of(optimizer)
    param.grad.view(-1, WIDTH)[::2, 0] = 1e4  # so that some blocks take coarse grids
    optimizer.step()
    saved, dense = optimizer.state_dict(), optimizer.dense_state_dict()["state"][0]
    slots = [key.split(":")[0] for key in saved["state"][0] if key.endswith(":codes")]
    per_element = {slot for slot in dense if dense[slot].numel() == param.numel()}
    assert slots
    assert setup.row.translates_state or set(slots) == per_element
    for slot in slots:
        found = decode(saved["state"][0], slot, saved["param_groups"][0])
        if slot == "z_offset":
            slot, found = "z", param.detach() + found
        elif slot == "exp_avg_ratio":
            slot, found = "exp_avg", found * dense["exp_avg_sq"].sqrt()
        torch.testing.assert_close(dense[slot].double().view(shape), found, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize(("bits", "most"), [(8, 2.06), (4, 1.07)])
def test_bytes_per_parameter_of_gpt2_small(bits, most):
    matrices = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
    layer = [*matrices, *[(out,) for _, out in matrices], *[(768,)] * 4]
    shapes = [(50257, 768), (1024, 768), *layer * 12, (768,), (768,)]
    with torch.device("meta"):
        optimizer = lowbit.AdamW(weights(*shapes), bits=bits)
        train(optimizer, steps=1)
    assert bits / 4 < state_bytes(optimizer) / 124_439_808 <= most
