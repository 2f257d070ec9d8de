"""`lockstep diff` on runs that were really recorded."""

import copy

import pytest
import torch
from support import adamw, llama, on_ranks, sample, shard, train
from torch.nn.parallel import DistributedDataParallel
from zero_support import engine_for, train_engine

import lockstep

GLOBAL_BATCH = 8


def loss_for(ranks, accumulation, size=GLOBAL_BATCH, is_shared_out=True):
    rows = size // (ranks * accumulation)

    def loss_of(model, rank, step, index):
        first = (index * ranks + rank * is_shared_out) * rows
        ids = torch.stack([sample(step, first + row)["input_ids"] for row in range(rows)])
        return model(input_ids=ids, labels=ids).loss

    return loss_of


def record(trace, ranks, accumulation, wrap=DistributedDataParallel, **data):
    def run(rank):
        model = wrap(llama())
        optimizer = adamw(model, weight_decay=0.1)
        with lockstep.record(trace, model, optimizer, check=False):
            loss_of = loss_for(ranks, accumulation, **data)
            train(model, optimizer, loss_of, rank=rank, accumulation=accumulation, clip=0.5)

    on_ranks(ranks, run)
    return trace


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return record(tmp_path_factory.mktemp("two-ranks"), 2, 2)


@pytest.mark.parametrize("wrap", [DistributedDataParallel, shard])
def test_two_and_four_ranks_agree(two_ranks, trace, wrap):
    report = lockstep.diff(two_ranks, record(trace, 4, 1, wrap))
    assert report.verdict == "pass", report.text


def test_ddp_and_zero_agree(two_ranks, trace):
    def run(rank):
        engine = engine_for(llama(), 3)
        with lockstep.record(trace, engine, check=False):
            train_engine(engine, loss_for(2, 2), rank=rank)

    on_ranks(2, run)
    report = lockstep.diff(two_ranks, trace)
    assert report.verdict == "pass", report.text


def test_a_changed_batch_size_is_named(two_ranks, trace):
    assert "batch-size-differs" in lockstep.diff(two_ranks, record(trace, 2, 2, size=16)).causes


def test_a_sampler_that_repeats_is_named(two_ranks, trace):
    assert "samples-repeated" in lockstep.diff(two_ranks, record(trace, 2, 2, is_shared_out=False)).causes


@pytest.mark.parametrize("is_kept", [True, False])
def test_lost_optimizer_state_is_named(tmp_path, is_kept):
    model = llama()
    optimizer = adamw(model)
    with lockstep.record(tmp_path / "saved", model, optimizer, check=False):
        train(model, optimizer, loss_for(1, 1), steps=2)
        weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        train(model, optimizer, loss_for(1, 1), first=2, steps=1)

    model = llama()
    model.load_state_dict(weights)
    optimizer = adamw(model)
    if is_kept:
        optimizer.load_state_dict(state)
    with lockstep.record(tmp_path / "resumed", model, optimizer, check=False):
        train(model, optimizer, loss_for(1, 1), first=2)

    report = lockstep.diff(tmp_path / "saved", tmp_path / "resumed")
    assert report.verdict == "pass" if is_kept else "state-lost" in report.causes, report.text


def test_the_recorder_passes_on_a_page(trace):
    model = llama()
    optimizer = adamw(model)
    with lockstep.record(trace, model, optimizer, html=trace / "report.html"):
        train(model, optimizer, loss_for(1, 1))
    assert "<html" in (trace / "report.html").read_text()
