"""`offload_model`, which takes the same path on a CPU as on a GPU."""

import copy
import io
import os
import subprocess
import sys

import pytest
import ranks
import torch
import torch.distributed as dist
from int8 import Network, plain_copy, quantized, tokens
from table import HANG_SECONDS, assert_identical
from torch import nn

import lowbit

pytestmark = [
    pytest.mark.slow,
    ranks.on_the_cpu,
    pytest.mark.skipif(
        torch.__version__ < "2.13", reason="offloading 8-bit weights needs torch 2.13"
    ),
]


@pytest.fixture(autouse=True)
def no_group_left():
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def train(model, optimizer, steps, loss_of=lambda model, batch: model(batch)):
    """It accumulates and clips. Returns the losses and the norms."""
    seen = []
    for step in steps:
        for part in range(2):
            (loss := loss_of(model, tokens(2 * step + part))).backward()
            seen.append(loss.item())
        seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01).item())
        optimizer.step()
        optimizer.zero_grad()
    return seen


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("gradients", [None, "quantized"])
@pytest.mark.parametrize("has_8_bits", [False, True])
def test_it_trains_saves_and_resumes_as_the_model_does_without_it(has_8_bits, gradients):
    def build(is_offloaded):
        model = copy.deepcopy(start)
        if is_offloaded:
            assert lowbit.offload_model(model, blocks=["block"]) is model
        return model, lowbit.AdamW(model.parameters(), lr=1e-3, gradients=gradients)

    start = quantized(Network()) if has_8_bits else Network()
    (model, optimizer), (single, twin) = build(True), build(False)
    assert train(model, optimizer, range(2)) == train(single, twin, range(2))
    weights, state = through_a_file((model.state_dict(), optimizer.state_dict()))
    assert {type(x) for x in weights.values()} == {torch.Tensor}
    assert_identical(weights, plain_copy(single).state_dict())

    model, optimizer = build(True)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert train(model, optimizer, [2, 3]) == train(single, twin, [2, 3])


def test_it_finds_the_blocks_of_a_transformers_model_and_saves_a_plain_one(tmp_path):
    transformers = pytest.importorskip("transformers")
    from torch.distributed.fsdp import FSDPModule

    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=50, num_attention_heads=2, tie_word_embeddings=True, **sizes
    )
    single = quantized(transformers.LlamaForCausalLM(config))
    model = lowbit.offload_model(copy.deepcopy(single))
    sharded = [name for name, x in model.named_modules() if isinstance(x, FSDPModule)]
    assert sharded == ["", "model.layers.0", "model.layers.1"]
    model.gradient_checkpointing_enable()
    with torch.no_grad():
        model(tokens())  # the optimizer must still get the parameters that are kept
    runs = [
        train(x, lowbit.AdamW(x.parameters()), range(2), lambda y, z: y(z, labels=z).loss)
        for x in (model, single)
    ]
    assert runs[0] == runs[1]
    model.save_pretrained(tmp_path)
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert opened.config.architectures == ["LlamaForCausalLM"]
    assert_identical(opened.state_dict(), plain_copy(single).state_dict())


PROGRAM = """
import torch
from int8 import Network, fit
from lowbit import offload_model

model = offload_model(Network(), blocks=["block"])
fit(model, torch.optim.AdamW(model.parameters()), range(2))
model.load_state_dict(saved := model.state_dict())
assert {type(x) for x in saved.values()} == {torch.Tensor}
Network().load_state_dict(saved)
"""


def test_lowbit_run_converts_a_model_that_the_program_offloads(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "lowbit", "run", "--quantize-weights", program]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        command, env=variables, capture_output=True, text=True, timeout=HANG_SECONDS
    )
    assert done.returncode == 0, done.stderr
    assert "(8 bits, computing in float32)" in done.stderr
    assert "Warning" not in done.stderr


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch.compile reads it of any input
def test_a_block_may_be_compiled():
    single = quantized(Network())
    model = lowbit.offload_model(copy.deepcopy(single), blocks=["block"])
    model.block.compile(backend="aot_eager")
    runs = [train(x, lowbit.AdamW(x.parameters()), range(2)) for x in (model, single)]
    assert runs[0] == pytest.approx(runs[1], rel=1e-4)


