"""Does a real fine-tune end at the same model? SmolLM2-135M on WikiText-2, with four recipes.

Each recipe starts from the pretrained weights, and gets the batches of torch's fp32 AdamW with the
same seed. All clip, except the one that steps in backward. A gap is the held-out loss minus fp32's.

Runs use one thread, and take ten to twenty minutes each. An interrupted command carries on from its
last finished run.
"""

from pathlib import Path

import command
import paired_runs
import plots
import report
from recipes import BASELINE, RECIPES
from tasks.finetuning import SmolLM2

MOST_NATS = {"fp32": 0.005, "int8, sums, factored": 0.02, "int8, backward, factored": 0.02}


def main():
    parser = command.parser(__doc__, "finetuning")
    parser.add_argument("--seeds", type=command.at_least(1), default=2)
    parser.add_argument("--plot", type=Path, default="finetuning.png")
    args = parser.parse_args()
    if not args.plot.parent.is_dir():
        parser.error(f"the plot's folder {str(args.plot.parent)!r} does not exist")
    task = SmolLM2(args.data, steps=300)
    journal = command.start(parser, args, [task])
    runs = {name: [] for name in (BASELINE, *MOST_NATS)}
    for seed in range(args.seeds):
        for name in runs:
            runs[name].append(paired_runs.run(journal, task, name, RECIPES[name], seed))
    baseline = runs.pop(BASELINE)
    gaps = {name: paired_runs.gaps(found, baseline) for name, found in runs.items()}

    rows = [[BASELINE, *(f"{run['loss']:.4f}" for run in baseline)]]
    rows += [[name, *(f"{gap:+.4f}" for gap in found)] for name, found in gaps.items()]
    report.print_table(["Recipe", *(f"Seed {seed}" for seed in range(args.seeds))], rows)
    plots.gaps_over_time(runs, baseline, args.plot)
    report.finish([paired_runs.check(name, gaps[name], x) for name, x in MOST_NATS.items()])


if __name__ == "__main__":
    main()
