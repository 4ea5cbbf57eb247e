"""`memory_report` and `lowbit estimate`, against what is then allocated."""

import json
import sys
from functools import partial

import pytest
import torch
from table import NATIVE, OPTIMIZERS, needs_llvm, over, train, weights
from torch import nn

import lowbit
from lowbit.gradients.gradient_tensor import holder_of
from lowbit.memory import state_bytes, tensors_in

RECIPES = {
    "fp32 state": (torch.float32, {"bits": 32}, None),
    "8-bit": (torch.float32, {}, None),
    "4-bit": (torch.float32, {"bits": 4}, None),
    "factored": (torch.float32, {"factored": True}, None),
    "factored, 4-bit": (torch.float32, {"factored": True, "bits": 4}, None),
    "factored, 2-bit": (torch.float32, {"factored": True, "bits": 2}, None),
    "bf16": (torch.bfloat16, {}, None),
    "bf16, master_bits=24": (torch.bfloat16, {"master_bits": 24}, None),
    "bf16, quantize_gradients": (torch.bfloat16, {}, lowbit.quantize_gradients),
    "bf16, step_in_backward": (torch.bfloat16, {}, lowbit.step_in_backward),
    "bf16, step_in_backward, 4-bit": (torch.bfloat16, {"bits": 4}, lowbit.step_in_backward),
    "bf16, step_in_backward, factored, 4-bit": (
        torch.bfloat16,
        {"factored": True, "bits": 4},
        lowbit.step_in_backward,
    ),
    "int8 weights, quantize_gradients": (torch.bfloat16, {}, lowbit.quantize_gradients),
    "int8 weights, quantize_gradients, factored": (
        torch.bfloat16,
        {"factored": True},
        lowbit.quantize_gradients,
    ),
    "int8 weights, step_in_backward": (torch.bfloat16, {}, lowbit.step_in_backward),
    "int8 weights, step_in_backward, factored": (
        torch.bfloat16,
        {"factored": True},
        lowbit.step_in_backward,
    ),
}


def network():
    layers = [
        nn.Linear(301, 70),
        nn.Linear(301, 70),
        nn.Conv2d(16, 40, 3),
        nn.Linear(9, 9),
        nn.Linear(80, 80),
    ]
    model = nn.Sequential(lowbit.nn.StableEmbedding(90, 64), *layers)
    model[2].weight = model[1].weight
    model[5].requires_grad_(False)
    return model


def held_by(grad):
    """Of a gradient mode's tensor, all that is in memory but a spent gradient's norm."""
    if not (holder := holder_of(grad)):
        return grad
    return [x for name, x in vars(holder).items() if name not in ("like", "_norm")]


def allocated(model, optimizer):
    sum(param.sum() for param in model.parameters()).backward()
    gradients = sum(x.nbytes for x in tensors_in([held_by(p.grad) for p in model.parameters()]))
    optimizer.step()
    return (
        sum(x.nbytes for x in tensors_in(list(model.parameters()))),
        gradients,
        state_bytes(optimizer),
    )


@pytest.mark.parametrize("name", RECIPES)
def test_a_meta_models_estimate_is_what_each_recipe_allocates(name):
    with torch.device("meta"):
        report = lowbit.memory_report(network())
    assert list(report.recipes) == list(RECIPES)
    dtype, options, mode = RECIPES[name]
    model = network().to(dtype)
    if "int8" in name:
        lowbit.quantize_weights(model)
    optimizer = lowbit.AdamW(model.parameters(), **options)
    if mode:
        mode(optimizer)
    own = lowbit.memory_report(optimizer).recipes["this optimizer"]
    assert not optimizer.state
    assert report.recipes[name] == own == allocated(model, optimizer)


@over(OPTIMIZERS, ["auto8", "auto4", "auto16", "dynamic"], NATIVE)
def test_a_meta_models_estimate_is_what_each_optimizer_allocates(setup):
    model = network()
    optimizer = setup.ours(lowbit.param_groups(model))
    estimate = lowbit.memory_report(optimizer).recipes["this optimizer"].state
    assert estimate == allocated(model, optimizer)[2]
    if setup.format == "auto8":
        recipe = "factored" if setup.row.options.get("factored") else "8-bit"
        assert lowbit.memory_report(model, setup.ours).recipes[recipe].state == estimate


def test_each_tensor_left_in_fp32_has_its_reason():
    model = network()
    model.extra = nn.ParameterList(
        weights((5000,), (64, 64)) + weights((64, 64), dtype=torch.float64)
    )
    named = dict(model.named_parameters())
    fragile = [("extra.1", named.pop("extra.1"))]
    report = lowbit.memory_report(
        lowbit.AdamW([{"params": named.items()}, {"params": fragile, "bits": 32}])
    )
    expected = {"0.weight": "StableEmbedding", "4.weight": "min_size=4096", "extra.0": "1-D"}
    for name, reason in (expected | {"extra.1": "bits=32", "extra.2": "double"}).items():
        assert reason in report.unquantized[name]
    assert report.unquantized.keys().isdisjoint({"1.weight", "3.weight", "5.weight"})
    assert "fp32 state for extra.1: its group has bits=32." in str(report)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="this torch has no grad_dtype")
