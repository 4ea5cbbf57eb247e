"""Products, slices, indexing and copies: right against plain tensors, and never decoded whole."""

import pytest
import torch
from int8 import GROUPED_MM, Network, plain_copy, quantized, tokens
from table import DEVICE, assert_identical
from test_experts import mixture
from torch import nn
from torch.nn import functional

import lowbit
from lowbit.state.int8 import multiply, packing, window
from lowbit.state.int8.tensor import Int8Weight

PANEL_BYTES = 16_000
ROWS, COLUMNS = 150, 300


@pytest.fixture
def decoded(monkeypatch):
    """The bytes of everything that is decoded."""
    sizes, decode_into = [], packing.decode_into

    def watched(out, *arguments):
        sizes.append(out.nbytes)
        decode_into(out, *arguments)

    monkeypatch.setattr(packing, "decode_into", watched)
    return sizes


@pytest.fixture
def in_panels(monkeypatch, decoded):
    """Panels are small, and the test fails if anything larger is decoded."""
    monkeypatch.setattr(window, "PANEL_BYTES", PANEL_BYTES)
    yield
    assert max(decoded, default=0) <= PANEL_BYTES


def pair(shape=(ROWS, COLUMNS), dtype=torch.float32):
    """An 8-bit weight and its values, which are decoded here without lowbit's help."""
    weight = Int8Weight.of(torch.randn(shape) * torch.rand(shape[-1]), dtype)
    codes, scales = weight.window[:2]
    steps = (scales.float() * (1 / 127)).repeat_interleave(128, 1)[:, : codes.shape[1]]
    values = (codes * steps).view(shape)
    if dtype.itemsize == 2:  # lowbit rounds ties away from zero
        values = torch.nextafter(values, 2 * values)
    return nn.Parameter(weight), nn.Parameter(values.to(dtype))


#: Each gets a weight, and a function that makes the other tensors. `n` is the number of tokens.
PRODUCTS = {
    "linear": lambda w, new, n: functional.linear(new(n, COLUMNS), w, new(ROWS)),
    "Conv1D": lambda w, new, n: torch.addmm(new(COLUMNS), new(n, ROWS), w),
    "scaled": lambda w, new, n: torch.addmm(new(n, 1), new(n, ROWS), w, beta=0.5, alpha=-2),
    "on the left": lambda w, new, n: torch.addmm(new(n), w, new(COLUMNS, n), alpha=2),
    "vector": lambda w, new, n: w.T @ new(ROWS),
    "strided batch": lambda w, new, n: new(n, 2, COLUMNS).transpose(0, 1) @ w.detach().T,
    "some rows": lambda w, new, n: new(n, 100) @ w[20:120],
    "some columns": lambda w, new, n: new(n, 200) @ w[:, 70:270].T,
    "every other row": lambda w, new, n: new(n, ROWS // 2) @ w[::2],
    "stack": lambda w, new, n: torch.bmm(new(3, n, 50), w.view(3, 50, COLUMNS)),
    "stack on the left": lambda w, new, n: new(1).baddbmm(w.view(3, 50, -1), new(3, COLUMNS, n)),
    "no tokens": lambda w, new, n: functional.linear(new(0, COLUMNS), w),
    "nothing to sum": lambda w, new, n: torch.addmm(new(COLUMNS), new(n, 0), w[:0]),
}


def results(product, weight, count, dtype):
    """The product and all gradients. The inputs are the same numbers in any dtype."""
    generator, inputs = torch.Generator(DEVICE).manual_seed(0), []

    def numbers(*shape):
        return torch.randn(shape, generator=generator).bfloat16().to(dtype)

    def new(*shape):
        inputs.append(numbers(*shape).requires_grad_())
        return inputs[-1]

    out = product(weight, new, count)
    out.backward(numbers(*out.shape))
    return [out.detach(), *(x.grad for x in (*inputs, weight) if x.grad is not None)]


@pytest.mark.parametrize("count", [1, 3, 9])
@pytest.mark.parametrize(
    ("dtype", "has_bf16"),
    [(torch.float32, 0), (torch.float16, 0), (torch.bfloat16, 0), (torch.bfloat16, 1)],
    ids=["fp32", "fp16", "bf16 as fp32", "bf16"],
)
def test_products_and_their_gradients_are_as_exact_as_plain_ones(
    dtype, has_bf16, count, in_panels, monkeypatch
):
    monkeypatch.setattr(multiply, "cpu_has_bf16_products", lambda: has_bf16)
    for name, product in PRODUCTS.items():
        weight, plain = pair(dtype=dtype)
        exact = results(product, nn.Parameter(plain.detach().double()), count, torch.float64)
        found, usual = (results(product, x, count, dtype) for x in (weight, plain))
        for ours, theirs, truth in zip(found, usual, exact, strict=True):
            assert (type(ours), ours.dtype, ours.shape) == (torch.Tensor, dtype, theirs.shape)
            allowed = 1.2 * (theirs - truth).norm() + 3e-7 * truth.norm()
            assert (ours - truth).norm() <= allowed, name


def test_products_write_where_they_are_told_to_and_ignore_an_addend_with_beta_0(in_panels):
    x, found = torch.randn(9, ROWS), []
    for weight in map(torch.detach, pair()):
        out, total = torch.ones(COLUMNS, 9).T, torch.ones(9, COLUMNS)
        assert torch.addmm(out, x, weight, alpha=-1, out=out) is out
        ignored = torch.addmm(torch.tensor(torch.nan), x, weight, beta=0)
        found.append([out, total.addmm_(x, weight, beta=2), ignored])
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(2, 299), (2, 1, 300), (300,)])
def test_a_bad_product_raises_as_torchs_does(shape):
    weight, _ = pair()
    with pytest.raises(RuntimeError, match=r"cannot be multiplied|must be a matrix"):
        torch.mm(torch.randn(shape), weight.T)
    with pytest.raises(RuntimeError, match="dtype"):
        torch.randn(2, ROWS).double() @ weight


