"""What `offload_model` holds, on a Llama that accumulates and clips, beside the run without it.

The recipe is 8-bit weights, factored state and one-byte sums. It counts the memory of every tensor
in the process just before each step, when all gradients are there. With no GPU it takes the same
path on the CPU, and so shows the bytes and the losses, but nothing of the speed.
"""

import argparse
import gc

import report
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import lowbit
from lowbit.state.int8.tensor import Int8Weight

MOST_BYTES, MOST_BLOCKS, MICRO_BATCHES = 3.15, 3, 2


def bytes_in_tensors():
    gc.collect()
    tensors = (x for x in gc.get_objects() if type(x) in (torch.Tensor, nn.Parameter))
    storages = (x.untyped_storage() for x in tensors if not x.is_meta)
    return sum({x.data_ptr(): x.nbytes() for x in storages}.values())


class GatheredBlocks:
    """Counts the blocks whose gathered weights have memory, at each layer in both passes."""

    def __init__(self, blocks):
        self.most, self._block_of, self._bytes = 0, {}, {}
        for index, block in enumerate(blocks):
            for layer in filter(lambda x: isinstance(x, nn.Linear), block.modules()):
                self._block_of[layer] = index
                layer.register_forward_hook(self._after_forward)

    def _after_forward(self, layer, inputs, output):
        assert isinstance(layer.weight, Int8Weight)
        self._bytes[layer] = layer.weight.packed.untyped_storage()
        self._count()
        output.register_hook(lambda _: self._count())

    def _count(self):
        gathered = {self._block_of[layer] for layer, x in self._bytes.items() if x.nbytes()}
        self.most = max(self.most, len(gathered))


def run(args, device, is_offloaded):
    """The parameters, the most bytes for each, the most blocks on the device, and the losses."""
    before = bytes_in_tensors()
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=8 * args.width,
        hidden_size=args.width,
        intermediate_size=4 * args.width,
        num_hidden_layers=args.layers,
        num_attention_heads=args.width // 64,
        use_cache=False,
    )
    lowbit.quantize_weights(model := LlamaForCausalLM(config))
    model = lowbit.offload_model(model, device) if is_offloaded else model.to(device)
    gathered, count = GatheredBlocks(model.model.layers), model.num_parameters()
    optimizer = lowbit.AdamW(model.parameters(), lr=1e-4, factored=True, gradients="quantized")
    batches = torch.randint(config.vocab_size, (MICRO_BATCHES, 1, args.tokens)).to(device)
    held, losses = 0, []
    for _ in range(args.steps):
        for tokens in batches:
            loss = model(tokens, labels=tokens).loss
            (loss / MICRO_BATCHES).backward()
            losses.append(loss.item())
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        held = max(held, bytes_in_tensors() - before)
        optimizer.step()
        optimizer.zero_grad()
    return count, held / count, gathered.most, losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"layers": 18, "width": 1024, "tokens": 16, "steps": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    runs = {"without": run(args, device, False), "offload_model": run(args, device, True)}
    torch.distributed.destroy_process_group()
    report.print_table(
        ["Run", "Parameters", "Bytes held for each", f"Most blocks on the {device}", "Losses"],
        [
            [name, f"{count:,}", f"{held:.3f}", most, " ".join(f"{x:.4f}" for x in losses)]
            for name, (count, held, most, losses) in runs.items()
        ],
    )
    (*_, expected), (_, held, most, losses) = runs.values()
    gap = max(abs(x - y) for x, y in zip(losses, expected, strict=True))
    # A GPU's own step rounds otherwise than the host's.
    tolerance = 0 if device == "cpu" else 0.01 * expected[0]
    report.finish(
        [
            (f"{held:.3f} bytes per parameter, of at most {MOST_BYTES}", held <= MOST_BYTES),
            (f"{most} of at most {MOST_BLOCKS} blocks gathered at once", most <= MOST_BLOCKS),
            (f"the losses are those without it: they differ by {gap:g}", gap <= tolerance),
        ]
    )


if __name__ == "__main__":
    main()
