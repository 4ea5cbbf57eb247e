"""What `lowbit estimate --tokens` says: the peaks, the recipe to take, and what would save more."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from typing import Any

import torch

from lowbit import text
from lowbit.cli.dry_run import Job
from lowbit.cli.offloading import OFFLOAD, OFFLOAD_MODEL, WAYS, Split
from lowbit.cli.peaks import Peak
from lowbit.memory import RECIPES, MemoryReport

#: The recipes that are offered, from the one that gives up least.
_PREFERRED = (
    "8-bit",
    "bf16, master_bits=24",
    "bf16",
    "bf16, quantize_gradients",
    "bf16, step_in_backward",
    "int8 weights, quantize_gradients",
    "bf16, step_in_backward, 4-bit",
    "int8 weights, quantize_gradients, factored",
    "int8 weights, step_in_backward",
    "bf16, step_in_backward, factored, 4-bit",
    "int8 weights, step_in_backward, factored",
)
_MODES = {"quantize_gradients": "quantized", "step_in_backward": "backward"}


def command_for(name: str, way: str | None = None) -> str:
    """
    >>> command_for("bf16, step_in_backward, factored, 4-bit")
    'lowbit run --gradients backward --factored --bits 4 train.py'
    """
    recipe = RECIPES[name]
    flags = ["--quantize-weights"] * recipe.has_int8_weights
    flags += ["--gradients", _MODES[recipe.mode]] if recipe.mode else []
    for option, value in recipe.options.items():
        flags += [f"--{option.replace('_', '-')}", *[str(value)] * (value is not True)]
    return shlex.join(["lowbit", "run", *flags, *["--offload"] * (way == OFFLOAD), "train.py"])


@dataclass(frozen=True)
class Verdict:
    """`peaks` has the recipes that can run the job, and `memory` is the limit in bytes, if any."""

    model: Any
    report: MemoryReport
    job: Job
    peaks: dict[str, Peak]
    splits: dict[str, dict[str, Split]]  # by recipe, and by the way to offload
    memory: int | None
    lora: int | None
    has_4_bit_base: bool

    def to_dict(self) -> dict[str, Any]:
        values = self.report.to_dict()
        for name, row in values["recipes"].items():
            peak = self.peaks.get(name)
            row.update(peak=peak and peak.total, at_peak=peak and peak._asdict())
            splits = self.splits.get(name, {})
            row.update({way: splits[way]._asdict() if way in splits else None for way in WAYS})
        name, item = self._subject, self._items_by_size()[0]
        largest = {"recipe": name, "item": item, "remedy": self._remedy(item)}
        fit = {"recipe": name, "command": command_for(name), "settings": self._settings(name)}
        offers = [
            {"way": way, "recipe": x, "command": command_for(x, way)}
            | {"settings": self._settings(x, way), **self.splits[x][way]._asdict()}
            for way, x in self._offloading().items()
        ]
        return values | {
            "job": self.job._asdict(),
            "largest": largest,
            "memory": self.memory,
            "fit": fit if self._fitting else None,
            "offloading": offers,
            "notes": self._notes(),
        }

    def __str__(self) -> str:
        headings = ("recipe", *map(_label, Peak._fields), "peak")
        rows = [(name, *map(text.size, (*x, x.total))) for name, x in self.peaks.items()]
        job, report = self.job, self.report
        passes = "one pass" if job.accumulation == 1 else f"{job.accumulation:,} passes"
        title = (
            f"{report.parameters:,} parameters, of which {report.trainable:,} are trained with "
            f"{report.algorithm}\nWhat is live at the peak of a step, with {passes} of "
            f"{job.batch:,} x {job.tokens:,} tokens:"
        )
        parts = [title, text.table(headings, rows), *self._table_of_splits()]
        return "\n\n".join([*parts, _wrapped(" ".join(self._notes())), *self._conclusion()])

    def _table_of_splits(self) -> list[str]:
        ways = list(self.splits[self._subject])
        headings = ("recipe", *(x for way in ways for x in (f"{way}: device", "host")))
        rows = [
            (name, *(text.size(size) for way in ways for size in self.splits[name][way]))
            for name in self.peaks
            if name in self._offered
        ]
        return ["With some of that in the host's memory:", text.table(headings, rows)]

    def _offloading(self) -> dict[str, str]:
        """If no recipe fits by itself, a recipe for each way to offload with which one does.

        A whole model on the host takes the least room there that still lets the program clip.
        """
        found = {}
        for way in () if self._fitting or self.memory is None else self.splits[self._subject]:
            splits = {name: self.splits[name][way] for name in self._offered}
            names = [name for name in splits if splits[name].device <= (self.memory or 0)]
            if way == OFFLOAD_MODEL:
                names.sort(key=lambda name: (_steps_in_backward(name), splits[name].host))
            if names:
                found[way] = names[0]
        return found

    def _offer(self, way: str, name: str) -> list[str]:
        device, host = map(text.size, self.splits[name][way])
        how = "--offload" if way == OFFLOAD else "lowbit.offload_model"
        return [
            _wrapped(
                f'With {how}, "{name}" fits, in {device} on the device and {host} on the host:'
            ),
            f"    {command_for(name, way)}",
            _listed("The program itself must:", self._settings(name, way)),
        ]

    @property
    def _offered(self) -> list[str]:
        """fp32 products would be slow, and would gain nothing from weights of 4 bits."""
        unsuited = torch.float32 if self.has_4_bit_base else None
        return [x for x in _PREFERRED if x in self.peaks and RECIPES[x].dtype != unsuited]

    @property
    def _fitting(self) -> list[str]:
        return [name for name in self._offered if self.peaks[name].total <= (self.memory or 0)]

    @property
    def _subject(self) -> str:
        """The recipe that the advice is about: the first that fits, or else the smallest."""
        smallest = min(self._offered, key=lambda name: self.peaks[name].total)
        return next(iter(self._fitting), smallest)

    def _items_by_size(self) -> list[str]:
        sizes = self.peaks[self._subject]._asdict()
        return sorted(sizes, key=lambda item: -sizes[item])

    def _conclusion(self) -> list[str]:
        name, items = self._subject, self._items_by_size()
        peak = self.peaks[name]

        def about(item: str) -> str:
            return f"{_label(item)}, {text.size(getattr(peak, item))}. {self._remedy(item)}"

        smallest = f'"{name}", at {text.size(peak.total)}'
        largest = f"The largest item at its peak is the {about(items[0])}"
        if self.memory is None:
            hint = "With --memory SIZE, this picks a recipe and prints its command."
            return [_wrapped(f"The smallest recipe is {smallest}. {largest}"), hint]
        limit = text.size(self.memory)
        if not self._fitting:
            large = [x for x in items if getattr(peak, x) >= peak.total / 20]
            heading = f"No recipe fits in {limit}. The smallest is {smallest}. Its largest items:"
            lines = [_listed(heading, [f"The {about(item)}" for item in large])]
            return lines + [x for offer in self._offloading().items() for x in self._offer(*offer)]
        spare = text.size(self.memory - peak.total)
        lines = [
            _wrapped(f'The first recipe that fits in {limit} is "{name}", with {spare} to spare:'),
            f"    {command_for(name)}",
            _listed("The program itself must:", self._settings(name)),
            _wrapped(largest),
        ]
        clipping = [x for x in self._fitting if not _steps_in_backward(x)]
        if _steps_in_backward(name) and clipping:
            other = f'"{clipping[0]}" fits too, at {text.size(self.peaks[clipping[0]].total)}'
            lines += [f"If the program has to clip, {other}:", f"    {command_for(clipping[0])}"]
        return lines

    def _settings(self, name: str, way: str | None = None) -> list[str]:
        """What no flag of `lowbit run` can do for the program."""
        job, dtype = self.job, RECIPES[name].dtype
        found = [f"Load the model with dtype={dtype}."]
        if dtype == torch.float32:
            copies = text.size(2 * self.report.parameters)
            found += [f"Have up to {copies} to spare if it uses autocast, which copies weights."]
        if self.has_4_bit_base:
            found += [f"Load it in 4 bits too, with bnb_4bit_compute_dtype={dtype}."]
        if self.lora:
            same_dtype = ", and autocast_adapter_dtype=False" * (dtype != torch.float32)
            found += [f"Add PEFT's LoRA adapters with r={self.lora}{same_dtype}."]
        if way == OFFLOAD_MODEL:
            found += ["Call lowbit.offload_model(model) in place of moving it to the device."]
        if self.report.algorithm != "AdamW":
            found += [f"Build {self.report.algorithm} from a library that `lowbit run` patches."]
        found += [f"Pass at most {job.batch:,} x {job.tokens:,} tokens at a time."]
        if job.checkpointing:
            found += ["Turn on gradient checkpointing, with use_reentrant=False."]
        if job.chunked_loss:
            found += ["Use a chunked loss, such as torch's linear_cross_entropy with options=."]
        if _steps_in_backward(name):
            found += [
                "Neither clip nor accumulate gradients. For Trainer, that is max_grad_norm=0 and "
                "gradient_accumulation_steps=1."
            ]
        elif job.accumulation == 1:
            found += ["Take one pass for each step. To accumulate, estimate with --accumulation."]
        return found

    def _remedy(self, item: str) -> str:
        job, recipe = self.job, RECIPES[self._subject]
        shorter = "Shorter sequences need less."
        if job.batch > 1:
            shorter = "A smaller --batch needs less, and --accumulation makes up for it."
        match item:
            case "activations" if not job.checkpointing:
                return "Gradient checkpointing (--checkpointing) saves most of that."
            case "logits" if not job.chunked_loss:
                return "A chunked loss (--chunked-loss) saves nearly all of that."
            case "activations" | "logits":
                return shorter
            case "new_gradients":
                trained = {k: x for k, x in self.model.named_parameters() if x.requires_grad}
                name = text.printable(max(trained, key=lambda key: trained[key].numel()))
                return f"Freezing {name}, which has the largest, needs less."
            case "state":
                return "`lowbit run --offload` keeps that in the host's memory."
            case "gradients" if job.accumulation > 1 and recipe.mode:
                return "A job that neither accumulates nor clips can step in backward, with none."
            case "gradients":
                return "One-byte sums halve bf16 gradients, and stepping in backward keeps none."
        if self.has_4_bit_base:
            return "Only a smaller model, or several devices, would need less."
        if recipe.has_int8_weights:
            return "Adapters on a 4-bit base (--lora RANK --base-4bit) need about half of that."
        return "A recipe with narrower weights needs less, and so does --lora RANK --base-4bit."

    def _notes(self) -> list[str]:
        """What the figures leave out."""
        job, config = self.job, self.model.config
        found = ["A CUDA context and the allocator's fragmentation come on top."]
        found += ["The host needs more than is shown, since torch rounds pinned memory up."]
        if job.accumulation > 1:
            found += ["Stepping in backward is left out, since it cannot accumulate."]
        if config._attn_implementation == "eager":
            found += ["This model has no SDPA, so its plain code is counted, with no fused kernel."]
        if not config.architectures:
            found += ["The config names no architecture, so no output layer or logits are counted."]
        if config.is_encoder_decoder:
            found += ["The encoder and the decoder each get that many tokens."]
        elif config.get_text_config() is not config:
            found += ["The activations are for text alone, with no images or sound."]
        if (
            0
            < (most := getattr(config.get_text_config(), "max_position_embeddings", 0))
            < job.tokens
        ):
            found += [f"The model's config allows only {most:,} tokens in a sequence."]
        if self.report.algorithm == "Muon":
            found += ["Muon makes a few copies of one matrix as it steps, which are left out."]
        return found


def _steps_in_backward(name: str) -> bool:
    return RECIPES[name].mode == "step_in_backward"


def _label(item: str) -> str:
    return item.replace("_", " ")


def _wrapped(sentences: str, bullet: str = "") -> str:
    """A size stays on one line with its unit."""
    joined, indent = re.sub(r" (?=[kMGT]?B\b)", "\xa0", bullet + sentences), " " * len(bullet)
    lines = textwrap.fill(joined, 100, subsequent_indent=indent, break_on_hyphens=False)
    return lines.replace("\xa0", " ")


def _listed(heading: str, points: list[str]) -> str:
    return "\n".join([_wrapped(heading), *(_wrapped(point, "- ") for point in points)])
