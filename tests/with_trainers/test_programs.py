"""Whole programs under `lowbit run`, on the real packages. `make test-trainers` runs these."""

import json
import os
import socket
import sys
import sysconfig
from pathlib import Path

import pytest
from programs import LOWBIT, run, write

import lowbit

HERE = Path(__file__).parent
PATH = os.pathsep.join([str(HERE.parent), str(Path(lowbit.__file__).parents[1])])
NAMES = """adamw_bnb_8bit adamw_8bit paged_adamw_8bit paged_adamw_32bit lion_8bit lion_32bit
    paged_lion_8bit paged_lion_32bit ademamix ademamix_8bit paged_ademamix_8bit
    paged_ademamix_32bit rmsprop_bnb rmsprop_bnb_8bit rmsprop_bnb_32bit adamw_torch_fused
    adamw_torch_4bit adamw_bnb_8bit+lora""".split()  # noqa: SIM905


def results_of(*command, folder, **environment):
    out, said = run(*command, folder=folder, **{"PYTHONPATH": PATH} | environment)
    return json.loads(out.splitlines()[-1]), said


def has_codes(result):
    return any(key.endswith(":codes") for key in result["keys"])


def test_trainer_gets_ours_for_each_name_and_follows_the_original(tmp_path):
    found, _ = results_of(*LOWBIT, "run", HERE / "under_trainer.py", *NAMES, folder=tmp_path)
    for name, result in found.items():
        assert (result["class"].startswith("lowbit."), result["resumes"]) == (True, True), name
        assert has_codes(result) == any(x in name for x in ("8bit", "torch")), name
    compared = ["adamw_bnb_8bit", "lion_8bit", "ademamix_8bit", "rmsprop_bnb_8bit"]
    originals, _ = results_of(sys.executable, HERE / "under_trainer.py", *compared, folder=tmp_path)
    for name, original in originals.items():
        assert original["class"].startswith("bitsandbytes.")
        assert found[name]["losses"] == pytest.approx(original["losses"], abs=0.01)


@pytest.fixture
def without_bitsandbytes(tmp_path):
    """The start of a command, and its variables, for a Python that has all our other packages."""
    (packages := tmp_path / "packages").mkdir()
    for path in Path(sysconfig.get_paths()["purelib"]).iterdir():
        if not path.name.startswith("bitsandbytes"):
            (packages / path.name).symlink_to(path)
    run(sys.executable, "-m", "venv", "--without-pip", "bare", folder=tmp_path)
    python, path = tmp_path / "bare" / "bin" / "python", f"{PATH}{os.pathsep}{packages}"
    run(python, "-c", "import bitsandbytes", folder=tmp_path, expected_code=1, PYTHONPATH=path)
    return (python, *LOWBIT[1:], "run"), path


def test_programs_that_want_only_its_optimizers_run_without_bitsandbytes(
    without_bitsandbytes, tmp_path
):
    command, path = without_bitsandbytes
    arguments = (HERE / "under_trainer.py", "paged_adamw_8bit", "adamw_8bit+lora")
    found, _ = results_of(*command, *arguments, folder=tmp_path, PYTHONPATH=path)
    assert [(has_codes(x), x["resumes"]) for x in found.values()] == [(True, True)] * 2
    script = write(
        tmp_path / "first.py",
        """
        import bitsandbytes.optim, torch
        print(bitsandbytes.optim.Lion8bit([torch.ones(1)]).defaults["bits"])
        import peft, tiny
        for config in (peft.VeraConfig, peft.OFTConfig):
            peft.get_peft_model(tiny.tiny_model(), config(target_modules=["q_proj"]))
        try:
            bitsandbytes.nn.Linear4bit(1, 1)
        except ImportError as error:
            print(error)
        """,
    )
    out, _ = run(*command, script, folder=tmp_path, PYTHONPATH=path)
    assert out.startswith("8\nbitsandbytes is not installed")


