"""What is saved for others holds floats, opens without lowbit, and resumes exactly."""

import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from int8 import file_behind, plain_copy, quantized
from table import assert_identical, needs_llvm
from tiny import tiny_model, tiny_trainer

import lowbit
from lowbit.frameworks import savers
from lowbit.integrations.transformers import attach
from lowbit.state import mapped
from lowbit.state.int8 import floats
from lowbit.state.int8.tensor import Int8Weight
from lowbit.weights import quantize_unseen

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
pytestmark = [needs_llvm, pytest.mark.filterwarnings("ignore::UserWarning:(torch|peft|lightning)")]

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 1}
MODELS = {
    "LlamaForCausalLM": {"vocab_size": 64, "tie_word_embeddings": True},
    "GPTNeoXForCausalLM": {"vocab_size": 64},
    "MixtralForCausalLM": {"vocab_size": 64, "num_key_value_heads": 2, "num_local_experts": 2},
    "ViTModel": {"image_size": 8, "patch_size": 4},
}
FROZEN = Path(__file__).parents[1] / "frozen" / "release-0.2.0"


def built(name="LlamaForCausalLM", dtype=torch.float32):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    return kind(kind.config_class(**SIZES, **MODELS[name])).to(dtype)


def explicit(model):
    lowbit.quantize_weights(model, experts=True)
    return model


def unseen(model):
    quantize_unseen(model)
    return model


def contents(folder):
    return {x.name: x.read_bytes() for x in Path(folder).iterdir()}


def bytes_of(model):
    named = model.named_parameters()
    return {name: x.packed if isinstance(x, Int8Weight) else x.detach() for name, x in named}


def save_packed(model, folder, **options):
    """As release 0.2.0 did."""
    transformers.PreTrainedModel.save_pretrained.__wrapped__(model, folder, **options)


def run_python(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("convert", [explicit, unseen])
@pytest.mark.parametrize("name", MODELS)
def test_the_files_are_those_of_the_plain_model(name, convert, tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "SMALLEST", 1024)
    monkeypatch.setattr(mapped, "PIECE", 1000)
    model = convert(built(name, torch.bfloat16))
    is_stacked = [x.dim() == 3 for x in model.parameters() if isinstance(x, Int8Weight)]
    assert any(is_stacked) == ("Mixtral" in name)
    for folder, saved in {"ours": model, "plain": plain_copy(model)}.items():
        saved.save_pretrained(tmp_path / folder, max_shard_size="50KB")
    assert contents(tmp_path / "ours") == contents(tmp_path / "plain")
    loaded = type(model).from_pretrained(tmp_path / "ours")
    assert_identical(bytes_of(convert(loaded)), bytes_of(model))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_writer_gets_mapped_tensors_even_where_transformers_splits_them(tmp_path, monkeypatch):
    def write(tensors, *_, **__):
        names.extend(file_behind(x) for key, x in tensors.items() if "experts" in key)

    names = []
    monkeypatch.setattr(mapped, "SMALLEST", 1024)
    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", write)
    explicit(built("MixtralForCausalLM")).save_pretrained(tmp_path)
    assert [".lowbit-" in name for name in names] == [True] * 6


def test_copies_and_given_state_dicts_are_saved_as_floats_too(tmp_path):
    model = explicit(built())
    plain_copy(model).save_pretrained(tmp_path / "plain")
    copy.deepcopy(model).save_pretrained(tmp_path / "copy")
    model.save_pretrained(tmp_path / "given", state_dict=(given := model.state_dict()))
    assert (
        contents(tmp_path / "plain") == contents(tmp_path / "copy") == contents(tmp_path / "given")
    )
    assert (
        given["lm_head.weight"].dtype == model.state_dict()["lm_head.weight"].dtype == torch.uint8
    )
    with pytest.raises(ValueError, match="the model has none of that name"):
        model.save_pretrained(tmp_path / "other", state_dict={"other": given["lm_head.weight"]})


@pytest.mark.parametrize("convert", [explicit, unseen])
def test_an_adapter_holds_its_embeddings_and_nothing_else_is_decoded(
    convert, tmp_path, monkeypatch
):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "embed_tokens", "lm_head"])
    model = peft.get_peft_model(convert(tiny_model()), config)
    plain_copy(model).save_pretrained(tmp_path / "plain")
    decoded, decode = [], floats.of
    monkeypatch.setattr(floats, "of", lambda weight: decoded.append(weight) or decode(weight))
    tiny_trainer(tmp_path, model=model).save_model(tmp_path / "ours")
    assert len(decoded) == 2
    model.save_pretrained(tmp_path / "given", state_dict=model.state_dict())
    files = {
        contents(tmp_path / x)["adapter_model.safetensors"] for x in ("plain", "ours", "given")
    }
    assert len(files) == 1


