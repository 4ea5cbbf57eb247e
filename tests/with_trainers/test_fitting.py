"""The page on fitting a model: its examples, under the command that it shows."""

import ast
import re
import shlex
from pathlib import Path

import pytest
import torch
import transformers
from programs import LOWBIT, run
from tiny import tiny_model

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/fit.md").read_text("utf-8")
TEXT = "one two three four five six seven eight nine ten eleven twelve, again.\n"


def test_the_page_shows_the_examples_own_loss():
    shown = re.findall(r"```py\n(.*?)```", PAGE, re.S)[0]
    assert shown in (ROOT / "examples/fit_with_trainer.py").read_text("utf-8")


@pytest.mark.parametrize(("name", "more"), [("trainer", ["--tokens", len(TEXT)]), ("trl", [])])
def test_the_example_has_the_models_loss_and_leaves_a_plain_folder(name, more, tmp_path):
    model, tokenizer = tiny_model(vocabulary=384), transformers.ByT5Tokenizer()
    model.save_pretrained(tmp_path / "base"), tokenizer.save_pretrained(tmp_path / "base")
    (tmp_path / "text").write_text(TEXT * 8)
    flags = shlex.split(re.search(r"^lowbit (run .*)\\$", PAGE, re.M)[1])
    script = (ROOT / f"examples/fit_with_{name}.py", "base", "text", "out", "--steps", 4, *more)
    out, said = run(*LOWBIT, *flags, *script, folder=tmp_path)
    assert "(8 bits, computing in bfloat16)" in said[-1]

    tokens = torch.tensor([tokenizer(TEXT).input_ids[:-1]])
    (loss := model(tokens, labels=tokens).loss).backward()
    norm = torch.nn.utils.get_total_norm([x.grad for x in model.parameters()])
    first = ast.literal_eval(re.search(r"{'loss'.*}", out)[0])
    assert float(first["loss"]) == pytest.approx(loss.item(), rel=0.01)
    assert float(first["grad_norm"]) == pytest.approx(norm.item(), rel=0.1)
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert trained.float()(tokens, labels=tokens).loss < loss
