"""A Hugging Face model's forward and backward pass on fake tensors, which hold no memory.

They claim to be on the CPU. Where a GPU would keep other tensors, the pass imitates the GPU.
"""

import copy
import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)

from lowbit.cli.errors import UserError, first_line
from lowbit.cli.repeats import skip_repeated_layers
from lowbit.cli.timeline import Timeline


class Job(NamedTuple):
    """A step has `accumulation` passes, each of `batch` sequences of `tokens`."""

    tokens: int
    batch: int = 1
    accumulation: int = 1
    checkpointing: bool = False
    chunked_loss: bool = False


def dry_run(model: Any, job: Job, dtype: torch.dtype) -> Timeline:
    """One pass of a copy of the model, which is on the meta device, with weights of that dtype."""
    _check(model, job)
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), _as_on_a_gpu():
            model = _fake_copy(model, dtype).train()
            if job.checkpointing:
                model.gradient_checkpointing_enable({"use_reentrant": False})
            timeline = Timeline(dict(model.named_parameters()))
            skip_repeated_layers(model, timeline)
            with timeline:
                timeline.backward(_loss(model, job, timeline))
    except Exception as error:  # a model's code can fail in any way at all
        reason = first_line(error)
        if isinstance(error, DataDependentOutputException | DynamicOutputShapeException):
            reason = "what it computes depends on the values of its tensors"
        raise UserError(
            f"cannot follow a step of {type(model).__name__}: {reason}. Without --tokens, this "
            "still counts its weights, gradients and state"
        ) from None
    return timeline


def _check(model: Any, job: Job) -> None:
    name = type(model).__name__
    if model.main_input_name != "input_ids":
        raise UserError(
            f"--tokens is for models that read text, and {name} takes {model.main_input_name}. "
            "Without it, this counts weights, gradients and state"
        )
    if job.checkpointing and not model.supports_gradient_checkpointing:
        raise UserError(f"transformers has no checkpointing for {name}; leave out --checkpointing")
    if job.chunked_loss and model.get_output_embeddings() is None:
        raise UserError(f"{name} makes no logits over a vocabulary; leave out --chunked-loss")


def _fake_copy(model: nn.Module, dtype: torch.dtype) -> Any:
    fakes: dict[int, Any] = {id(x): torch.empty(x.shape, dtype=x.dtype) for x in model.buffers()}
    for param in model.parameters():
        values = torch.empty(param.shape, dtype=dtype if param.is_floating_point() else param.dtype)
        fakes[id(param)] = nn.Parameter(values, param.requires_grad)
    return copy.deepcopy(model, fakes)


def _loss(model: Any, job: Job, timeline: Timeline) -> Any:
    """As under Trainer, the model's other outputs are freed before backward."""
    tokens = torch.zeros(job.batch, job.tokens, dtype=torch.long)
    inputs: dict[str, Any] = {"input_ids": tokens}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    if hasattr(model.config.get_text_config(), "use_cache"):
        inputs["use_cache"] = False

    def start_logits(hidden: Tensor) -> None:
        timeline.kind = "logits"
        hidden.register_hook(lambda _: setattr(timeline, "kind", "activations"))

    if (head := model.get_output_embeddings()) is None:  # such as a classifier, with few outputs
        model.config.get_text_config().pad_token_id = 0  # a program sets one, to make batches
        return model(**inputs)[0].sum()
    if job.chunked_loss:
        start_logits(hidden := model.base_model(**inputs)[0])
        return _ChunkedLoss.apply(hidden, head.weight, timeline)  # type: ignore[no-untyped-call]
    head.register_forward_pre_hook(lambda _, args: start_logits(args[0]))
    return model(**inputs, labels=tokens).loss


class _ChunkedLoss(torch.autograd.Function):
    """The tensors of torch's `linear_cross_entropy`, which computes both gradients in forward.

    Its chunk of logits is about as large as its input. For a moment the head's gradient has a
    twin, which is counted in fp32, as TRL's chunked loss and torch's on a CPU have it.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, timeline: Timeline) -> Tensor:
        of_weight = torch.empty_like(weight) if weight.requires_grad else None
        ctx.gradients, ctx.timeline = (torch.empty_like(hidden), of_weight), timeline
        rows = math.ceil(hidden.numel() / len(weight))
        return torch.mm(hidden.new_empty(rows, weight.shape[1]), weight.T).sum()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        of_hidden, of_weight = vars(ctx).pop("gradients")
        if of_weight is not None:
            ctx.timeline.kind = "new_gradients"
            torch.empty_like(of_weight, dtype=torch.float32)
        return of_hidden, of_weight, None


class _FusedAttention(torch.autograd.Function):
    """The tensors of a GPU's SDPA. The CPU's makes the square matrix, if there is dropout."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        batch, heads, tokens, _ = query.shape
        output = query.new_empty(batch, tokens, heads, value.shape[-1]).transpose(1, 2)
        row_sums = query.new_empty(batch, heads, tokens, dtype=torch.float32)
        bias = None if mask is None else mask.to(query.dtype)
        ctx.save_for_backward(query, key, value, bias, output, row_sums)
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        inputs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
        return tuple(torch.empty_like(x) if is_needed else None for x, is_needed in inputs)


class _GroupedProduct(torch.autograd.Function):
    """The tensors of `grouped_mm`. `Timeline` learns of the weight from its products."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, stack: Tensor) -> Tensor:
        ctx.save_for_backward(rows, stack)
        return torch.mm(rows, stack[0])

    @staticmethod
    def backward(ctx: Any, of_output: Tensor) -> tuple[Tensor | None, ...]:
        (_, stack), (needs_rows, needs_stack) = ctx.saved_tensors, ctx.needs_input_grad
        of_stack = torch.empty_like(stack) if needs_stack else None
        return torch.mm(of_output, stack[0].T) if needs_rows else None, of_stack


def _grouped_mm(input: Tensor, weight: Tensor, offs: Tensor) -> Any:
    return _GroupedProduct.apply(input.to(weight.dtype), weight)  # type: ignore[no-untyped-call]


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any
) -> Any:
    return _FusedAttention.apply(query, key, value, attn_mask)  # type: ignore[no-untyped-call]


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """A GPU's mask has one byte for each element, and the CPU's a float."""
    return torch.native_dropout(input, p, True)[0] if training and p else input


@contextmanager
def _as_on_a_gpu() -> Iterator[None]:
    """These are patches, since a torch function mode would not reach a checkpoint's second run."""
    with ExitStack() as patches:
        patches.enter_context(
            mock.patch.multiple(
                nn.functional, scaled_dot_product_attention=_attention, dropout=_dropout
            )
        )
        # transformers cannot see that fake tokens are not packed, and would make a square mask.
        masking = sys.modules.get("transformers.masking_utils")
        if hasattr(masking, finder := "find_packed_sequence_indices"):
            patches.enter_context(mock.patch.object(masking, finder, return_value=None))
        # With an older torch, it asks a CPU's experts for their addresses and the groups' sizes.
        experts = sys.modules.get("transformers.integrations.moe")
        if torch.__version__ < "2.11" and hasattr(experts, "_grouped_mm"):
            patches.enter_context(mock.patch.object(experts, "_grouped_mm", _grouped_mm))
        yield