def test_a_blocks_output_may_be_changed_in_place():
    single = quantized(nn.Sequential(nn.Linear(128, 64), nn.Linear(64, 128), nn.ReLU(inplace=True)))
    model = lowbit.offload_model(copy.deepcopy(single), blocks=["0", "1"])
    inputs = torch.randn(2, 3, 128)
    for each in (model, single):
        each(inputs).sum().backward()
    assert_identical(model[0].weight.grad.to_local(), single[0].weight.grad)


def _with(**parameters):
    model = Network()
    for name, values in parameters.items():
        model.register_parameter(name, nn.Parameter(values))
    return model


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (Network, {"blocks": None}, "found no blocks"),
        (Network, {"blocks": ["blocks.*"]}, "no module of this model"),
        (Network, {"blocks": ["block", "head"]}, "'table.weight' is used both inside"),
        (Network, {"device": "cuda:99"}, "no device cuda:99"),
        (Network, {"device": "gpu"}, "CUDA device or 'cpu'"),
        (lambda: _with(gain=torch.ones(())), {}, "cannot hold 'gain'"),
        (lambda: _with(gain=torch.ones(2).half()), {}, "one dtype"),
        (lambda: Network().to("meta"), {}, "meta device"),
        (lambda: nn.ModuleDict({"block": nn.Linear(2, 2)}), {}, "ModuleDict has no forward"),
    ],
)
def test_bad_input_changes_nothing(build, options, message):
    model = build()
    before = [*model.parameters(), *map(type, model.modules())]
    with pytest.raises(ValueError, match=message):
        lowbit.offload_model(model, **{"blocks": ["block"]} | options)
    after = [*model.parameters(), *map(type, model.modules())]
    assert list(map(id, after)) == list(map(id, before))
    assert not dist.is_initialized()


def test_several_ranks_a_second_call_and_an_earlier_optimizer_are_named(monkeypatch):
    model = Network()
    with monkeypatch.context() as patch:
        patch.setenv("WORLD_SIZE", "2")
        with pytest.raises(ValueError, match="this job has 2"):
            lowbit.offload_model(model, blocks=model.block[::2])
    optimizer = lowbit.AdamW(model.parameters())
    with pytest.warns(UserWarning, match="build it after offload_model"):
        lowbit.offload_model(model, blocks=model.block[::2])
    assert set(model.parameters()).isdisjoint(optimizer.param_groups[0]["params"])
    with pytest.raises(ValueError, match="offloaded already"):
        lowbit.offload_model(model, blocks=["block"])


def test_it_trains_after_a_first_pass_in_inference_mode():
    single = quantized(Network())
    model = lowbit.offload_model(copy.deepcopy(single), blocks=["block"])
    with torch.inference_mode():
        assert model(tokens(0)) == single(tokens(0))
    found, expected = (train(x, lowbit.AdamW(x.parameters()), range(2)) for x in (model, single))
    assert found == expected


def test_moving_it_changes_nothing_and_casting_it_raises():
    model = lowbit.offload_model(quantized(Network()), blocks=["block"])
    loss, params = model(tokens(0)).item(), list(model.parameters())
    assert model.to("cpu", torch.float32) is model
    for target in (torch.bfloat16, "meta"):
        with pytest.raises(RuntimeError, match="convert it before offload_model"):
            model.to(target)
    assert list(map(id, model.parameters())) == list(map(id, params))
    assert model(tokens(0)).item() == loss


def test_an_encoder_and_decoder_generates_as_it_does_without_it():
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 64, "d_ff": 64, "num_layers": 1, "num_heads": 2, "vocab_size": 64}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    single = transformers.T5ForConditionalGeneration(config).eval()
    model, prompt = lowbit.offload_model(copy.deepcopy(single)), torch.tensor([[3, 4, 5]])
    assert_identical(*(x.generate(prompt, max_new_tokens=3) for x in (model, single)))


def test_its_optimizers_state_loads_into_a_plain_run():
    single = Network()
    model = lowbit.offload_model(copy.deepcopy(single), blocks=["block"])
    train(model, optimizer := lowbit.AdamW(model.parameters()), range(2))
    single.load_state_dict(model.state_dict())
    (twin := lowbit.AdamW(single.parameters())).load_state_dict(
        through_a_file(optimizer.state_dict())
    )
    assert train(single, twin, [2, 3]) == train(model, optimizer, [2, 3])