@pytest.mark.parametrize("grad_dtype", [torch.float32, torch.bfloat16, None], ids=str)
def test_gradients_are_counted_in_their_own_dtype(grad_dtype):
    model = nn.Linear(128, 64, bias=False, dtype=torch.bfloat16)
    model.weight.grad_dtype = grad_dtype
    if grad_dtype is None:  # then the gradient may have any dtype
        model.weight.grad = torch.zeros(64, 128)
    optimizer = lowbit.AdamW(model.parameters())
    own = lowbit.memory_report(optimizer).recipes["this optimizer"]
    assert own == lowbit.memory_report(model).recipes["bf16"] == allocated(model, optimizer)


@pytest.mark.parametrize(
    ("options", "lengths"), [({}, [1]), ({"scheme": "affine"}, [1, 2]), ({"bits": 32}, [])]
)
def test_tensors_whose_rows_are_too_short_to_save_memory_are_pointed_out(options, lengths):
    named = {f"rows of {n}": weights((4096, n))[0] for n in (1, 2, 4, 128)}
    ours = lowbit.AdamW(named.items(), **options)
    report = lowbit.memory_report(ours)
    assert report.to_dict()["saving_nothing"] == {f"rows of {n}": n for n in lengths}
    assert ("No saving for rows of 1" in str(report)) == bool(lengths)
    train(ours, steps=1)
    for name, param in named.items():
        stored = sum(x.nbytes for key, x in ours.state[param].items() if ":" in key)
        assert (stored >= 2 * param.nbytes) == (name in report.saving_nothing)


@pytest.mark.parametrize("make", [torch.optim.AdamW, partial(torch.optim.SGD, momentum=0.9)])
def test_torchs_optimizer_is_measured_beside_ours(make):
    train(theirs := make(weights((256, 256))), steps=1)
    recipes = lowbit.memory_report(theirs).recipes
    assert recipes["this optimizer"].state == state_bytes(theirs)
    assert 3.8 < state_bytes(theirs) / recipes["8-bit"].state < 4
    with pytest.raises(TypeError, match="takes a model"):
        lowbit.memory_report(theirs.param_groups)


@needs_llvm
def test_estimate_needs_only_a_config(command, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=128, n_head=2, vocab_size=500)
    config.architectures = ["GPT2LMHeadModel"]
    config.save_pretrained(tmp_path / "gpt")
    code, out, _ = command("estimate", "gpt", "--json")
    model = transformers.GPT2LMHeadModel(config)
    *usage, _ = json.loads(out)["recipes"]["8-bit"].values()
    assert (code, tuple(usage)) == (0, allocated(model, lowbit.AdamW(model.parameters())))
    assert "per parameter" in command("estimate", "gpt", "--optimizer", "muon")[1]


@pytest.mark.parametrize("targets", ["", "q_proj,down_proj"])
def test_estimate_of_lora_on_a_4_bit_base_is_what_peft_and_bitsandbytes_hold(command, targets):
    transformers, peft, bnb = map(pytest.importorskip, ("transformers", "peft", "bitsandbytes"))
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 1, "vocab_size": 50}
    config = transformers.LlamaConfig(**sizes, architectures=["LlamaForCausalLM"])
    config.save_pretrained("llama")
    base = transformers.LlamaForCausalLM(config)
    frozen = [x.weight for x in base.model.modules() if isinstance(x, nn.Linear)]
    modules = targets.split(",") if targets else "all-linear"
    model = peft.get_peft_model(base, peft.LoraConfig(r=32, target_modules=modules))
    trained = [param for param in model.parameters() if param.requires_grad]
    weight_bytes, *rest = allocated(model, lowbit.AdamW(trained))

    def estimate(*flags):
        flags = ("--lora", 32, "--lora-targets", targets, "--json", *flags)
        return list(
            json.loads(command("estimate", "llama", *flags)[1])["recipes"]["8-bit"].values()
        )

    assert estimate()[:3] == [weight_bytes, *rest]
    for weight in frozen:
        codes, scales = bnb.functional.quantize_4bit(weight.data, blocksize=64, quant_type="nf4")
        weight_bytes += codes.nbytes + scales.absmax.nbytes - weight.nbytes
    assert estimate("--base-4bit")[:3] == [weight_bytes, *rest]
    assert estimate("--ranks", 4) == pytest.approx([x / 4 for x in estimate()], abs=3)
    assert "Activations are left out" in command("estimate", "llama", "--ranks", 4)[1]
    for flags, message in [
        (["--lora", 4, "--lora-targets", "query"], "no linear layer 'query'; it has q_proj"),
        (["--base-4bit"], "need --lora"),
        (["--experts"], "needs --optimizer Muon"),
        (["--experts", "--optimizer", "Muon"], "no stacked experts"),
    ]:
        code, _, errors = command("estimate", "llama", *flags)
        assert (code, message in errors) == (1, True)


