"""DeepSpeed on CPU, without the operators that it would spend minutes compiling."""

import sys

import deepspeed
from support import net_loss

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
# PyTorch computes in fp16 on any processor, but DeepSpeed asks for one that does so natively.
deepspeed.get_accelerator().is_fp16_supported = lambda: True

ADAMW = {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.1, "torch_adam": True}}


def engine_for(model, stage, accumulation=2, zero=None, **settings):
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 0.5,
        "optimizer": ADAMW,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 5000, **(zero or {})},
        **settings,
    }
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def train_engine(engine, loss_of=net_loss, *, rank, steps=3, factor=1):
    for step in range(steps):
        for index in range(engine.gradient_accumulation_steps()):
            engine.backward(loss_of(engine, rank, step, index) * factor)
            engine.step()
