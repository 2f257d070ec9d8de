"""Confirms fused-sgd-uninitialised-momentum, without lockstep. The exit code is 1 if it does not show."""

import math
import sys

import torch


def weight_after_a_skipped_first_step(fused: bool) -> float:
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight], lr=0.5, momentum=0.9, fused=fused)
    scaler = torch.amp.GradScaler("cpu")
    for slope in math.inf, 1:
        optimizer.zero_grad()
        scaler.scale((weight * slope).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    return float(weight.detach())


if __name__ == "__main__":
    torch.use_deterministic_algorithms(True)  # This fills fresh memory with NaN.
    right, wrong = map(weight_after_a_skipped_first_step, (False, True))
    print(f"the weight is {wrong} with fused=True, and {right} without")
    sys.exit(wrong == right)
