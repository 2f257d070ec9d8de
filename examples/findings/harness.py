"""Trains a three-layer network under a framework, and in plain PyTorch. It uses nothing of lockstep."""

import contextlib
import copy
import multiprocessing
import multiprocessing.connection
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

WIDTH = 12
HANG_SECONDS = 30


@dataclass(frozen=True)
class Run:
    config: dict[str, Any] = field(default_factory=dict)  # DeepSpeed's, by dotted keys.
    ranks: int = 1
    steps: int = 3
    spare: tuple[tuple[int, ...], ...] = ()  # The shapes of further parameters.
    uses_spare: Callable[[int, int], bool] = lambda number, rank: False  # By the pass's number.
    frozen: str | None = None  # A pattern of names.
    returns_logits: bool = False
    is_faint: bool = False  # The loss is so small that no step should be skipped.
    before: Callable[[Any, dict[str, Any]], Any] = lambda model, config: None  # May return a wrapper.
    around: Callable[[Any, bool], Any] = lambda model, is_last: None  # May return a context for the pass.
    between: Callable[[Any, str], Any] = lambda engine, folder: None
    is_deepspeed: bool = True

    def get(self, key: str, default: Any = None) -> Any:
        return self.config.get(key, default)

    @property
    def passes(self) -> int:
        return int(self.get("gradient_accumulation_steps", 1))


class Net(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, run: Run) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.returns_logits = run.returns_logits
        self.loss_factor = 1e-3 if run.is_faint else 1
        self.first = torch.nn.Linear(WIDTH, 5)
        self.second = torch.nn.Linear(5, 9)
        self.lm_head = torch.nn.Linear(9, 7)
        for index, shape in enumerate(run.spare):
            self.register_parameter(f"spare{index}", torch.nn.Parameter(torch.randn(shape) / 4))
        for name, parameter in self.named_parameters():
            parameter.data = parameter.data.bfloat16().float()  # The same start in every precision.
            parameter.requires_grad_(run.frozen is None or not re.search(run.frozen, name))

    def forward(self, x: torch.Tensor, y: torch.Tensor, uses_spare: bool) -> Any:
        x = self.second(self.first(x.to(self.first.weight.dtype)).tanh()).tanh()
        x = self.lm_head(x * (1 + self.spare0.sum()) if uses_spare else x)
        loss = (x.float() - y).square().sum(1).mean() * self.loss_factor
        return loss, x if self.returns_logits else None


def batches(run: Run, step: int, rank: int) -> Iterator[tuple[Any, ...]]:
    for number in range(step * run.passes, (step + 1) * run.passes):
        generator = torch.Generator().manual_seed(100 * number + rank)
        x, y = (torch.randn(16, width, generator=generator) for width in (WIDTH, 7))
        yield x, y, run.uses_spare(number, rank)


def optimizers_of(run: Run, model: Net, least_size: int = 0) -> list[Any]:
    kind = run.get("optimizer.type", "SGD")
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad and p.numel() >= least_size}
    options = {key: run.get(f"optimizer.params.{key}", 0) for key in ("lr", "weight_decay")}
    if kind != "Muon":
        coupled = run.get("optimizer.params.adam_w_mode") is False
        made = torch.optim.SGD if kind == "SGD" else torch.optim.Adam if coupled else torch.optim.AdamW
        return [made(trained.values(), **options)]
    matrices = [trained.pop(n) for n, p in list(trained.items()) if p.ndim == 2 and "lm_head" not in n]
    muon = [torch.optim.Muon(matrices, **options)] if matrices else []
    rest = [torch.optim.AdamW(trained.values(), betas=(0.9, 0.95), eps=1e-10, **options)] if trained else []
    return muon + rest


def step_optimizers(run: Run, model: Net, optimizers: list[Any]) -> None:
    if run.get("gradient_clipping"):
        torch.nn.utils.clip_grad_norm_(model.parameters(), run.get("gradient_clipping"))
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()