@pytest.mark.parametrize("name", ["linear", "Conv1D", "strided batch", "stack"])
def test_autocast_makes_no_copy(name, in_panels):
    with torch.autocast(DEVICE, torch.bfloat16):
        found, expected = (results(PRODUCTS[name], x, 9, torch.float32) for x in pair())
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - theirs).norm() <= 1e-3 * theirs.norm()  # bf16's ties may differ


def test_second_derivatives_are_those_of_a_plain_weight(in_panels):
    x, found = torch.randn(9, COLUMNS, requires_grad=True), []
    for weight in pair(dtype=torch.float64):
        loss = functional.linear(x.double(), weight).sin().sum()
        [slope] = torch.autograd.grad(loss, x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), [x, weight]))
    torch.testing.assert_close(*found)


def picks(*values):
    return torch.tensor(values)


READS = {
    "a row": lambda w: w[:1].clone(),
    "an element": lambda w: w[-1, 7].clone(),
    "columns": lambda w: w[..., 5:9] + 1,
    "strided": lambda w: w.mT[..., 3::7, ::5].contiguous(),
    "nothing": lambda w: w[:0].clone(),
    "wider": lambda w: w.double(),
    "transposed copy": lambda w: w.mT.clone(),
    "copy into": lambda w: torch.empty(w.mT.shape).mT.copy_(w),
    "zeros": lambda w: torch.zeros_like(w.mT),
    "new": lambda w: w.new_ones(3),
    "rows": lambda w: w[picks([2], [-1])],
    "mask": lambda w: w[torch.arange(len(w)) == 2],
    "pairs": lambda w: w[picks(0, 2), picks(9, -1)],
    "picked columns": lambda w: w[..., picks(1, -1)],
    "selected rows": lambda w: w.index_select(0, picks(2, 0)),
    "no rows": lambda w: w.index_select(0, picks(0)[:0]),
    "selected from a transpose": lambda w: w.mT.index_select(-2, picks(30, 0)),
    "gathered": lambda w: w.gather(-1, torch.full((*w.shape[:-1], 1), 33)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(ROWS, COLUMNS), (9, 12, 140), (30, 20, 40)], ids=str)
def test_slices_indexing_and_copies_give_the_plain_values(shape, dtype, in_panels):
    weight, plain = map(torch.detach, pair(shape, dtype))
    for name, read in READS.items():
        found, expected = read(weight), read(plain)
        assert (type(found), found.dtype) == (torch.Tensor, expected.dtype), name
        assert torch.equal(found, expected), name
        assert found.is_contiguous() == expected.is_contiguous(), name


def test_one_row_of_a_large_layer_decodes_one_row(decoded):
    shape = 16_000, 4096
    weight = Int8Weight(
        torch.zeros(packing.packed_size(shape), dtype=torch.uint8), shape, torch.half
    )
    assert not (weight[:1] * 2).any()
    assert decoded == [4096 * 2]


def test_an_index_out_of_range_raises():
    weight, _ = pair()
    for read in (lambda w: w[picks(ROWS)], lambda w: w.index_select(1, picks(-1))):
        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
            read(weight.cpu() if weight.is_cpu else pytest.skip("a GPU would assert"))


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_meta_device_gives_the_shapes(name):
    weight = Int8Weight.of(torch.empty(ROWS, COLUMNS, device="meta"))
    found, expected = (
        PRODUCTS[name](x, lambda *shape: torch.empty(shape, device="meta"), 5)
        for x in (weight, weight.clone())
    )
    assert (found.shape, found.is_meta) == (expected.shape, True)


