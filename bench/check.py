"""Times `lockstep check` on an AdamW trace with the shapes of SmolLM2-135M, from the page cache.

    python bench/check.py FOLDER [--binary build/lockstep] [--steps 2] [--threads 1 2]

Two ranks train in bf16 with fp32 masters, on random gradients. The trace takes 2.2 GB, and 2.7 GB more for
each step. It is written if FOLDER has none, and is kept.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import time
from pathlib import Path

RANKS = 2
RATE, DECAY, BETAS, EPS, CLIP = 1e-3, 0.1, (0.9, 0.999), 1e-8, 1.0


def shapes() -> dict[str, list[int]]:
    hidden, keys, inner = 576, 192, 1536
    layer = {"q": [hidden, hidden], "k": [keys, hidden], "v": [keys, hidden], "o": [hidden, hidden]}
    layer |= {"gate": [inner, hidden], "up": [inner, hidden], "down": [hidden, inner]}
    layer |= {"norm1": [hidden], "norm2": [hidden]}
    layers = {f"{i}.{name}": shape for i in range(30) for name, shape in layer.items()}
    return {"embedding": [49152, hidden], **layers, "norm": [hidden]}


def write_trace(folder: Path, steps: int) -> None:
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    masters = {name: 0.02 * torch.randn(shape) for name, shape in shapes().items()}
    optimizer = torch.optim.AdamW(masters.values(), RATE, BETAS, EPS, DECAY, fused=True)
    # The first update is not recorded, so that every recorded one starts from a state.
    for step in range(-1, steps + 1):
        files = [{f"weight/{n}": m.bfloat16() for n, m in masters.items()} for _ in range(RANKS)]
        for name, master in masters.items():
            files[0][f"master/{name}"] = master
            for key in ("exp_avg", "exp_avg_sq") if step >= 0 else ():
                files[0][f"state/{key}/{name}"] = optimizer.state[master][key]
            if step < steps:
                parts = [(1e-3 * torch.randn(master.shape)).bfloat16() for _ in range(RANKS)]
                for file, part in zip(files, parts, strict=True):
                    file[f"grad/0/{name}"] = part
                master.grad = torch.stack(parts).mean(0).float()
        if step < steps:
            norms = [m.grad.double().norm() for m in masters.values() if m.grad is not None]
            files[0]["grad_norm"] = torch.stack(norms).norm().float()
            torch.nn.utils.clip_grads_with_norm_(masters.values(), CLIP, files[0]["grad_norm"])
        for rank, file in enumerate(files) if step >= 0 else ():
            (folder / f"step-{step}").mkdir(parents=True, exist_ok=True)
            save_file(file, folder / f"step-{step}" / f"rank-{rank}.safetensors")
        optimizer.step()
    group = {"optimizer": "adamw", "lr": [RATE] * steps, "weight_decay": DECAY, "betas": BETAS, "eps": EPS}
    header = {"format": 1, "world_size": RANKS, "steps": steps, "start_step": 1, "micro_batches": 1}
    recipe = {"precision": "bf16", "types": {}, "clip": CLIP, "groups": [group | {"parameters": shapes()}]}
    (folder / "trace.json").write_text(json.dumps(header | recipe))


def measure(binary: str, folder: Path, threads: int) -> None:
    gigabytes = sum(file.stat().st_size for file in folder.rglob("*.safetensors")) / 1e9
    start = time.perf_counter()
    command = [binary, "check", str(folder), "--threads", str(threads)]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    wall = time.perf_counter() - start
    if status != 0:
        raise SystemExit(f"{' '.join(command)} did not pass")
    cpu = usage.ru_utime + usage.ru_stime
    print(
        f"{threads} threads: {gigabytes:.1f} GB in {wall:.2f} s, {gigabytes / wall:.2f} GB/s; "
        f"CPU {cpu:.2f} s, {gigabytes / cpu:.2f} GB/s; peak {usage.ru_maxrss / 2**20:.2f} GiB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--binary", default="build/lockstep")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    arguments = parser.parse_args()
    if not (arguments.folder / "trace.json").exists():
        # A child's peak memory starts from its parent's, so another process holds the tensors.
        writer = multiprocessing.Process(target=write_trace, args=(arguments.folder, arguments.steps))
        writer.start()
        writer.join()
    for count in arguments.threads:
        measure(arguments.binary, arguments.folder, count)
