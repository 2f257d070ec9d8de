import pytest
import torch
from support import Net, adamw, net_loss, train
from torch import nn

import lockstep


def refused(match):
    return pytest.raises(lockstep.Refused, match=match)


class Optimizer8bit(torch.optim.Optimizer):
    pass


@pytest.fixture
def model():
    return Net()


@pytest.mark.parametrize(
    "make, match",
    [
        (lambda p: torch.optim.RMSprop(p), "RMSprop.*groups="),
        (lambda p: torch.optim.AdamW(p, amsgrad=True), "amsgrad"),
        (lambda p: torch.optim.SGD(p, momentum=0.9, dampening=0.1), "dampening"),
        (lambda p: torch.optim.Muon([list(p)[4]], ns_coefficients=(3, -4, 2)), "ns_coefficients"),
        (lambda p: torch.optim.SGD([*p, nn.Parameter(torch.ones(2))]), r"shape \[2\].*ModuleList"),
        (lambda p: type("AdamW", (Optimizer8bit,), {})(p, {}), "AdamW of bitsandbytes"),
        (lambda p: None, "pass a torch.optim.Optimizer"),
    ],
)
def test_an_optimizer_that_cannot_be_judged(trace, model, make, match):
    with refused(match):
        lockstep.record(trace, model, make(model.parameters()))


def test_an_unknown_optimizer_is_judged_as_what_it_is_said_to_be(trace, model):
    class Descent(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                p -= self.param_groups[0]["lr"] * p.grad

    for optimizer, verdict in (Descent(model.parameters(), {"lr": 0.1}), "pass"), (adamw(model), "fail"):
        with lockstep.record(trace, model, optimizer, groups=[{"optimizer": "sgd"}]) as recording:
            train(model, optimizer)
        assert recording.report.verdict == verdict


def test_state_under_other_names_can_be_recorded_only_from_the_first_update(trace, model):
    class Heavy(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                self.state[p]["velocity"] = 0.9 * self.state[p].get("velocity", 0) + p.grad
                p -= 0.1 * self.state[p]["velocity"]

    optimizer = Heavy(model.parameters(), {"lr": 0.1, "momentum": 0.9})
    with lockstep.record(trace, model, optimizer, groups=[{"optimizer": "sgd"}]):
        train(model, optimizer)
    lockstep.assert_passes(trace)
    with (
        refused("velocity.*first update"),
        lockstep.record(trace, model, optimizer, groups=[{"optimizer": "sgd"}]),
    ):
        train(model, optimizer)


@pytest.mark.parametrize(
    "options", [{"steps": 0}, {"budget": "1GB"}, {"weighting": "tokens"}, {"types": {"master": "fp8"}}]
)
def test_a_bad_option(trace, model, options):
    with refused(next(iter(options))):
        lockstep.record(trace, model, adamw(model), **options)


@pytest.mark.parametrize(
    "name",
    ["notes.txt", "trace.json", "report.html", "step-100/model.pt", "step-100/rank-0.safetensors", "parts/a"],
)
def test_a_folder_of_other_files_is_left_alone(trace, model, name):
    (trace / name).parent.mkdir(parents=True)
    (trace / name).write_text('{"traceEvents": []}')
    with refused("new or empty folder"), lockstep.record(trace, model, adamw(model)):
        pass
    assert (trace / name).exists()


def test_only_a_trace_is_replaced_whether_or_not_it_was_finished(trace, model):
    optimizer = adamw(model)
    with pytest.raises(KeyError), lockstep.record(trace, model, optimizer):
        raise KeyError
    for steps in 3, 1:
        with lockstep.record(trace, model, optimizer, check=False):
            train(model, optimizer, steps=steps)
    assert sorted(path.name for path in trace.iterdir()) == ["step-0", "step-1", "trace.json"]
    (trace / "step-1" / "notes.txt").touch()
    with refused("new or empty folder"):
        lockstep.record(trace, model, optimizer)


def test_a_clip_of_only_some_parameters_fails_if_one_norm_is_meant(trace, model):
    optimizer = adamw(model)

    def record(**options):
        with lockstep.record(trace, model, optimizer, **options) as recording:
            optimizer.zero_grad()
            net_loss(model).backward()
            nn.utils.clip_grad_norm_(model.last.parameters(), 0.01)
            optimizer.step()
        return recording.report

    assert record(clip=0.01).verdict == "fail"
    optimizer.zero_grad()
    with refused("a norm of their own"):
        record()


def test_nothing_is_refused_once_the_trace_is_written(trace, model):
    optimizers = [adamw(model.first), adamw(model.last)]
    with lockstep.record(trace, model, optimizers, steps=1) as recording:
        train(model, optimizers, steps=1)
        train(model, optimizers[0])
        net_loss(model).backward()
        nn.utils.clip_grad_value_(model.parameters(), 1)
    assert recording.report.verdict == "pass"


def step_at_once(_, optimizer):
    optimizer.step()


def unfreeze(model, optimizer):
    model.last.bias.requires_grad_(True)


@pytest.mark.parametrize(
    "change, match",
    [
        (unfreeze, "trained parameters changed"),
        (lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 1), "by value"),
        (lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 1, norm_type=1), "norm_type"),
        (lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 2), "one limit"),
        (step_at_once, "no backward pass"),
    ],
)
def test_what_a_trace_cannot_say(trace, model, change, match):
    model.last.bias.requires_grad_(False)
    optimizer = adamw(model)
    with refused(match), lockstep.record(trace, model, optimizer):
        train(model, optimizer, steps=1, clip=1)
        if change is not step_at_once:
            net_loss(model).backward()
        change(model, optimizer)
        train(model, optimizer, clip=1)
    assert not (trace / "trace.json").exists()


def test_a_start_between_two_micro_batches(trace, model):
    optimizer = adamw(model)
    net_loss(model).backward()
    with refused("skip=1"), lockstep.record(trace, model, optimizer):
        train(model, optimizer)
    with lockstep.record(trace, model, optimizer, skip=1):
        train(model, optimizer)
    lockstep.assert_passes(trace)


def test_a_sparse_gradient(trace):
    model = nn.Embedding(3, 2, sparse=True)
    with refused("sparse=False"), lockstep.record(trace, model, torch.optim.SGD(model.parameters())):
        model(torch.tensor([1])).sum().backward()


def test_a_block_without_an_update(trace, model):
    with refused("before any update"), lockstep.record(trace, model, adamw(model)):
        train(model, adamw(model))


def test_a_missing_binary_or_trace(trace, model, monkeypatch):
    with refused("trace.json"):
        lockstep.check(trace)
    monkeypatch.setenv("LOCKSTEP_BINARY", str(trace))
    with refused("LOCKSTEP_BINARY"):
        lockstep.record(trace, model, adamw(model))