UNPICKLING = """
import pickle, sys
model = pickle.load(open(sys.argv[1] + "/pickle", "rb"))
model.save_pretrained(sys.argv[1] + "/model")
assert "peft" not in sys.modules
import peft
config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
peft.get_peft_model(model, config).save_pretrained(sys.argv[1] + "/adapter")
"""
OPENING = """
import sys
sys.modules["lowbit"] = None
import peft, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1] + "/model")
expected = torch.load(sys.argv[1] + "/logits")
torch.testing.assert_close(model(torch.tensor([[1, 2]])).logits, expected)
peft.PeftModel.from_pretrained(model, sys.argv[1] + "/adapter")
"""


def test_an_unpickled_model_and_a_later_imported_pefts_adapter_open_without_lowbit(tmp_path):
    pytest.importorskip("peft")
    model = explicit(built("GPTNeoXForCausalLM"))
    torch.save(model(torch.tensor([[1, 2]])).logits.detach(), tmp_path / "logits")
    (tmp_path / "pickle").write_bytes(pickle.dumps(model))
    run_python(UNPICKLING, tmp_path)
    run_python(OPENING, tmp_path)


def test_unpickling_a_releases_model_wraps_the_savers(monkeypatch):
    monkeypatch.setattr(savers, "wrap_all", wrap_all := mock.Mock())
    assert pickle.loads(b"clowbit.weights.moving\napply_in_place\n.")
    wrap_all.assert_called_once()


def test_diffusers_saves_floats(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "num_layers": 1, "embedding_dim": 64, "num_embeddings": 4}
    model = quantized(diffusers.PriorTransformer(**sizes))
    model.save_pretrained(tmp_path)
    loaded = diffusers.PriorTransformer.from_pretrained(tmp_path)
    assert_identical(bytes_of(quantized(loaded)), bytes_of(model))


class OwnModel(torch.nn.Module):
    """Trainer saves this one's state dict itself."""

    def __init__(self):
        super().__init__()
        self.inner = tiny_model()

    def forward(self, input_ids, labels):
        return (self.inner(input_ids, labels=labels).loss,)


@pytest.mark.parametrize(
    ("build", "convert"),
    [
        (lambda: built(dtype=torch.bfloat16), unseen),
        (lambda: built(dtype=torch.float32), explicit),
        (OwnModel, explicit),
    ],
    ids=["unseen bf16", "explicit fp32", "own model"],
)
def test_trainer_resumes_and_loads_the_best_model_to_the_bit(build, convert, tmp_path):
    class Recorder(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **others):
            seen[state.global_step] = copy.deepcopy(bytes_of(model))

    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
    ends = []
    for name, start in (("a", None), ("b", str(tmp_path / "a" / "checkpoint-2"))):

        class Scored(transformers.Trainer):
            def __init__(self, model, args, train_dataset):
                super().__init__(model, args, train_dataset=train_dataset, eval_dataset=[0])

            def evaluate(self, **_):
                return {"eval_loss": self.state.global_step}

        trainer, seen = tiny_trainer(tmp_path / name, Scored, convert(build()), **best), {}
        attach(trainer, factored=True)
        trainer.add_callback(Recorder())
        trainer.train(resume_from_checkpoint=start)
        ends.append((seen, bytes_of(trainer.model)))
    (whole, best_of_whole), (resumed, best_of_resumed) = ends
    assert_identical(resumed[4], whole[4])
    assert_identical([best_of_whole, best_of_resumed], [whole[2], whole[2]])
    assert not any(torch.equal(x, whole[4][key]) for key, x in whole[2].items() if "proj" in key)
    saved = safetensors.load_file(Path(start) / "model.safetensors")
    assert all(x.is_floating_point() for x in saved.values())


