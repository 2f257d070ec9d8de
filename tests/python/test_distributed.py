"""DDP and FSDP2, on real ranks."""

import pytest
import torch
from support import Net, adamw, header, llama, llama_loss, net_loss, on_ranks, shard, tensors, train
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import register_fsdp_forward_method
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import lockstep

MODELS = {"net": (Net, net_loss), "llama": (llama, llama_loss)}
WRAPPERS = {
    "ddp": DistributedDataParallel,
    "fsdp": shard,
    "fsdp-bf16": lambda model: shard(model, param_dtype=torch.bfloat16, reduce_dtype=torch.float32),
}


def record(trace, wrap, kind="net", ranks=2, optimize=adamw, options=None, **loop):
    make, loss_of = MODELS[kind]

    def run(rank):
        model = wrap(make())
        optimizer = optimize(model)
        with lockstep.record(trace, model, optimizer, check=False, **(options or {})):
            train(model, optimizer, loss_of, rank=rank, **{"accumulation": 3, "clip": 0.5} | loop)

    on_ranks(ranks, run)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_right_loop_passes(trace, wrapper, kind):
    record(trace, WRAPPERS[wrapper], kind, ranks=3)
    required = ["reduction", "norm", "state", "update"] + ["forward", "backward"] * (kind == "llama")
    lockstep.assert_passes(trace, require=required + ["replicas"] * (wrapper == "ddp"))


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize("factor", [2, 1 / 3], ids=["ranks", "accumulation"])
def test_an_extra_factor_fails(trace, wrapper, kind, factor):
    record(trace, WRAPPERS[wrapper], kind, factor=factor)
    assert "gradient-scaled" in lockstep.check(trace).causes


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_recording_changes_no_bit(trace, wrapper):
    def run(rank):
        weights = []
        for steps in 0, 2:
            model = WRAPPERS[wrapper](llama(attention_dropout=0.1))
            optimizer = adamw(model)
            with (
                lockstep.record(trace, model, optimizer, steps=steps, check=False)
                if steps
                else torch.enable_grad()
            ):
                train(model, optimizer, llama_loss, rank=rank, accumulation=2, clip=0.5)
            weights.append([getattr(p, "_local_tensor", p) for p in model.parameters()])
        return all(map(torch.equal, *weights))

    assert on_ranks(2, run) == [True, True]


def test_ranks_that_never_reduce_fail(trace):
    record(trace, lambda model: model, clip=0)
    assert "gradient-not-reduced" in lockstep.check(trace).causes


def test_hybrid_sharding_records_each_replica(trace):
    record(trace, lambda model: shard(model, mesh_shape=(2, 2)), ranks=4)
    lockstep.assert_passes(trace, require="replicas")
    assert ["weight/last.bias" in tensors(trace, 1, rank) for rank in range(4)] == [True, False, True, False]


def test_a_sharded_optimizer_passes_in_mid_run(trace):
    def optimize(model):
        return ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)

    record(trace, DistributedDataParallel, optimize=optimize, options={"skip": 2}, steps=5)
    lockstep.assert_passes(trace, require="state")
    assert header(trace)["start_step"] == 2


def test_fsdp_passes_in_mid_run(trace):
    record(trace, shard, "llama", options={"skip": 2}, steps=5)
    lockstep.assert_passes(trace, require=["state", "backward"])


def test_fsdp_gradients_that_cannot_be_seen_are_refused(trace):
    def run(rank):
        model = shard(Net())
        model.run = model.forward
        register_fsdp_forward_method(model, "run")
        optimizer = adamw(model)
        with lockstep.record(trace, model, optimizer):
            train(model, optimizer, lambda model, *seed: net_loss(model.run, *seed))

    with pytest.raises(lockstep.Refused, match="not one of its methods"):
        on_ranks(2, run)


def test_a_compressing_hook_sets_the_type_of_the_reduction(trace):
    def wrap(model):
        model = DistributedDataParallel(model)
        model.register_comm_hook(None, fp16_compress_hook)
        return model

    record(trace, wrap)
    lockstep.assert_passes(trace)
    assert header(trace)["types"]["reduce"] == "fp16"
