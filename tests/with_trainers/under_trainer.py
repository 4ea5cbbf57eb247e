"""A program that knows nothing of lowbit: Trainer with each of the names that it is given."""

import json
import sys

import torch
from tiny import tiny_model, tiny_trainer


def model_for(name):
    if not name.endswith("+lora"):
        return tiny_model()
    import peft

    return peft.get_peft_model(tiny_model(), peft.LoraConfig(r=64, target_modules="all-linear"))


def trained(name, resume=None):
    trainer = tiny_trainer(name, model=model_for(name), optim=name.removesuffix("+lora"))
    trainer.train(resume_from_checkpoint=resume)
    return trainer


results = {}
for name in sys.argv[1:]:
    straight, resumed = trained(name), trained(name, resume=f"{name}/checkpoint-2")
    optimizer = resumed.optimizer.optimizer
    pairs = zip(straight.model.parameters(), resumed.model.parameters(), strict=True)
    results[name] = {
        "class": type(optimizer).__module__,
        "keys": sorted({key for state in optimizer.state.values() for key in state}),
        "losses": [entry["loss"] for entry in straight.state.log_history[:-1]],
        "resumes": all(torch.equal(*pair) for pair in pairs),
    }
print(json.dumps(results))
