"""Confirms the findings of docs/findings.md on the installed releases, without lockstep.

    python examples/findings/confirm.py [ID...]

Each finding is run with and without its trigger, and both runs are compared with plain PyTorch. It is
confirmed if only the first breaks, or is five times as far off and by over 3%. The exit code is 1 if one
is not. Without an ID, it takes all that the newest releases have.
"""

import dataclasses
import functools
import os
import sys

os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1", CUDA_VISIBLE_DEVICES="")

from harness import outcome
from table import FINDINGS, FIXED


def prepare_deepspeed() -> None:
    """Does once what every forked rank would do."""
    import cpuinfo

    cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)
    cpuinfo.get_cpu_info()
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It serves inference only.
    deepspeed.accelerator.get_accelerator().is_fp16_supported = lambda: True  # PyTorch emulates it.
    for builder in deepspeed.ops.op_builder.FusedAdamBuilder, deepspeed.ops.op_builder.CPUAdamBuilder:
        builder().load(verbose=False)


def main(names: list[str]) -> bool:
    known = FINDINGS | FIXED
    if unknown := set(names) - set(known):
        sys.exit(f"{min(unknown)} is no finding; use some of: {' '.join(known)}")
    chosen = {name: known[name] for name in names or FINDINGS}
    if any(control.is_deepspeed for control, _ in chosen.values()):
        prepare_deepspeed()
    all_confirmed = True
    for name, (control, trigger) in chosen.items():
        changed = dataclasses.replace(
            control, **trigger | {"config": control.config | trigger.get("config", {})}
        )
        right, wrong = outcome(control), outcome(changed)
        confirmed = isinstance(right, float) and (isinstance(wrong, str) or wrong > max(5 * right, 0.03))
        without, with_it = (r if isinstance(r, str) else f"off by {r:.2g}" for r in (right, wrong))
        print(
            f"{'confirmed' if confirmed else 'NOT SHOWN'} {name}: {with_it}; control: {without}", flush=True
        )
        all_confirmed &= confirmed
    return all_confirmed


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
