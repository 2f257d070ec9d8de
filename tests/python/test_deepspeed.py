import pytest
from support import Net, header, llama, llama_loss, net_loss, on_ranks, tensors
from zero_support import engine_for, train_engine

import lockstep

MODELS = {"net": (Net, net_loss), "llama": (llama, llama_loss)}
BF16 = {"bf16": {"enabled": True}}
MUON = {"type": "Muon", "params": {"muon_lr": 0.02, "adam_lr": 0.001, "torch_adam": True}}


def record(trace, stage, kind="net", ranks=2, steps=3, factor=1, options=None, **settings):
    make, loss_of = MODELS[kind]

    def run(rank):
        engine = engine_for(make(), stage, **settings)
        with lockstep.record(trace, engine, check=False, **(options or {})):
            train_engine(engine, loss_of, rank=rank, steps=steps, factor=factor)

    on_ranks(ranks, run)


@pytest.mark.parametrize("stage", range(4))
def test_each_stage_passes_in_fp32(trace, stage):
    record(trace, stage, ranks=3, accumulation=3)
    lockstep.assert_passes(trace, require=["reduction", "norm", "state", "update"])


@pytest.mark.parametrize("stage", range(4))
def test_each_stage_passes_in_bf16_with_the_model(trace, stage):
    record(trace, stage, "llama", **BF16)
    # Stage 0 takes a step on zero gradients as it starts.
    lockstep.assert_passes(trace, require=["backward", "state"], allow=["step-counter-offset"] * (stage == 0))
    assert "master/lm_head.weight" in tensors(trace)


def test_fp32_accumulation_passes(trace):
    record(trace, 1, data_types={"grad_accum_dtype": "fp32"}, **BF16)
    lockstep.assert_passes(trace, require="state")


def test_reordered_parameters_pass(trace):
    record(trace, 2, ranks=3, zero={"round_robin_gradients": True}, **BF16)
    lockstep.assert_passes(trace, require="state")


@pytest.mark.parametrize("stage", [2, 3])
def test_a_start_in_mid_run_passes_under_a_schedule(trace, stage):
    schedule = {"type": "WarmupLR", "params": {"warmup_num_steps": 8, "warmup_max_lr": 0.01}}
    record(trace, stage, steps=5, options={"skip": 2}, scheduler=schedule, zero={"sub_group_size": 100})
    lockstep.assert_passes(trace, require="state")
    assert header(trace)["start_step"] == 2
    assert len(set(header(trace)["groups"][0]["lr"])) == 3


@pytest.mark.parametrize("stage", [2, 3])
def test_fp16_skips_what_overflows(trace, stage):
    scaler = {"enabled": True, "initial_scale_power": 19, "hysteresis": 1}
    record(trace, stage, "llama", steps=7, options={"steps": 7}, fp16=scaler)
    assert 0 < len(lockstep.assert_passes(trace, require="loss-scale").json["skipped_steps"]) < 7


@pytest.mark.parametrize("stage, skip", [(1, 0), (2, 2), (3, 2)])
def test_muon_passes(trace, stage, skip):
    settings = {"optimizer": MUON, "gradient_clipping": 0, "zero": {"reduce_scatter": stage < 3}, **BF16}
    record(trace, stage, "llama", steps=5, options={"skip": skip}, **settings)
    lockstep.assert_passes(trace)
    assert [group["optimizer"] for group in header(trace)["groups"]] == ["muon", "adamw"]


@pytest.mark.parametrize("kind", MODELS)
def test_dividing_by_the_accumulation_again_fails(trace, kind):
    record(trace, 2, kind, accumulation=3, factor=1 / 3)
    assert "gradient-scaled" in lockstep.check(trace).causes


def test_quantised_gradients_are_refused(trace):
    with pytest.raises(lockstep.Refused, match="zero_quantized_gradients.*turn it off"):
        record(trace, 2, zero={"zero_quantized_gradients": True})
