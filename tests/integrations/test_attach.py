"""`attach`, on the real Trainer."""

from contextlib import nullcontext

import pytest
import torch
from table import assert_identical, is_quantized, needs_llvm, snapshot
from tiny import tiny_model, tiny_trainer

import lowbit
from lowbit.frameworks.wrappers import unwrapped
from lowbit.integrations.transformers import attach

transformers = pytest.importorskip("transformers")
pytestmark = [needs_llvm, pytest.mark.filterwarnings("ignore::UserWarning:torch")]

GIVEN = {"learning_rate": 0.2, "adam_beta1": 0.5, "adam_beta2": 0.6, "adam_epsilon": 0.01}


@pytest.mark.parametrize(
    ("optim", "optim_args", "kind", "expected"),
    [
        ("adamw_torch_fused", None, "AdamW", {"bits": 8, "betas": (0.5, 0.6), "eps": 0.01}),
        ("adamw_bnb_8bit", "master_bits=24,scheme=dynamic", "AdamW", {"scheme": "dynamic"}),
        ("adamw_torch_4bit", "block_size=64,bf16_stochastic_round=True", "AdamW", {"bits": 4}),
        ("paged_lion_32bit", None, "Lion", {"bits": 32, "offload": True, "betas": (0.5, 0.6)}),
        ("ademamix_8bit", "beta3=0.99, alpha=2", "AdEMAMix", {"betas": (0.5, 0.6, 0.99)}),
        ("rmsprop_bnb_8bit", "alpha=0.9", "RMSprop", {"alpha": 0.9}),
        ("sgd", "momentum=0.9,nesterov=true", "SGD", {"nesterov": True}),
    ],
)
def test_attach_follows_optim_and_its_arguments(optim, optim_args, kind, expected, tmp_path):
    trainer = tiny_trainer(tmp_path, optim=optim, optim_args=optim_args, weight_decay=0.3, **GIVEN)
    attach(trainer)
    trainer.args.learning_rate = 0.1  # as a search for hyperparameters does
    optimizer = trainer.create_optimizer()
    assert type(optimizer) is getattr(lowbit, kind)
    assert optimizer.defaults.items() >= (expected | {"lr": 0.1}).items()
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.3, 0.0]