@pytest.mark.slow
def test_a_compiled_model_keeps_no_decoded_weight_and_takes_any_number_of_tokens():
    plain, saved = plain_copy(model := quantized(Network())), []
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for batch in (tokens(), tokens()[:2, :5]):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            losses = compiled(batch), plain(batch)
        torch.testing.assert_close(*losses)
        sum(losses).backward()
    torch.testing.assert_close(*([x.grad for x in m.parameters()] for m in (model, plain)))
    own = {x.untyped_storage().data_ptr() for x in plain.parameters()}
    large = [x for x in saved if x.numel() >= 10_000 and x.untyped_storage().data_ptr() not in own]
    assert large
    assert not any(x.is_floating_point() for x in large)


def torchs_loss(hidden, weight, targets):
    if not hasattr(functional, "linear_cross_entropy"):
        pytest.skip("torch has no chunked loss before 2.13")
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=8)
    return functional.linear_cross_entropy(hidden, weight, targets, options=options)


def trls_loss(hidden, weight, targets):
    function = pytest.importorskip("trl.kernels").ChunkedLogProbFunction
    return -function.apply(hidden, weight, None, targets, 1.0, 12)[0].mean()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("loss_of", [torchs_loss, trls_loss])
def test_a_chunked_loss_works_on_a_tied_head(loss_of, dtype, in_panels):
    inputs, targets = torch.randint(ROWS, (2, 13))
    found = []
    for weight in pair(dtype=dtype):
        (loss := loss_of(0.02 * functional.embedding(inputs, weight), weight, targets)).backward()
        found.append([loss, weight.grad])
    for ours, theirs in zip(*found, strict=True):
        assert (ours - theirs).norm() <= (1e-5 if dtype.itemsize == 4 else 2**-7) * theirs.norm()


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", GROUPED_MM, "fallback"])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_mixture_decodes_only_the_experts_that_it_uses(
    family, implementation, decoded, monkeypatch
):
    model = mixture(family, implementation.replace("fallback", "grouped_mm"))
    if implementation == "fallback":
        monkeypatch.setattr("transformers.integrations.moe._can_use_grouped_mm", lambda *_: False)
    lowbit.quantize_weights(model, experts=True, skip=["lm_head", "*.self_attn"])
    smallest = min(4 * x.numel() for x in model.parameters() if x.dim() == 3)
    batch = torch.randint(64, (1, 1 if implementation == "batched_mm" else 12))
    found = model(batch).logits
    found.sum().backward()
    if implementation == "batched_mm":  # it copies the two experts of each token, of four
        assert sorted(decoded)[-2:] == [smallest / 2, smallest]
    else:
        assert 0 < max(decoded) <= smallest / 2
    torch.testing.assert_close(found, plain_copy(model)(batch).logits)


def test_pefts_adapters_on_8_bit_experts_get_the_plain_gradients():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    lowbit.quantize_weights(model := peft.get_peft_model(mixture("mixtral"), config), experts=True)
    batch, found = torch.randint(64, (2, 9)), []
    for trained in (model, plain_copy(model)):
        trained(batch, labels=batch).loss.backward()
        found.append([x.grad for x in trained.parameters() if x.requires_grad])
    torch.testing.assert_close(*found)
    assert [type(x) for x in model.parameters() if x.dim() == 3] == [Int8Weight] * 2


@pytest.mark.parametrize("on_the_left", [False, True])
def test_grouped_products_take_empty_groups_and_either_side(on_the_left, in_panels):
    if not hasattr(functional, "grouped_mm"):
        pytest.skip("torch has no grouped_mm before 2.10")
    ends = torch.tensor([4, 4, 16], dtype=torch.int32)

    def product(weight, new, count):
        if on_the_left:
            return functional.grouped_mm(weight, new(160, count), offs=ends)
        return functional.grouped_mm(new(count, 48), weight, offs=ends)

    found, expected = (results(product, x, 16, torch.float32) for x in pair((3, 48, 160)))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    with pytest.raises(RuntimeError, match="offs must rise"):
        functional.grouped_mm(torch.randn(8, 48), pair((3, 48, 160))[0], offs=ends)


def test_a_copy_is_a_tensor_of_its_own():
    weight, plain = pair()
    copy = weight.clone().mul_(2)
    assert copy._base is None
    assert_identical(weight.detach().clone(), plain.detach())
