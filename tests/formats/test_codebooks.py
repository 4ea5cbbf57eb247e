import copy
import math
import pickle

import pytest
import torch
from table import (
    assert_identical,
    error,
    params_of,
    run_python,
    slow_after,
    snapshot,
    train,
    twins,
    weights,
)

import lowbit

SAMPLES = {
    "normal": lambda: torch.randn(400, 512),
    "heavy tails": lambda: torch.randn(400, 512) ** 3,
    "positive": lambda: torch.randn(400, 512).exp(),
    "negative": lambda: -torch.rand(400, 512),
}


def quantization_error(values, bits, scheme):
    return error(lowbit.quantize(values, bits, scheme, block_size=128).dequantize(), values)


@pytest.mark.parametrize("kind", slow_after(1, SAMPLES))
@pytest.mark.parametrize("bits", [4, 8])
def test_a_codebook_beats_the_fixed_tables_on_new_samples(kind, bits):
    codebook, fresh = lowbit.fit_codebook(SAMPLES[kind](), bits), SAMPLES[kind]()
    best = min(quantization_error(fresh, bits, scheme) for scheme in ("dynamic", "linear"))
    assert quantization_error(fresh, bits, codebook) < best
    assert (codebook.bits, len(codebook.levels)) == (bits, 2**bits)


@pytest.mark.parametrize("kind", SAMPLES)
def test_each_free_level_is_the_mean_of_what_rounds_to_it(kind):
    blocks = SAMPLES[kind]().view(-1, 128)
    table = torch.tensor(lowbit.fit_codebook(blocks, 4).levels)
    fractions = (blocks / blocks.abs().amax(1, keepdim=True)).flatten()
    nearest = (fractions[:, None] - table).abs().argmin(1)
    free = [i for i in nearest.unique() if abs(table[i]) not in (0, 1)]
    assert len(free) >= 12
    for i in free:
        assert fractions[nearest == i].mean() == pytest.approx(table[i].item(), abs=2e-4)


def test_several_samples_count_as_their_rows_together():
    values = torch.randn(30, 200)
    assert lowbit.fit_codebook(iter(values.split(7)), 4) == lowbit.fit_codebook(values, 4)


@pytest.mark.parametrize("values", [[1.0], [-2.0, 0.0], [4.0, 1.0, -3.0], [1.0, 1e-30, -1e-30]])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_few_distinct_values_are_kept(values, bits):
    values = torch.tensor(values)
    found = lowbit.quantize(values, bits, lowbit.fit_codebook(values, bits)).dequantize()
    torch.testing.assert_close(found, values, rtol=0, atol=1e-11)


@pytest.mark.parametrize(
    ("samples", "options", "raised", "message"),
    [
        (torch.zeros(9), {}, ValueError, "not all zero"),
        ([], {}, ValueError, "not all zero"),
        (torch.tensor([1.0, math.nan]), {}, ValueError, "finite"),
        (torch.ones(9), {"bits": 16}, ValueError, "one of 4, 8, not 16"),
        (torch.ones(9), {"block_size": 7}, ValueError, "block_size must be"),
        ([1.0, 2.0], {}, TypeError, "tensor, not a float"),
        (None, {}, TypeError, "tensor, not a NoneType"),
    ],
)
def test_fit_codebook_refuses_bad_samples_and_options(samples, options, raised, message):
    with pytest.raises(raised, match=message):
        lowbit.fit_codebook(samples, **options)


def test_a_codebook_that_cannot_serve_is_refused():
    positive = lowbit.fit_codebook(torch.rand(999))
    with pytest.raises(ValueError, match="no negative level"):
        lowbit.AdamW(weights((16, 512)), scheme=positive)
    with pytest.raises(ValueError, match="no negative level"):
        lowbit.quantize(torch.randn(9), scheme=positive)
    with pytest.raises(ValueError, match="neither fitted nor loaded"):
        lowbit.quantize(torch.randn(9), scheme="codebook8-0123456789abcdef")
    with pytest.raises(ValueError, match="bits must be one of 4, 32, not 8"):
        lowbit.SGD(weights((16, 512)), scheme=lowbit.fit_codebook(torch.randn(999), 4))


def trained(power=1):
    codebook = lowbit.fit_codebook(torch.randn(9999) ** power, 4)
    optimizer = lowbit.AdamW(weights((16, 512)), bits=4, scheme=codebook.name)
    train(optimizer)
    return optimizer


@pytest.mark.slow
@pytest.mark.parametrize("pending", [False, True], ids=["steady", "pending change"])
def test_the_table_travels_to_a_process_that_never_fitted_it(tmp_path, pending):
    first = trained()
    if pending:
        first.param_groups[0]["scheme"] = lowbit.fit_codebook(torch.randn(999) ** 3, 4)
    [param] = params_of(first)
    torch.save((param, param.grad, first.state_dict()), tmp_path / "saved.pt")
    (tmp_path / "pickled").write_bytes(pickle.dumps(first))
    first.step()
    for load in (
        "optimizer = lowbit.AdamW([param]); optimizer.load_state_dict(saved)",
        "optimizer = pickle.loads((folder / 'pickled').read_bytes())",
    ):
        script = f"""
            import lowbit, os, pathlib, pickle
            folder = pathlib.Path(os.environ["FOLDER"])
            param, grad, saved = torch.load(folder / "saved.pt", weights_only=True)
            {load}
            [param] = optimizer.param_groups[0]["params"]
            param.grad = grad
            optimizer.step()
            torch.save(([param.detach()], optimizer.state_dict()), folder / "result.pt")
        """
        run_python(script, FOLDER=str(tmp_path))
        assert_identical(torch.load(tmp_path / "result.pt"), snapshot(first))


@pytest.mark.slow
def test_pickles_carry_a_table_that_no_group_holds(tmp_path):
    values = torch.randn(999)
    books = [lowbit.fit_codebook(values**power) for power in (1, 3)]
    packed = lowbit.quantize(values, scheme=books[0])
    optimizer = lowbit.SGD([{"params": weights((4,)), "scheme": "auto"}], scheme=books[1])
    (tmp_path / "pickled").write_bytes(pickle.dumps((packed, packed.dequantize(), optimizer)))
    script = """
        import os, pickle
        packed, values, optimizer = pickle.load(open(os.environ["FILE"], "rb"))
        optimizer.add_param_group({"params": torch.zeros(3)})
        print(torch.equal(packed.dequantize(), values), optimizer.param_groups[1]["scheme"])
    """
    assert run_python(script, FILE=str(tmp_path / "pickled")).split() == ["True", books[1].name]


def test_torch_gets_no_codebook():
    assert "codebooks" not in trained().dense_state_dict()["param_groups"][0]


@pytest.mark.parametrize(
    "spoil", [lambda t: t[::-1], lambda t: t[1:], lambda t: (math.nan, *t[1:]), lambda t: 7, str]
)
def test_a_damaged_table_is_refused(spoil):
    optimizer = trained()
    before, saved = snapshot(optimizer), copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][0]["codebooks"] = [spoil(saved["param_groups"][0]["codebooks"][0])]
    with pytest.raises(ValueError, match=r"group 0: .*codebook"):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)


def test_a_checkpoint_brings_its_own_table():
    first, second = trained(), trained(power=3)
    params_of(second)[0].data.copy_(*twins(params_of(first)))
    with pytest.warns(UserWarning, match="scheme='codebook4-"):
        second.load_state_dict(first.state_dict())
    train(first, second)
    assert_identical(params_of(second), params_of(first))
