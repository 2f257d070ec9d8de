"""A language model's inputs, as the trace states them."""

from collections.abc import Mapping

import torch

IGNORED = -100
# The arguments of forward that say which tokens are predicted from which.
ARGUMENTS = (
    "input_ids",
    "labels",
    "shift_labels",
    "attention_mask",
    "position_ids",
    "cu_seq_lens_q",
    "num_items_in_batch",
)

Inputs = Mapping[str, torch.Tensor]


class Gap(Exception):
    """Why a micro-batch cannot be recomputed."""


def label_count(inputs: Inputs, causal: bool) -> int | None:
    if "shift_labels" in inputs:
        return int((inputs["shift_labels"] != IGNORED).sum())
    if "labels" not in inputs:
        return None
    return int((inputs["labels"][..., 1 if causal else 0 :] != IGNORED).sum())


def _labels(inputs: Inputs) -> torch.Tensor:
    if "shift_labels" in inputs:
        shifted = inputs["shift_labels"]
        if (shifted[..., -1] != IGNORED).any():
            raise Gap("shift_labels has a label beyond the last token")
        return shifted.roll(1, -1)
    if "labels" not in inputs:
        raise Gap("the model got no labels; pass them to it, or to Recording.loss")
    return inputs["labels"]


def samples(inputs: Inputs) -> dict[str, torch.Tensor]:
    if "input_ids" not in inputs:
        raise Gap("the model got no input_ids")
    ids, labels = inputs["input_ids"], _labels(inputs)
    if ids.dim() != 2 or labels.shape != ids.shape or labels.is_floating_point():
        raise Gap("input_ids and labels are not integers of one shape [batch, length]")
    return {"input_ids": ids.long(), "labels": labels.long()}


def _starts(restarts: torch.Tensor) -> torch.Tensor:
    """From a flag for each token but the first, to one for each token."""
    return torch.nn.functional.pad(restarts, (1, 0))


def _read_square_mask(mask: torch.Tensor, shape: torch.Size) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens that are no padding, and those that start a document."""
    if mask.shape[1:] != (1, shape[1], shape[1]):
        raise Gap(f"the attention mask has shape {list(mask.shape)}")
    sees = (mask == 0 if mask.is_floating_point() else mask.bool())[:, 0].expand(shape[0], -1, -1)
    real = sees.any(1)
    starts = real & ~sees.tril(-1).any(2)
    documents = starts.cumsum(1)
    implied = ((documents[:, :, None] == documents[:, None, :]) & real[:, None, :]).tril()
    biased = mask.is_floating_point() and bool(((mask != 0) & (mask > -1e4)).any())
    if biased or not torch.equal(sees[real], implied[real]):
        raise Gap("the attention mask is not causal within documents")
    return real, starts & (documents > 1)


def layout(inputs: Inputs) -> dict[str, torch.Tensor]:
    """Padding, positions and documents. Whatever marks a document's start, none may see the one before."""
    shape = inputs["input_ids"].shape
    real = torch.ones(shape, dtype=torch.bool, device="cpu")
    starts = ~real
    if (mask := inputs.get("attention_mask")) is not None:
        if mask.shape == shape:
            real = mask != 0
            highest = mask.long().cummax(1).values  # Some collators number the documents in the mask.
            starts = _starts((highest.diff() > 0) & (highest[:, :-1] > 0))
        else:
            real, starts = _read_square_mask(mask, shape)
    tensors = {} if real.all() else {"attention_mask": real.long()}

    if (positions := inputs.get("position_ids")) is not None:
        if positions.shape not in (shape, (1, shape[1])):
            raise Gap(f"position_ids has shape {list(positions.shape)}")
        positions = tensors["position_ids"] = positions.long().expand(shape).contiguous()
        for row in range(shape[0]):
            (columns,) = real[row].nonzero(as_tuple=True)
            starts[row, columns[1:]] |= positions[row, columns].diff() <= 0
    if (ends := inputs.get("cu_seq_lens_q")) is not None:
        starts.view(-1)[ends[(ends % shape[1] > 0) & (ends < shape.numel())].long()] = True
    if starts.any():
        tensors["document_ids"] = starts.cumsum(1)
    return tensors
