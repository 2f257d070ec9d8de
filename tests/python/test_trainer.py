"""The Trainer of transformers, with accumulation 4 and unequal counts of labels."""

from unittest import mock

import accelerate
import peft
import pytest
import support
import torch
import transformers
import zero_support  # noqa: F401
from support import header, on_ranks, sample, tensors

import lockstep

Trainer = transformers.Trainer  # Imported here once, and not in every rank.


def zero(stage):
    automatic = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]
    sharding = {"stage": stage, "reduce_bucket_size": "auto"}
    return dict.fromkeys(automatic, "auto") | {"bf16": {"enabled": "auto"}, "zero_optimization": sharding}


RECORDING = {"steps": 3, "check": False}
FRAMEWORKS = {
    "ddp": {},
    "fsdp": {"fsdp": True, "fsdp_config": {"version": 2}},
    "zero2": {"deepspeed": zero(2)},
    "zero3": {"deepspeed": zero(3)},
}


@pytest.fixture(autouse=True)
def pretrained(request, monkeypatch):
    def load(**settings):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", **settings)

    if folder := request.config.getoption("pretrained"):
        monkeypatch.setattr(support, "llama", load)
        monkeypatch.setitem(RECORDING, "steps", 1)


def llama(**settings):
    return support.llama(use_cache=False, **settings)


def lora():
    config = peft.LoraConfig(
        r=3, lora_alpha=5, target_modules=["q_proj", "down_proj"], init_lora_weights=False
    )
    return peft.get_peft_model(llama(), config)


def record(trace, framework="ddp", model=llama, kind=Trainer, extra=None, resume=None, **settings):
    def run(rank):
        transformers.training_args.is_torch_bf16_gpu_available = lambda: True  # Which DeepSpeed's path asks.
        defaults = {
            "max_steps": RECORDING["steps"],
            "save_strategy": "no",
            "learning_rate": 0.001,
            "weight_decay": 0.1,
        }
        arguments = transformers.TrainingArguments(
            trace.parent / "output",
            per_device_train_batch_size=2,
            gradient_accumulation_steps=4,
            use_cpu=not framework.startswith("zero"),
            ddp_backend="gloo",
            disable_tqdm=True,
            **defaults | FRAMEWORKS[framework] | settings,
        )
        if framework == "fsdp":  # accelerate offers FSDP only to what it takes for a GPU.
            arguments.distributed_state.distributed_type = accelerate.DistributedType.MULTI_GPU
        samples = [sample(index) | (extra or {}) for index in range(40)]  # The third update is short.
        trainer = kind(model(), arguments, train_dataset=samples)
        lockstep.record_trainer(trace, trainer, **RECORDING)
        trainer.train(resume)

    on_ranks(2, run)
    report = lockstep.check(trace)
    print(report.text)
    return report


def assert_passes_with_the_model(report):
    assert report.verdict == "pass", report.text
    assert {"forward", "backward", "reduction", "norm", "state", "update"} <= set(report.json["checked"])


@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_each_framework_passes(trace, framework, bf16):
    assert_passes_with_the_model(record(trace, framework, bf16=bf16, gradient_checkpointing=bf16))
    assert {"ddp": "DDP", "fsdp": "FSDP2"}.get(framework, f"ZeRO-{framework[-1]}") in header(trace)[
        "producer"
    ]
    assert len({float(tensors(trace)[f"loss_weight/{index}"]) for index in range(4)}) > 1


@pytest.mark.parametrize("framework", ["ddp", "fsdp", "zero3"])
def test_lora_passes(trace, framework):
    assert_passes_with_the_model(record(trace, framework, lora))
    assert header(trace)["lora"]["model.layers.1.mlp.down_proj"] == 5 / 3


def with_dropout():
    return llama(attention_dropout=0.1)


def test_dropout_gets_the_update_check(trace):
    report = record(trace, model=with_dropout)
    assert report.verdict == "pass", report.text
    assert "dropout" in report.json["not_checked"]["backward"]


@pytest.mark.parametrize(
    "framework, model, factor", [("ddp", llama, 2), ("fsdp", with_dropout, 4), ("zero2", llama, 1 / 4)]
)
def test_an_extra_factor_fails(trace, framework, model, factor):
    class Scaling(Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * factor

    assert "gradient-scaled" in record(trace, framework, model, Scaling).causes


def test_a_wrong_count_of_labels_fails(trace):
    class Miscounting(Trainer):
        def get_batch_samples(self, *args):
            batches, count = super().get_batch_samples(*args)
            return batches, count + 16

    assert "gradient-scaled" in record(trace, model=with_dropout, kind=Miscounting).causes


def test_bf16_masters_fail(trace):
    assert "precision-lost" in record(trace, model=lambda: llama().bfloat16(), bf16=True).causes


def test_attention_that_leaks_between_documents_fails(trace):
    packed = {"position_ids": torch.arange(12) % 5}
    assert_passes_with_the_model(record(trace, extra=packed))
    # With a mask, transformers no longer looks for documents in the positions.
    report = record(trace, extra=packed | {"attention_mask": torch.ones(12, dtype=torch.long)})
    assert report.verdict == "fail"
    assert any("document" in cause for cause in report.causes), report.text


def mixture():
    return support.llama("mixtral", intermediate_size=8, output_router_logits=True, router_aux_loss_coef=0.1)


@pytest.mark.parametrize("model, hint", [(support.bert, "its own mean"), (mixture, "balancing loss whole")])
def test_a_loss_that_the_count_of_labels_does_not_divide_fails_with_a_hint(trace, model, hint, capfd):
    def run(_):
        verdicts = []
        for counts in True, False:
            arguments = transformers.TrainingArguments(
                trace.parent, max_steps=1, gradient_accumulation_steps=2, save_strategy="no", use_cpu=True
            )
            trainer = Trainer(model(), arguments, train_dataset=[sample(index) for index in range(16)])
            trainer.model_accepts_loss_kwargs = counts
            recorder = lockstep.record_trainer(trace, trainer, weighting="labels" if counts else "equal")
            trainer.train()
            verdicts.append(recorder.report.verdict)
        return verdicts

    assert on_ranks(1, run) == [["fail", "pass"]]
    assert capfd.readouterr().err.count(hint) == 1


def test_the_callback_has_the_report_when_training_ends(trace):
    def run(_):
        arguments = transformers.TrainingArguments(
            trace.parent, max_steps=2, save_strategy="no", use_cpu=True
        )
        trainer = Trainer(llama(), arguments, train_dataset=[sample(index) for index in range(16)])
        recorder = lockstep.record_trainer(trace, trainer)
        with mock.patch.object(trainer, "training_step", side_effect=KeyError), pytest.raises(KeyError):
            trainer.train()
        assert not trainer.model._forward_pre_hooks
        trainer.train()
        return recorder.report

    assert_passes_with_the_model(*on_ranks(1, run))


def test_a_resumed_run_fails_if_it_lost_its_state(trace):
    record(trace, max_steps=4, save_strategy="steps", save_steps=2)
    saved = trace.parent / "output" / "checkpoint-2"
    assert_passes_with_the_model(record(trace, max_steps=4, resume=saved))
    (saved / "optimizer.pt").unlink()
    assert record(trace, max_steps=4, resume=saved).verdict == "fail"