def test_accelerates_state_of_an_unseen_model_loads_in_both_kinds(tmp_path, monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    monkeypatch.setattr(mapped, "SMALLEST", 1024)
    accelerator = accelerate.Accelerator(cpu=True)
    model = accelerator.prepare(unseen(built()))
    accelerator.save_state(tmp_path)
    before = copy.deepcopy(bytes_of(model))
    model.load_state_dict({key: 2 * x for key, x in model.state_dict().items()})
    accelerator.load_state(tmp_path)
    assert_identical(bytes_of(model), before)
    safetensors.load_model(plain := built(), tmp_path / "model.safetensors")
    assert_identical(plain.state_dict(), model.state_dict())


def test_lightnings_checkpoint_of_an_unseen_model_is_plain(tmp_path, monkeypatch):
    lightning = pytest.importorskip("lightning")
    monkeypatch.setattr(mapped, "SMALLEST", 1024)
    module = lightning.LightningModule()
    module.model = unseen(built())
    trainer = lightning.Trainer(accelerator="cpu", logger=False, default_root_dir=tmp_path)
    trainer.strategy.connect(module)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    saved = torch.load(tmp_path / "last.ckpt", weights_only=True)["state_dict"]
    assert_identical(dict(saved), dict(plain_copy(module).state_dict()))


@pytest.mark.parametrize("name", MODELS)
def test_convert_decodes_a_sharded_folder(name, command):
    model = quantized(built(name, torch.bfloat16))
    save_packed(model, "in", max_shard_size="20KB")
    code, out, errors = command("convert", "in", "out")
    assert (code, "8-bit weights, decoded" in out) == (0, True), errors
    assert contents("in").keys() == contents("out").keys()
    assert_identical(bytes_of(type(model).from_pretrained("out")), bytes_of(plain_copy(model)))
    index = json.loads(Path("out/model.safetensors.index.json").read_text())
    shards = map(safetensors.load_file, Path("out").glob("*.safetensors"))
    assert index["metadata"]["total_size"] == sum(x.nbytes for s in shards for x in s.values())


def test_convert_decodes_an_adapter(command):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny_model(), peft.LoraConfig(target_modules=["lm_head"]))
    quantized(model).save_pretrained("in")
    key, path = "base_model.model.lm_head.base_layer.weight", "in/adapter_model.safetensors"
    expected = copy.deepcopy(safetensors.load_file(path))
    safetensors.save_file(expected | {key: model.state_dict()[key]}, path, {"format": "pt"})
    for source, target in (("in", "out"), (path, "alone.safetensors")):
        assert command("convert", source, target)[0] == 0
    assert_identical(safetensors.load_file("alone.safetensors"), expected)
    loaded = peft.PeftModel.from_pretrained(tiny_model(), "out")
    assert_identical(loaded.state_dict()[key], expected[key])


def test_convert_makes_a_releases_checkpoint_plain(command):
    with pytest.warns(UserWarning, match="momentum still holds rounding errors"):
        assert command("convert", FROZEN / "trainer", "out")[0] == 0
    model = transformers.AutoModelForCausalLM.from_pretrained("out")
    values = torch.cat([x.detach().flatten() for x in model.parameters()])
    assert_identical(values, torch.load("out/record")["weights"])


@pytest.mark.parametrize("damage", ["cut short", "later version"])
def test_convert_leaves_nothing_if_a_shard_is_damaged(damage, command):
    save_packed(quantized(built()), "in")
    path = Path("in/model.safetensors")
    if damage == "cut short":
        path.write_bytes(path.read_bytes()[:-100])
    else:
        tensors = copy.deepcopy(safetensors.load_file(path))
        tensors["model.embed_tokens.weight"][-16] = 2
        safetensors.save_file(tensors, path)
    code, _, errors = command("convert", "in", "out")
    assert (code != 0, "damaged" in errors) == (True, True)
    assert [x.name for x in Path().iterdir()] == ["in"]
