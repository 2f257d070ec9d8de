import pytest
import torch
from support import Net, adamw, header, llama, llama_loss, on_ranks, shard, tensors, train
from zero_support import engine_for, train_engine

import lockstep
from lockstep.budget import Budget, Job
from lockstep.groups import Group
from lockstep.model import Parameter


def size_of(trace):
    """Without the files' headers."""
    steps, ranks = header(trace)["steps"], header(trace)["world_size"]
    return sum(
        t.nbytes for s in range(steps + 1) for r in range(ranks) for t in tensors(trace, s, r).values()
    )


@pytest.mark.parametrize("budget, whole_weights", [(3e6, True), (1e6, False)])
@pytest.mark.parametrize("framework", ["fsdp", "zero2", "zero3"])
def test_a_sampled_trace_fits_and_passes(trace, framework, budget, whole_weights):
    def run(rank):
        model = llama(hidden_size=64, intermediate_size=129)
        options = {"budget": budget, "accumulation": 2, "check": False}
        if framework == "fsdp":
            optimizer = adamw(shard(model))
            with lockstep.record(trace, model, optimizer, **options):
                train(model, optimizer, llama_loss, rank=rank, accumulation=2, clip=0.5)
        else:
            engine = engine_for(model, int(framework[-1]))
            with lockstep.record(trace, engine, **options):
                train_engine(engine, llama_loss, rank=rank)

    on_ranks(2, run)
    report = lockstep.assert_passes(trace, require="state")
    assert ("backward" in report.json["checked"]) == whole_weights
    assert size_of(trace) <= budget
    runs = header(trace)["sampled"]["model.layers.0.mlp.up_proj.weight"]
    edge = {"fsdp": 65 * 64, "zero3": 129 * 32}.get(framework, 1)
    assert any(begin < edge < end for begin, end in runs)


def test_a_fault_shows_in_a_sample(trace):
    model = Net(width=200)
    optimizer = adamw(model)
    with lockstep.record(trace, model, optimizer, budget=2e5) as recording:
        train(model, optimizer, accumulation=2, factor=2)
    assert "middle.weight" in header(trace)["sampled"]
    assert recording.report.causes == {"gradient-scaled"}


def test_some_muon_matrices_stay_whole(trace):
    model = Net(width=100)
    matrices = [p for p in model.parameters() if p.dim() == 2]
    optimizers = [
        torch.optim.Muon(matrices),
        torch.optim.AdamW(p for p in model.parameters() if p.dim() != 2),
    ]
    with lockstep.record(trace, model, optimizers, budget=2e5):
        train(model, optimizers, clip=0.5)
    lockstep.assert_passes(trace)
    assert header(trace)["partial"]
    assert list(header(trace)["groups"][0]["parameters"]) == ["first.weight", "last.weight"]


def test_the_default_budget_stretches_to_one_matrix_of_a_7b_muon_job():
    def group(shapes, **settings):
        tensors = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes)
        return Group([Parameter(f"{settings}{i}", tensor) for i, tensor in enumerate(tensors)], settings, 1)

    muon = group(([(4096, 4096)] * 4 + [(11008, 4096)] * 3) * 32, optimizer="muon", momentum=0.95)
    adam = group([(32000, 4096)] * 2 + [(4096,)] * 65, optimizer="adamw")
    job = Job([muon, adam], [], {}, steps=3, ranks=8, weight_copies=1, micro_batches=4)
    plan = job.plan(Budget.of("auto", 8), for_model=True)
    assert len(plan.left_out) == len(muon.parameters) - 1
    assert 4 * 2**30 < job.size(plan) < 7 * 2**30
    with pytest.raises(lockstep.Refused, match="budget="):
        job.plan(Budget.of(4 * 2**30, 8), for_model=True)


def test_a_budget_that_is_too_small_names_one_that_is_not(trace):
    model = Net(width=100)
    optimizer = adamw(model)
    with pytest.raises(lockstep.Refused) as refusal, lockstep.record(trace, model, optimizer, budget=100):
        train(model, optimizer)
    least = int(str(refusal.value).split("budget=")[1].split(",")[0])
    with lockstep.record(trace, model, optimizer, budget=least):
        train(model, optimizer)
    assert size_of(trace) <= least + 100  # The scalars.
    with (
        pytest.raises(lockstep.Refused, match="accumulation="),
        lockstep.record(trace, model, optimizer, budget=least),
    ):
        train(model, optimizer, accumulation=4)
