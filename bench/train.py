"""Times `lockstep train` beside PyTorch DDP, and measures the machine's matmul rate, in one run."""

import argparse
import json
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
PEERS = ("ddp-fp32", "ddp-bf16", "ddp-fp32-compiled", "ddp-bf16-compiled")
NEWTON_SCHULZ_STEPS = 5


def last_json(command: list[str], threads: int | None = None) -> Any:
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"exit {done.returncode} from {' '.join(command)}")
    return json.loads(done.stdout[done.stdout.index("{") :])


def lockstep(command: str, config: str, options: argparse.Namespace, *more: str) -> Any:
    arguments = [options.binary, command, "--json", "--model", options.model, "--config", config, *more]
    arguments += ["--ranks", str(options.ranks), "--seq-len", str(options.seq_len)]
    arguments += ["--set", "train_batch_size=null"]
    arguments += ["--set", f"train_micro_batch_size_per_gpu={options.micro_batch_size}"]
    arguments += ["--set", f"gradient_accumulation_steps={options.micro_batches}"]
    return last_json(arguments)


def peer(name: str, options: argparse.Namespace) -> Any:
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={options.ranks}"]
    threads = max(1, len(os.sched_getaffinity(0)) // options.ranks)
    return last_json([*launcher, str(HERE / "peer.py"), json.dumps(vars(options) | {"peer": name})], threads)


def flops_per_token(tensors: list[dict[str, Any]], options: argparse.Namespace, muon: bool) -> float:
    """Six for each weight that a token meets, causal attention, and the standard form of Newton-Schulz."""
    tied = all(tensor["name"] != "lm_head.weight" for tensor in tensors)
    tokens_per_update = options.ranks * options.micro_batches * options.micro_batch_size * options.seq_len
    model = json.loads(Path(options.model).read_text())
    experts = model.get("num_experts") or model.get("num_local_experts") or 1
    active_share = model.get("num_experts_per_tok", 1) / experts
    flops = 0.0
    for tensor in tensors:
        name, shape = tensor["name"], tensor["shape"]
        if len(shape) != 2 or ("embed" in name and not tied):
            continue
        flops += 6 * math.prod(shape) * (active_share if ".experts." in name else 1)
        if name.endswith("q_proj.weight"):
            flops += 6 * shape[0] * options.seq_len
        if muon and tensor.get("optimizer") == "muon":
            short, long = sorted(shape)
            # Both symmetric products count half.
            flops += NEWTON_SCHULZ_STEPS * short**2 * (3 * long + short) / tokens_per_update
    return flops


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="A Hugging Face config.json")
    parser.add_argument("--config", required=True, nargs="+", help="DeepSpeed JSON files, for lockstep")
    parser.add_argument("--peer", nargs="*", choices=PEERS, default=list(PEERS), dest="peers")
    parser.add_argument("--backend", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seq-len", type=int, default=1024)
    parser.add_argument("--micro-batch-size", type=int, default=1)
    parser.add_argument("--micro-batches", type=int, default=1)
    parser.add_argument("--steps", type=int, default=6, help="Of which two warm up")
    parser.add_argument("--binary", default=str(HERE.parent / "build" / "lockstep"))
    options = parser.parse_args()
    if options.steps < 3:
        parser.error("--steps must be at least 3, since two only warm up")
    return options


def main() -> None:
    options = parse_options()
    machine = peer("matmul", options)
    print(f"{machine['versions']}; matmul rate of all ranks: {machine['flops'] / 1e9:.0f} GFLOP/s\n")
    print("| Trainer | Tokens/s | Share of the matmul rate | Peak GiB per rank |\n|---|---:|---:|---:|")

    def row(name: str, speed: float, flops: float, peak_bytes: int) -> None:
        share = speed * flops / machine["flops"]
        print(f"| {name} | {speed:.0f} | {share:.0%} | {peak_bytes / 2**30:.2f} |", flush=True)

    peak = "peak_device_bytes_per_rank" if options.backend == "cuda" else "peak_bytes_per_rank"
    for config in options.config:
        tensors = lockstep("describe", config, options)["tensors"]
        ours = lockstep("train", config, options, "--backend", options.backend, "--steps", str(options.steps))
        flops = flops_per_token(tensors, options, muon=True)
        row(f"lockstep, {Path(config).stem}", ours["tokens_per_second"], flops, ours[peak])
    for name in options.peers:
        theirs = peer(name, options)
        flops = flops_per_token(tensors, options, muon=False)
        row(f"{name}, AdamW", theirs["tokens_per_second"], flops, theirs["peak_bytes"])


if __name__ == "__main__":
    main()
