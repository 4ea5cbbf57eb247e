"""How far Prodigy's `d` moves on Fashion-MNIST for causes other than quantization.

The run is that of small_state.py, and the two commands can share a --journal. Each figure is
the change in the final `d` from that of the reference package with the same seed.
"""

import command
import report
import small_state

TASK = "fashion-mnist"
PRODIGY = small_state.PAIRS["Prodigy"]
#: The pair, and whether to run its lowbit side.
VARIANTS = {
    "lowbit, 8 bits": (PRODIGY, True),
    "lowbit, 32 bits": (PRODIGY._replace(options={"bits": 32}), True),
    "The reference, d0 0.1% larger": (
        PRODIGY._replace(arguments=lambda task: PRODIGY.arguments(task) | {"d0": 1.001e-6}),
        False,
    ),
}


def main():
    parser = command.parser(__doc__, "small_state", needs_data=True, plot=False)
    args = parser.parse_args()
    task, seeds = small_state.shortened_task(TASK, args.data), range(3)
    journal = command.start(parser, args, [task])

    def final_d(pair, is_ours, seed):
        return small_state.run(journal, TASK, task, pair, is_ours, seed)["d"]

    rows = [
        [name, *(f"{final_d(*variant, x) / final_d(PRODIGY, False, x) - 1:+.1%}" for x in seeds)]
        for name, variant in VARIANTS.items()
    ]
    report.print_table(["Optimizer", *(f"Seed {seed}" for seed in seeds)], rows)


if __name__ == "__main__":
    main()
