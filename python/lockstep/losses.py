"""Works out each micro-batch's own loss, and the factor by which its gradients were scaled.

The factor is measured, not assumed, wherever the loss can be told. A loop that divides once too often then
leaves a trace with true gradients and a wrong update, which fails.
"""

import itertools
import math
from dataclasses import dataclass, replace

import torch

from lockstep import tokens
from lockstep.errors import Refused
from lockstep.passes import Backward, Forward, Loss

_ROUNDINGS = 4  # Between a loss and the root: weighting, accumulation, ranks and loss scale.

_COUNT_IGNORED = (
    "the model got num_items_in_batch, but returned its own mean; the Trainer takes such a loss to be "
    "divided already, unless trainer.model_accepts_loss_kwargs is set to False"
)
_BALANCING_UNDIVIDED = (
    "transformers divides the cross-entropy by num_items_in_batch, but adds each micro-batch's balancing "
    "loss whole, so that its weight grows with the ranks and the accumulation"
)


@dataclass(frozen=True)
class MicroBatch:
    backward: Backward
    factor: float  # The hooks saw this times the gradient of the loss.
    loss: float | None
    weight: float | None
    forward: Forward
    gap: str | None
    is_measured: bool = True
    is_weight_due: bool = True  # If not, the loop may also weigh all micro-batches equally.
    hint: str | None = None


def _close(first: float, second: float, *tensors: torch.Tensor) -> bool:
    spacing = max(torch.finfo(tensor.dtype).eps for tensor in tensors)
    return math.isclose(first, second, rel_tol=_ROUNDINGS * spacing)


def _scale(backward: Backward) -> float:
    return 1.0 if backward.loss_scale is None else float(backward.loss_scale)


def _factor_above_model(backward: Backward, slope: torch.Tensor) -> float:
    """DeepSpeed may divide below the loss, at the model's outputs, where no slope shows it."""
    factor = float(slope) / (backward.divisor or 1)
    if backward.was_handed and backward.top_slope is not None and float(backward.top_slope):
        return factor / float(backward.top_slope) * _scale(backward)
    return factor


def _is_whole_loss(backward: Backward, loss: Loss, slope: torch.Tensor) -> bool:
    """Whether backward started from a multiple of this loss, with nothing added."""
    if backward.root is None:
        return False
    root, part = float(backward.root), float(slope) * float(loss.value)
    if not (math.isfinite(root) and math.isfinite(part)):
        return True
    seed = 1.0 if backward.was_handed or backward.top_slope is None else float(backward.top_slope)
    return any(_close(root * seed / d, part, backward.root, loss.value) for d in (1, backward.divisor or 1))


def _of_named_loss(backward: Backward, causal: bool) -> MicroBatch | None:
    if len(backward.named) > 1:
        raise Refused("one backward pass went through several losses named by Recording.loss; name their sum")
    ((loss, slope),) = backward.named
    if not _is_whole_loss(backward, loss, slope):
        raise Refused("backward started from more than a multiple of Recording.loss; name the whole loss")
    gap = None
    if backward.returned and not torch.equal(backward.returned[0][0].value, loss.value):
        gap = "the loop's loss is not the model's"
    elif backward.returned and loss.weight is None:
        return _of_returned_loss(backward, causal)
    count = tokens.label_count(loss.forward.inputs, causal) if loss.weight is None else float(loss.weight)
    terms = 1 if loss.is_mean else count or 1
    factor = _factor_above_model(backward, slope) * terms
    return MicroBatch(backward, factor, float(loss.value) / terms, count, loss.forward, gap)