def test_a_named_algorithm_says_that_it_ignores_optim_args(tmp_path):
    trainer = tiny_trainer(tmp_path, optim_args="bits=4")
    with pytest.warns(UserWarning, match="optim_args have no effect.*: bits;"):
        attach(trainer, "Lion")
    assert trainer.create_optimizer().defaults["bits"] == 8


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (None, {"gradients": "quantized"}),
        ("Muon", {}),
        ("CAME", {}),
        ("Prodigy", {}),
        ("AdamWScheduleFree", {}),
    ],
    ids=str,
)
def test_an_attached_trainer_resumes_to_the_bit(algorithm, options, tmp_path):
    def trained(**arguments):
        attach(trainer := tiny_trainer(tmp_path), algorithm, **options)
        trainer.train(**arguments)
        return trainer, unwrapped(trainer.optimizer)

    trainer, straight = trained()
    _, resumed = trained(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_identical(snapshot(resumed), snapshot(straight))
    assert is_quantized(straight, trainer.model.model.layers[0].mlp.up_proj.weight)
    head = straight.state[trainer.model.lm_head.weight]
    assert any(key.startswith("exp_avg_sq") for key in head)


def with_adapters(folder, only_the_embedding=False, **settings):
    peft = pytest.importorskip("peft")
    targets = ["embed_tokens"] if only_the_embedding else ["q_proj", "embed_tokens"]
    config = peft.LoraConfig(**{"target_modules": targets} | settings)
    trainer = tiny_trainer(folder, model=peft.get_peft_model(tiny_model(), config))
    attach(trainer, "Muon", adamw={"lr": 0.01})
    return trainer


def assert_only_the_embeddings_adapters_have_adamws_state(trainer, optimizer):
    trained = {name: x for name, x in trainer.model.named_parameters() if x.requires_grad}
    with_adamw = {name for name, x in trained.items() if "exp_avg_sq" in optimizer.state[x]}
    assert with_adamw == {name for name in trained if "embed_tokens" in name} != set()


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    "settings",
    [{}, {"target_modules": ["q_proj"], "trainable_token_indices": [1, 2, 3]}],
    ids=["LoRA", "tokens"],
)
def test_muon_leaves_an_embeddings_adapters_to_adamw_and_resumes_to_the_bit(settings, tmp_path):
    (trainer := with_adapters(tmp_path, **settings)).train()
    assert_only_the_embeddings_adapters_have_adamws_state(trainer, unwrapped(trainer.optimizer))
    (resumed := with_adapters(tmp_path, **settings)).train(str(tmp_path / "checkpoint-2"))
    assert_identical(*(snapshot(unwrapped(x.optimizer)) for x in (resumed, trainer)))


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("only_the_embedding", [False, True])
def test_a_run_that_gave_muon_an_embeddings_adapters_resumes(only_the_embedding, tmp_path):
    old = with_adapters(tmp_path, only_the_embedding)
    trained = [param for param in old.model.parameters() if param.requires_grad]
    group = {"params": trained, "name": "decay", "use_muon": True}  # as 0.2 made it
    old = tiny_trainer(tmp_path, model=old.model)
    old.optimizer = lowbit.Muon([group], weight_decay=0.0, adjust_lr_fn="match_rms_adamw")
    old.train()
    trainer = with_adapters(tmp_path / "resumed", only_the_embedding)
    with pytest.warns(UserWarning, match="gave Muon the adapters of an embedding"):
        trainer.train(str(tmp_path / "checkpoint-2"))
    optimizer = unwrapped(trainer.optimizer)
    assert_only_the_embeddings_adapters_have_adamws_state(trainer, optimizer)
    steps = [{int(optimizer.state[x]["step"]) for x in g["params"]} for g in optimizer.param_groups]
    assert steps == [{4}, {2}][only_the_embedding:]
    assert trainer.lr_scheduler.base_lrs == [1e-3, 0.01][only_the_embedding:]
    with pytest.warns(UserWarning, match="gave Muon"):
        optimizer.load_state_dict(torch.load(tmp_path / "checkpoint-2" / "optimizer.pt"))
    assert optimizer.param_groups[-1]["lr"] == pytest.approx(0.005)  # half-way down the schedule


@pytest.mark.parametrize("optim", ["adafactor", "schedule_free_adamw"])
@pytest.mark.parametrize("route", ["attach", "patch"])
def test_trainers_own_names_give_the_same_run(optim, route, tmp_path):
    ours, theirs = (tiny_trainer(tmp_path, optim=optim) for _ in range(2))
    theirs.train()
    if route == "attach":
        attach(ours)
    with lowbit.patch() if route == "patch" else nullcontext():
        ours.train()
    assert isinstance(unwrapped(ours.optimizer), lowbit.extend.Optimizer)
    found, expected = ([x["loss"] for x in y.state.log_history[:-1]] for y in (ours, theirs))
    assert found == pytest.approx(expected, rel=1e-3)


def test_one_byte_gradients_follow_trainers_own_clipping_and_log(tmp_path):
    ours, theirs = (tiny_trainer(tmp_path, gradient_accumulation_steps=2) for _ in range(2))
    attach(ours, gradients="quantized")
    ours.train(), theirs.train()
    for key in ("grad_norm", "loss"):
        found, expected = ([x[key] for x in y.state.log_history[:-1]] for y in (ours, theirs))
        assert found == pytest.approx(expected, rel=0.02)


def test_attach_raises_where_it_would_have_no_effect(tmp_path):
    class OwnOptimizer(transformers.Trainer):
        def create_optimizer(self, *_):
            self.optimizer = lowbit.SGD(self.model.parameters())

    attach(trainer := tiny_trainer(tmp_path, OwnOptimizer))
    with pytest.raises(RuntimeError, match="built its own SGD in place of the attached"):
        trainer.train()
    with pytest.raises(ValueError, match="has an optimizer already"):
        attach(trainer)
    with pytest.raises(ValueError, match="no optimizer for optim='lomo'"):
        attach(tiny_trainer(tmp_path, optim="lomo"))
    for options in ({"bits": 7}, {"gradients": "none"}, {"algorithm": "Shampoo"}):
        with pytest.raises(ValueError, match="must be one of"):
            attach(tiny_trainer(tmp_path), **options)
