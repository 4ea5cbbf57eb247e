"""`lowbit estimate --tokens`: the peak of a step, and the advice that follows from it."""

import importlib
import json
import sys
from pathlib import Path

import pytest
import torch
from int8 import needs_grouped_experts
from table import needs_llvm

from lowbit.cli.dry_run import Job, dry_run

transformers = pytest.importorskip("transformers", minversion="5")

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 4096}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
SMALLEST = "int8 weights, step_in_backward, factored"


def config_of(architecture="LlamaForCausalLM", **changes):
    kind = getattr(transformers, architecture).config_class
    return kind(**SIZES | changes, architectures=[architecture])


@pytest.fixture
def estimate(command):
    """Runs the command on a config. It gives the JSON's values, or else the text on one line."""

    def run(*flags, config=None, fails=False):
        (config or config_of()).save_pretrained("model")
        code, out, errors = command("estimate", "model", *flags)
        assert (code, errors.count("\n")) == (fails, fails), errors
        return json.loads(out) if "--json" in flags else " ".join((errors + out).split())

    return run


def at_peak(found, recipe="bf16, step_in_backward"):
    return found["recipes"][recipe]["at_peak"]


@needs_llvm
@pytest.mark.parametrize(
    ("model", "recipe", "checkpointing", "accumulation"),
    [
        ("Llama", "8-bit", False, 2),
        ("GPT2", "bf16, step_in_backward", True, 1),
        pytest.param(
            "Mixtral",
            "int8 weights, quantize_gradients, factored",
            True,
            1,
            marks=needs_grouped_experts,
        ),
    ],
)
def test_the_peak_is_near_a_real_steps(model, recipe, checkpointing, accumulation, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    bench = importlib.import_module("estimate")
    config, job = bench.config_of(model, 128, 2), bench.Job(checkpointing, False, accumulation)
    real = bench.measured(config, bench.RECIPES[recipe], job, (2, 64))
    assert bench.estimated(config, job, (2, 64))[recipe] == pytest.approx(real, rel=0.1)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_skipping_repeated_layers_changes_no_peak(checkpointing):
    """The first two layers are dense, and the other six have experts."""
    experts = {"mlp_only_layers": [0, 1], "num_experts": 4, "num_experts_per_tok": 2}
    config = config_of("Qwen3MoeForCausalLM", **experts, num_hidden_layers=8, vocab_size=64)
    with torch.device("meta"):
        model = transformers.Qwen3MoeForCausalLM(config)
    job = Job(64, checkpointing=checkpointing)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lowbit.cli.dry_run.skip_repeated_layers", lambda *_: None)
        whole = dry_run(model, job, torch.bfloat16)
    short = dry_run(model, job, torch.bfloat16)
    assert short.moments < 0.9 * whole.moments
    assert short.arrivals.keys() == whole.arrivals.keys()
    assert max(short.sizes("activations")) == max(whole.sizes("activations"))


def test_logits_are_three_fp32_copies_unless_the_loss_is_chunked(estimate):
    flags = ("--tokens", 256, "--batch", 2, "--json")
    plain, chunked = estimate(*flags), estimate(*flags, "--chunked-loss")
    assert at_peak(plain)["logits"] == pytest.approx(3 * 4 * 512 * 4096, rel=0.01)
    assert at_peak(chunked)["logits"] <= 2 * 2 * 512 * 128 + 8
    assert (plain["largest"]["item"], chunked["largest"]["item"]) == ("logits", "activations")
    assert "--chunked-loss" in plain["largest"]["remedy"]
    assert "--checkpointing" in chunked["largest"]["remedy"]
    assert all(x["peak"] == sum(x["at_peak"].values()) for x in plain["recipes"].values())


def test_attention_with_dropout_keeps_no_square_matrix(estimate):
    config = config_of(attention_dropout=0.1)
    short, long = (at_peak(estimate("--tokens", n, "--json", config=config)) for n in (512, 2048))
    assert long["activations"] == pytest.approx(4 * short["activations"], rel=0.01)


def test_a_tied_gradient_waits_for_its_second_part(estimate):
    configs = (config_of(tie_word_embeddings=x) for x in (False, True))
    untied, tied = (at_peak(estimate("--tokens", 2, "--json", config=x)) for x in configs)
    assert (untied["new_gradients"], tied["new_gradients"]) == (2 * 4096 * 128, 3 * 2 * 4096 * 128)


def test_a_job_that_accumulates_holds_all_gradients_and_never_steps_in_backward(estimate):
    flags = ("--tokens", 256, "--json")
    once = estimate(*flags)
    found = estimate(*flags, "--accumulation", 2, "--memory", "1MB")
    assert at_peak(once, "bf16")["gradients"] == 0
    assert at_peak(found, "bf16")["gradients"] == 2 * found["trainable"]
    assert all((x["peak"] is None) == ("backward" in k) for k, x in found["recipes"].items())
    assert found["fit"] is None
    assert found["largest"]["recipe"] == "int8 weights, quantize_gradients, factored"


def test_memory_picks_the_first_recipe_that_fits(estimate):
    flags = ("--tokens", 8, "--checkpointing")
    peaks = {k: x["peak"] for k, x in estimate(*flags, "--json")["recipes"].items()}

    def within(size, *more):
        return estimate(*flags, "--memory", f"{size / 1000}kB", *more)

    assert within(peaks["8-bit"], "--json")["fit"]["command"] == "lowbit run train.py"
    assert "lowbit run --master-bits 24 train.py" in within(peaks["8-bit"] - 1)
    said = within(peaks["bf16, step_in_backward, factored, 4-bit"])
    for part in (
        "--gradients backward --factored --bits 4 train.py",
        "dtype=torch.bfloat16",
        "gradient checkpointing",
        "max_grad_norm=0",
        "CUDA context",
    ):
        assert part in said
    assert "Use a chunked loss" in within(10**9, "--chunked-loss")
    assert "has to clip" in within(peaks["bf16, step_in_backward"])
    said = within(min(peaks.values()) - 1)
    assert ("No recipe fits" in said, "--offload" in said, "train.py" in said) == (
        True,
        True,
        False,
    )


def test_offloading_moves_what_a_recipe_holds_to_the_host(estimate, monkeypatch):
    monkeypatch.setattr("lowbit.backends.staging.BATCH_BYTES", 0)
    flags = ("--tokens", 8, "--accumulation", 2, "--json")
    shallow, deep = (
        estimate(*flags, config=config_of(num_hidden_layers=n))["recipes"] for n in (8, 16)
    )
    sums, floats = deep["int8 weights, quantize_gradients, factored"], deep["bf16"]
    assert sums["offload"]["host"] == sums["state"] + sums["gradients"]
    assert floats["offload"]["host"] == floats["state"]
    assert all(sum(x["offload"].values()) == x["peak"] for x in (sums, floats))
    assert floats["offload_model"]["host"] == floats["total"]
    growth = floats["offload_model"]["device"] - shallow["bf16"]["offload_model"]["device"]
    assert 0 <= growth < (floats["weights"] - shallow["bf16"]["weights"]) / 4  # only activations


@pytest.mark.slow
def test_memory_offers_to_offload_only_when_nothing_else_fits(estimate):
    config = config_of(hidden_size=2048, intermediate_size=8192, num_hidden_layers=32)
    flags = ("--tokens", 8, "--accumulation", 2, "--memory")

    def offers(size):
        found = estimate(*flags, size, "--json", config=config)["offloading"]
        assert all(x["device"] <= float(size[:-2]) * 1e9 for x in found)
        return {x["way"]: x["command"].split(" --", 1)[1] for x in found}

    assert offers("8GB") == offers("0.1GB") == {}
    smallest = "quantize-weights --gradients quantized --factored train.py"
    assert offers("1.5GB") == {"offload_model": smallest}
    assert offers("3GB")["offload"] == "quantize-weights --gradients quantized --offload train.py"
    assert "Call lowbit.offload_model(model)" in estimate(*flags, "1.5GB", config=config)


def test_recipes_with_8_bit_weights_count_stacked_experts(estimate):
    found = estimate("--json", config=config_of("MixtralForCausalLM"))
    assert found["recipes"][SMALLEST]["weights"] < 1.05 * found["parameters"]
    assert "peak" not in found["recipes"][SMALLEST]


def test_adapters_are_pefts_and_a_4_bit_base_only_shrinks_the_weights(estimate, monkeypatch):
    pytest.importorskip("peft")
    flags = ("--tokens", 64, "--lora", 4, "--memory", "1GB")
    plain, small = estimate(*flags, "--json"), estimate(*flags, "--base-4bit", "--json")
    assert plain["trainable"] == estimate("--lora", 4, "--json")["trainable"]
    assert at_peak(small)["activations"] == at_peak(plain)["activations"] > 0
    assert at_peak(small)["weights"] < at_peak(plain)["weights"]
    assert "bnb_4bit_compute_dtype=torch.bfloat16" in " ".join(small["fit"]["settings"])
    monkeypatch.setitem(sys.modules, "peft", None)
    assert "pip install peft" in estimate(*flags, fails=True)


def test_an_optimizer_is_offered_only_the_recipes_that_it_can_run(estimate):
    found = estimate("--tokens", 8, "--optimizer", "Prodigy", "--memory", "1kB", "--json")
    assert found["largest"]["recipe"] == "int8 weights, quantize_gradients"


@pytest.mark.parametrize("architecture", ["BertForMaskedLM", "BertForSequenceClassification"])
def test_an_encoders_activations_grow_with_the_batch(architecture, estimate):
    flags, config = (
        ("--tokens", 600, "--json"),
        config_of(architecture, max_position_embeddings=600),
    )
    one, two = (at_peak(estimate(*flags, "--batch", n, config=config)) for n in (2, 4))
    assert two["activations"] == pytest.approx(2 * one["activations"], rel=0.02)


def test_a_sequence_longer_than_the_config_allows_is_pointed_out(estimate):
    assert "allows only 32 tokens" in estimate(
        "--tokens", 64, config=config_of(max_position_embeddings=32)
    )


def test_a_config_cannot_name_code_for_its_experts(estimate, command):
    expected = estimate("--tokens", 8, "--json", config=config_of("MixtralForCausalLM"))
    path = Path("model/config.json")
    names = dict.fromkeys(("experts_implementation", "attn_implementation"), "someone/kernels")
    path.write_text(json.dumps(json.loads(path.read_text()) | names))
    assert json.loads(command("estimate", "model", "--tokens", 8, "--json")[1]) == expected


def test_a_pass_that_goes_on_too_long_is_stopped(estimate, monkeypatch):
    monkeypatch.setattr("lowbit.cli.timeline._MOST_MOMENTS", 20)
    attention = torch.nn.functional.scaled_dot_product_attention
    assert "more than 20 operations" in estimate("--tokens", 8, fails=True)
    assert torch.nn.functional.scaled_dot_product_attention is attention


@pytest.mark.parametrize(
    ("flags", "architecture", "message"),
    [
        (["--memory", "24GB"], "LlamaForCausalLM", "need --tokens"),
        (["--batch", 1], "LlamaForCausalLM", "need --tokens"),
        (["--tokens", 8, "--ranks", 2], "LlamaForCausalLM", "FSDP2 gathers"),
        (["--tokens", 8], "ViTForImageClassification", "takes pixel_values"),
        (["--tokens", 8], "LongformerModel", "depends on the values"),
        (["--tokens", 8, "--chunked-loss"], "BertModel", "makes no logits"),
        (["--tokens", 8, "--checkpointing"], "AlbertModel", "has no checkpointing"),
        *(
            (["--tokens", 8, f"--memory={size}"], "LlamaForCausalLM", "such as 24GB")
            for size in ("lots", "24", "", "0GB", "-1GB", "7,5GB", "nanGB", "9" * 400 + "GB")
        ),
    ],
    ids=lambda x: str(x)[:40],
)
def test_what_cannot_be_counted_is_refused_in_one_line(flags, architecture, message, estimate):
    assert message in estimate(*flags, config=config_of(architecture), fails=True)