def _of_returned_loss(backward: Backward, causal: bool) -> MicroBatch | None:
    if len(backward.returned) != 1 or not _is_whole_loss(backward, *backward.returned[0]):
        return None
    ((loss, slope),) = backward.returned
    inputs = loss.forward.inputs
    # Only its cross-entropy can tell whether another kind of model shifts its labels.
    count = tokens.label_count(inputs, causal) if causal or loss.count is None else float(loss.count)
    is_counted = "num_items_in_batch" in inputs
    if not is_counted or loss.is_mean or count is None:
        batch = MicroBatch(backward, float(slope), float(loss.value), count, loss.forward, None)
        return replace(batch, is_weight_due=causal, hint=_COUNT_IGNORED if is_counted else None)
    # The model divided its sum by the trainer's count, which may be wrong, in place of its own.
    share = count / float(inputs["num_items_in_batch"]) if count else 0.0
    value = float(loss.value) / share if count else None
    hint = _BALANCING_UNDIVIDED if loss.is_balanced and share != 1 else None
    return MicroBatch(backward, float(slope) * share, value, count, loss.forward, None, hint=hint)


def _due_factor(backward: Backward, count: int) -> float:
    return _scale(backward) / (backward.divisor or count)


def _excess(backward: Backward, count: int) -> float | None:
    """By how much backward scaled the loss beyond what is due, if the loss can be told from its factor.

    It can be if the loss is a mean, or a sum with a mean as one of its terms.
    """
    core, slopes = backward.core_slope, [mean.slope for mean in backward.means if mean.slope is not None]
    if core is None or any(slope.numel() != 1 for slope in (core, *slopes)):
        return None
    excess, *terms = (
        abs(_factor_above_model(backward, s)) / _due_factor(backward, count) for s in (core, *slopes)
    )
    if not math.isfinite(excess):
        return excess
    if not any(_close(excess, term, core, *slopes) for term in terms):
        return None
    # A loop may divide each term by itself, or average its terms, or halve a squared error.
    readings = [*terms, sum(terms), *([2 * excess] if all(m.is_square for m in backward.means) else [])]
    is_explained = any(_close(reading, 1, core, *slopes) for reading in readings)
    return None if is_explained and not _close(excess, 1, core) else excess


def _stray_factor(steps: list[list[Backward]], ranks: int) -> float | None:
    """If each loss can be told: the power of ranks and accumulation by which the loop is off, or 1.

    Any other factor is taken to belong to the loss.
    """
    found = set()
    for passes in steps:
        counts = ranks, len(passes)
        suspects = [ranks**i * counts[1] ** j for i, j in itertools.product((0, -1, 1), repeat=2)]
        for backward in passes:
            if (excess := _excess(backward, len(passes))) is None or backward.core_slope is None:
                return None
            if math.isfinite(excess):
                found.add(next((float(s) for s in suspects if _close(excess, s, backward.core_slope)), None))
    return found.pop() if len(found) == 1 else None


def factors(batches: list[MicroBatch]) -> set[float]:
    return {batch.factor for batch in batches if math.isfinite(batch.factor)}


def resolve(steps: list[list[Backward]], causal: bool, ranks: int) -> tuple[list[list[MicroBatch]], float]:
    """Each step's micro-batches, and the stray factor of a loop whose loss was only inferred."""
    known = [
        [(_of_named_loss if b.named else _of_returned_loss)(b, causal) for b in passes] for passes in steps
    ]
    if all(batch for batches in known for batch in batches):
        return [[batch for batch in batches if batch] for batches in known], 1.0
    if any(backward.named for passes in steps for backward in passes):
        raise Refused("Recording.loss named the loss of only some micro-batches; call it for each")
    stray = _stray_factor(steps, ranks)

    def infer(backward: Backward, count: int) -> MicroBatch:
        factor = _due_factor(backward, count) * (stray or 1)
        gap = "the loss is not the one that the model returns for its labels; see Recording.loss"
        # Whether the root has been divided yet depends on DeepSpeed's release.
        root = backward.root if backward.divisor in (None, 1) else None
        loss = None if root is None else float(root) / factor
        counts = [float(mean.count) for mean in backward.means if mean.count is not None]
        weight = counts[0] if stray is not None and len(counts) == len(backward.means) == 1 else None
        return MicroBatch(backward, factor, loss, weight, backward.forward, gap, stray is not None, causal)

    return [[infer(backward, len(passes)) for backward in passes] for passes in steps], stray or 1.0
