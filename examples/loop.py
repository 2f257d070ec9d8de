"""Checks a hand-written DDP loop around a small convolutional network.

torchrun --nproc-per-node 2 examples/loop.py [--forget-to-divide]
"""

import sys

import torch
import torch.distributed as dist
from torch import nn

import lockstep

ACCUMULATION = 4

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
network = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 6 * 6, 10))
model = nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
divisor = 1 if "--forget-to-divide" in sys.argv else ACCUMULATION

with lockstep.record("trace", model, optimizer):
    for _ in range(10):
        for _ in range(ACCUMULATION):
            images, classes = torch.randn(16, 1, 8, 8), torch.randint(10, (16,))
            (nn.functional.cross_entropy(model(images), classes) / divisor).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

dist.destroy_process_group()
