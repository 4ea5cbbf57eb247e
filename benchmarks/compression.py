"""DDP with `compress_gradients` against plain DDP: bytes sent, and a language model's loss.

It starts its own ranks, over gloo on loopback, so it needs Linux. Bytes are what the system
counts a rank as writing during a step, with gloo's headers. Both sides train the small GPT with
torch's AdamW, from the same weights on the same batches, which the ranks share out.
"""

import os
import re
import statistics
import tempfile
from itertools import islice
from pathlib import Path

import command
import report
import torch
import torch.distributed as dist
from tasks.base import training_steps
from tasks.language import Language
from torch.nn.parallel import DistributedDataParallel

from lowbit.distributed import compress_gradients


class SharedOut(Language):
    def batches(self, generator):
        for batch in super().batches(generator):
            yield batch.tensor_split(dist.get_world_size())[dist.get_rank()]


def start(task, compressed, seed):
    """The model, and its training steps."""
    torch.manual_seed(seed)
    model = task.model()
    wrapped = DistributedDataParallel(model)
    if compressed:
        compress_gradients(wrapped)
    optimizer = torch.optim.AdamW(model.parameters(), task.lr, **task.hyperparameters, fused=True)
    return model, training_steps(task, wrapped, optimizer, seed, f"seed {seed}")


def bytes_per_step(task, compressed, steps=5):
    """Of the rank that sends most."""

    def written():
        dist.barrier()
        return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])

    _, training = start(task, compressed, 0)
    list(islice(training, 2))  # DDP sorts its buckets anew after the first
    before = written()
    list(islice(training, steps))
    dist.all_reduce(sent := torch.tensor(written() - before), dist.ReduceOp.MAX)
    return sent.item() / steps


def final_loss(task, compressed, seed):
    model, training = start(task, compressed, seed)
    list(training)
    with torch.no_grad():
        return task.evaluate(model.eval())["loss"]


def on_ranks(count, function, *cases):
    """The function's result for each tuple of arguments."""
    with tempfile.TemporaryDirectory() as name:
        torch.multiprocessing.spawn(_rank, (count, Path(name), function, cases), count)
        return torch.load(Path(name) / "results", weights_only=True)


def _rank(rank, count, folder, function, cases):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=count, rank=rank)
    results = [function(*arguments) for arguments in cases]
    if rank == 0:
        torch.save(results, folder / "results")
    dist.barrier()
    dist.destroy_process_group()


def main():
    parser = command.parser(__doc__)
    parser.add_argument("--ranks", type=int, choices=range(2, 9), nargs="+", default=[2, 4, 8])
    parser.add_argument("--steps", type=command.at_least(7), default=800)
    parser.add_argument("--seeds", type=command.at_least(2), default=3)
    args = parser.parse_args()
    task = SharedOut(args.data, steps=args.steps)
    command.check_data(parser, [Language(args.data)])

    rows, checks = [], []
    for count in args.ranks:
        plain, ours = on_ranks(count, bytes_per_step, (task, False), (task, True))
        rows.append([count, f"{plain / 1e6:.2f}", f"{ours / 1e6:.2f}", f"{plain / ours:.2f}"])
        checks.append(
            (f"3.5 times fewer bytes on {count}: {plain / ours:.2f}", plain >= 3.5 * ours)
        )
    report.print_table(["Ranks", "fp32, MB per rank and step", "Compressed", "Ratio"], rows)

    cases = [(task, compressed, seed) for seed in range(args.seeds) for compressed in (False, True)]
    losses = on_ranks(args.ranks[0], final_loss, *cases)
    gaps = [ours - plain for plain, ours in zip(losses[::2], losses[1::2], strict=True)]
    cells = [report.mean_and_deviation(losses[::2], 4), report.mean_and_deviation(gaps, 4, "+")]
    report.print_table(["Ranks", "fp32 loss", "Gap"], [[args.ranks[0], *cells]])
    gap, spread = statistics.fmean(gaps), report.deviation(losses[::2])
    report.finish([*checks, (f"within fp32's spread of {spread:.4f}: {gap:+.4f}", gap <= spread)])


if __name__ == "__main__":
    main()
