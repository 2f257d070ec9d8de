"""Takes from a tensor the elements that the plan asks for."""

from dataclasses import dataclass

import torch

from lockstep.budget import Plan
from lockstep.host import Host
from lockstep.model import Parameter
from lockstep.trainer import Piece


@dataclass(frozen=True)
class Part:
    """Flat elements of a tensor of the trace, from `begin` on."""

    key: str
    owner: int
    shape: tuple[int, ...]
    begin: int
    values: torch.Tensor


class Sampler:
    def __init__(self, plan: Plan, host: Host) -> None:
        self._plan = plan
        self._host = host
        self._indices: dict[tuple[Parameter, int, int, torch.device], tuple[int, torch.Tensor]] = {}

    def prepare(self, piece: Piece) -> tuple[int, torch.Tensor]:
        """How many sampled elements lie before the piece, and the indices of those inside it."""
        key = piece.parameter, piece.begin, piece.values.numel(), piece.values.device
        if key not in self._indices:
            runs = self._plan.sampled[piece.parameter]
            every = torch.cat([torch.arange(*run, device="cpu") for run in runs]) - piece.begin
            inside = every[(every >= 0) & (every < piece.values.numel())]
            self._indices[key] = int((every < 0).sum()), inside.to(piece.values.device, non_blocking=True)
        return self._indices[key]

    def take(self, piece: Piece) -> Part:
        parameter = piece.parameter
        key = f"{piece.kind}/{parameter.name}"
        values = piece.values.detach()
        stays_whole = piece.kind == "weight" and piece.owner == 0 and self._plan.whole_weights
        if parameter not in self._plan.sampled or stays_whole:
            return Part(key, piece.owner, parameter.shape, piece.begin, self._host.copy(values).view(-1))
        before, indices = self.prepare(piece)
        chosen = self._host.copy(values.reshape(-1).index_select(0, indices))
        return Part(key, piece.owner, (self._plan.count(parameter),), before, chosen)
