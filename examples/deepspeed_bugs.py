"""Records the installed DeepSpeed on a config that some of its releases train wrongly.

DS_ACCELERATOR=cpu torchrun --nproc-per-node 2 examples/deepspeed_bugs.py muon|accumulation TRACE
"""

import sys

import deepspeed
import torch
from torch import nn

import lockstep

CONFIGS = {
    # 0.19.2 orthogonalises matrices of which only one shard has been reduced.
    "muon": {
        "optimizer": {"type": "Muon", "params": {"lr": 0.02, "ns_method": "standard", "torch_adam": True}},
        "zero_optimization": {"stage": 2, "reduce_scatter": True},
    },
    # 0.18.2 keeps only the last micro-batch.
    "accumulation": {
        "optimizer": {"type": "AdamW", "params": {"lr": 0.001, "torch_adam": True}},
        "zero_optimization": {"stage": 2},
        "gradient_accumulation_steps": 4,
    },
}
BATCH = 48

# On CPU, DeepSpeed would first spend a minute compiling a faster all-reduce.
vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None

name, trace = sys.argv[1:]
config = {"train_micro_batch_size_per_gpu": BATCH, "gradient_clipping": 0, **CONFIGS[name]}
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(21, 33), nn.Tanh(), nn.Linear(33, 29), nn.Tanh(), nn.Linear(29, 11))
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
torch.manual_seed(engine.global_rank)

with lockstep.record(trace, engine):
    while engine.global_steps < 3:
        inputs, targets = torch.randn(BATCH, 21), torch.randn(BATCH, 11)
        engine.backward(nn.functional.mse_loss(engine(inputs.to(engine.device)), targets.to(engine.device)))
        engine.step()

torch.distributed.destroy_process_group()