def test_qlora_keeps_its_4_bit_layers(tmp_path):
    script = write(
        tmp_path / "qlora.py",
        """
        import json, peft, torch, transformers
        from tiny import tiny_model, tiny_trainer

        tiny_model().save_pretrained("base")
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        base = transformers.AutoModelForCausalLM.from_pretrained("base", quantization_config=config)
        model = peft.get_peft_model(base, peft.LoraConfig(r=64, target_modules="all-linear"))
        (trainer := tiny_trainer("out", model=model, optim="paged_adamw_8bit")).train()
        layer = base.model.layers[0].mlp.up_proj
        keys = list(trainer.optimizer.state[layer.lora_B["default"].weight])
        moved = bool(layer.lora_B["default"].weight.any())
        print(json.dumps({"keys": keys, "base": type(layer.weight).__name__, "moved": moved}))
        """,
    )
    found, _ = results_of(*LOWBIT, "run", script, folder=tmp_path)
    assert (has_codes(found), found["base"], found["moved"]) == (True, "Params4bit", True)


def test_a_diffusers_run_that_began_with_bitsandbytes_goes_on_and_resumes(tmp_path):
    script = (HERE / "denoiser.py", "--use_8bit_adam", "--steps")
    (theirs := tmp_path / "theirs").mkdir()
    expected, _ = results_of(sys.executable, *script, 12, folder=theirs)
    run(sys.executable, *script, 4, folder=tmp_path)
    run(*LOWBIT, "run", *script, 8, folder=tmp_path)
    found, said = results_of(*LOWBIT, "run", *script, 12, folder=tmp_path)
    assert (has_codes(expected), has_codes(found)) == (False, True)
    assert found["loss"] == pytest.approx(expected["loss"], rel=0.03)
    assert said[:-1] == [
        "lowbit: bitsandbytes.optim.AdamW8bit is replaced by lowbit's AdamW8bit, with 8-bit state"
    ]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


RANKS = """
    import os, torch
    bits = torch.optim.AdamW([torch.ones(1)]).defaults.get("bits")
    open(f"rank {os.environ.get('LOCAL_RANK', 0)} has {bits}", "w").close()
"""
LIGHTNING = """
    import lightning, torch

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 2)

        def training_step(self, batch):
            bits = self.trainer.optimizers[0].defaults.get("bits")
            open(f"rank {self.global_rank} has {bits}", "w").close()
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(devices=2, strategy="ddp", max_steps=1, logger=False)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(4, 2)))
"""
TORCHRUN = (
    "torchrun",
    "--nproc-per-node",
    2,
    "--master-addr",
    "127.0.0.1",
    "--master-port",
    "PORT",
)
RUN = ("run", "--bits", 4)


@pytest.mark.parametrize(
    ("command", "source", "ranks"),
    [
        ((*LOWBIT, *RUN, *TORCHRUN), RANKS, 2),
        ((*TORCHRUN, "-m", "lowbit", *RUN), RANKS, 2),
        ((*LOWBIT, *RUN, "accelerate", "launch", "--cpu"), RANKS, 1),
        (("accelerate", "launch", "--cpu", "-m", "lowbit", *RUN), RANKS, 1),
        ((*LOWBIT, *RUN), LIGHTNING, 2),
    ],
    ids=["over torchrun", "under torchrun", "over accelerate", "under accelerate", "lightning"],
)
def test_every_rank_is_patched_and_one_line_says_so(command, source, ranks, tmp_path):
    port, script = str(free_port()), write(tmp_path / "train.py", source)
    command = [port if part == "PORT" else part for part in command]
    _, said = run(*command, script, folder=tmp_path, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    assert sorted(x.name for x in tmp_path.glob("rank *")) == [
        f"rank {i} has 4" for i in range(ranks)
    ]
    replaced = "lowbit: torch.optim.AdamW is replaced by lowbit's AdamW, with 4-bit state"
    assert [line for line in said if "bytes each" not in line] == [replaced]