def train_plainly(run: Run, skipped: list[int]) -> list[torch.Tensor]:
    """One process takes all ranks' batches, in fp32."""
    model = Net(run)
    optimizers = optimizers_of(run, model, least_size=1)
    for step in sorted(set(range(run.steps)) - set(skipped)):
        for rank in range(run.ranks):
            for batch in batches(run, step, rank):
                is_sum = run.get("gradient_allreduce_op") == "sum"
                (model(*batch)[0] / run.passes / (1 if is_sum else run.ranks)).backward()
        for parameter in model.parameters():
            if run.is_deepspeed and parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)  # DeepSpeed's rule.
        step_optimizers(run, model, optimizers)
    return [parameter.detach() for parameter in model.parameters()]


def train_with_torch(run: Run, rank: int, _: str) -> tuple[list[torch.Tensor], list[int]]:
    net = Net(run)
    model = run.before(net, {})
    optimizers = optimizers_of(run, net)
    for step in range(run.steps):
        for index, batch in enumerate(batches(run, step, rank)):
            with run.around(model, index == run.passes - 1) or contextlib.nullcontext():
                (model(*batch)[0] / run.passes).backward()
        step_optimizers(run, net, optimizers)
    return [getattr(p, "full_tensor", p.clone)().detach() for p in net.parameters()], []


def train_with_deepspeed(run: Run, rank: int, folder: str) -> tuple[list[torch.Tensor], list[int]]:
    import deepspeed

    config: dict[str, Any] = {"train_micro_batch_size_per_gpu": 16, "zero_allow_untested_optimizer": True}
    for path, value in ({"optimizer.type": "SGD", "gradient_clipping": 0} | run.config).items():
        *sections, key = path.split(".")
        section = config
        for name in sections:
            section = section.setdefault(name, {})
        section[key] = value
    net = Net(run)
    net.to(
        torch.half if run.get("fp16.enabled") else torch.bfloat16 if run.get("bf16.enabled") else torch.float
    )
    run.before(net, copy.deepcopy(config))
    trained = [parameter for parameter in net.parameters() if parameter.requires_grad]
    trained = trained[len(run.spare) :] + trained[: len(run.spare)]  # The spare ones come last.
    engine = deepspeed.initialize(model=net, model_parameters=trained, config=config)[0]
    skipped: list[int] = []
    for step in range(run.steps):
        for index, batch in enumerate(batches(run, step, rank)):
            with run.around(engine, index == run.passes - 1) or contextlib.nullcontext():
                engine.backward(engine(*batch)[0])
            engine.step()
        skipped += [step] * (engine.skipped_steps - len(skipped))
        run.between(engine, folder)
    weights = []
    for parameter in net.parameters():
        with deepspeed.zero.GatheredParameters(parameter):
            weights.append(parameter.detach().float().clone())
    return weights, [] if run.is_faint else skipped


def _rank_main(run: Run, rank: int, folder: str, pipe: Any) -> None:
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(run.ranks), GLOO_SOCKET_IFNAME="lo"
    )
    os.environ.update(LOCAL_SIZE=str(run.ranks))
    for stream in 1, 2:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=run.ranks, rank=rank)
    try:
        weights, skipped = (train_with_deepspeed if run.is_deepspeed else train_with_torch)(run, rank, folder)
        start, due, got = (
            torch.cat([tensor.detach().flatten() for tensor in tensors])
            for tensors in (Net(run).parameters(), train_plainly(run, skipped), weights)
        )
        pipe.send(float((got - due).norm() / (due - start).norm()))
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {str(error).splitlines()[0] if str(error) else ''}"[:100])
    pipe.recv()  # The others may still need this rank's connections.


def outcome(run: Run) -> float | str:
    """The worst rank's error against plain PyTorch, relative to how far that moved; or else what broke."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        pipes = []
        for rank in range(run.ranks):
            ours, theirs = context.Pipe()
            process = context.Process(target=_rank_main, args=(run, rank, folder, theirs))
            process.start()
            theirs.close()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            pipes.append(ours)
        errors: list[float] = []
        while pipes:
            ready: list[Any] = multiprocessing.connection.wait(pipes, HANG_SECONDS)
            if not ready:
                return "hang"
            try:
                result: float | str = ready[0].recv()
            except EOFError:
                return "a rank died"
            if isinstance(result, str):
                return result
            cleanup.enter_context(ready[0])
            pipes.remove(ready[0])
            errors.append(result if result == result else float("inf"))
        return max(errors)