def saved_mixture(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "moe_intermediate_size": 24, "head_dim": 8}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 4}
    sizes |= {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2, "vocab_size": 50}
    config = getattr(transformers, f"{family}Config")(**sizes, shared_expert_intermediate_size=8)
    config.architectures = [f"{family}ForCausalLM"]
    config.save_pretrained("mixture")
    return getattr(transformers, f"{family}ForCausalLM")(config)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("family", "targets"),
    [("Mixtral", ""), ("Mixtral", "q_proj,w2"), ("Qwen2Moe", ""), ("Qwen3Moe", ""), ("GptOss", "")],
)
def test_estimate_of_lora_on_stacked_experts_is_what_peft_holds(family, targets, command):
    peft, base = pytest.importorskip("peft"), saved_mixture(family)
    frozen = sum(x.weight.numel() for x in base.model.modules() if isinstance(x, nn.Linear))
    modules = targets.split(",") if targets else "all-linear"
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules=modules))
    flags = ("estimate", "mixture", "--lora", 16, "--lora-targets", targets, "--json")
    found = json.loads(command(*flags)[1])
    assert (found["trainable"], found["parameters"]) == model.get_nb_trainable_parameters()
    optimizer = lowbit.AdamW([param for param in model.parameters() if param.requires_grad])
    weight_bytes, *rest, _ = found["recipes"]["8-bit"].values()
    assert (weight_bytes, *rest) == allocated(model, optimizer)
    in_4_bits = json.loads(command(*flags, "--base-4bit")[1])["recipes"]["8-bit"]["weights"]
    assert weight_bytes - in_4_bits == pytest.approx(frozen * (4 - 4.5 / 8), abs=4)


def test_estimate_says_which_adapters_of_a_mixture_it_cannot_count(command, monkeypatch):
    pytest.importorskip("peft"), saved_mixture("Mixtral")
    for targets, message in [("q_proj,query", "no linear layer 'query'"), ("w1", "w3")]:
        code, _, errors = command("estimate", "mixture", "--lora", 4, "--lora-targets", targets)
        assert (code, errors.count("\n"), message in errors) == (1, 1, True)
    monkeypatch.setitem(sys.modules, "peft", None)
    code, _, errors = command("estimate", "mixture", "--lora", 4)
    assert (code, "pip install peft" in errors) == (0, True)


def test_estimate_stops_building_a_model_of_too_many_tensors(command, monkeypatch):
    transformers = pytest.importorskip("transformers")
    transformers.SwitchTransformersConfig(num_experts=900_000).save_pretrained("huge")
    monkeypatch.setattr("lowbit.cli.estimate._MOST_TENSORS", 100)
    code, _, errors = command("estimate", "huge")
    assert (code, "more than 100 tensors" in errors) == (1, True)
    assert nn.Linear(1, 1).weight.numel() == 1  # the limit has ended


@needs_llvm
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}', "code of its own"),
        ('{"model_type": "gpt2", "architectures": ["pipeline"]}', "has no pipeline"),
        ("{", "not a valid JSON"),
        ('{"model_type": "gpt2", "n_layer": 10000000}', "n_layer is 10,000,000"),
        ('{"model_type": "llava", "text_config": {"num_hidden_layers": 10000000}}', "at most"),
        ('{"model_type": "bert", "num_labels": 1000000000}', "num_labels is 1,000,000,000"),
        ('{"model_type": "switch_transformers", "num_experts": 1000000000}', "num_experts is"),
        ('{"model_type": "albert", "inner_group_num": 1000000000}', "inner_group_num is"),
        ('{"model_type": "gpt_neo", "attention_types": [[["local"], 1000000000]]}', "at most"),
    ],
)
def test_estimate_runs_no_code_and_fails_in_one_line(config, message, command, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(config)
    (tmp_path / "mine.py").write_text("open('it ran', 'w')")
    code, out, errors = command("estimate", tmp_path)
    assert (code, out, errors.count("\n")) == (1, "", 1)
    assert message in errors
    assert not (tmp_path / "it ran").exists()


@needs_llvm
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("./no/such/folder", "there is no such folder"),
        ("./" + "x" * 300, "there is no such folder"),
        (".", "the folder has no config.json"),
    ],
    ids=["missing", "too long", "empty"],
)
def test_estimate_says_what_is_wrong_with_a_folder(name, message, command):
    pytest.importorskip("transformers")
    code, out, errors = command("estimate", name)
    assert (code, out, errors.count("\n")) == (1, "", 1)
    assert message in errors
