"""Measures how CPU time grows when one size of a small simulated run is multiplied by 10.

python bench/growth.py [--binary build/lockstep]
"""

import argparse
import json
import resource
import subprocess
import tempfile
from pathlib import Path

MODEL = {"model_type": "llama", "vocab_size": 64, "hidden_size": 32, "intermediate_size": 64}
CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "optimizer": {"type": "Muon"},
    "zero_optimization": {"stage": 3, "overlap_comm": True, "stage3_param_persistence_threshold": 0},
}
BASE = {"layers": 2, "length": 16, "ranks": 2, "steps": 3}
SAVES = ["--out", "run", "--save-every", "1", "--keep-last", "1000000"]
# The command, the size that grows, its first value, and further options.
ROWS: list[tuple[str, str, int, list[str]]] = [
    ("train", "layers", 100, []),
    ("train", "length", 512, []),
    ("train", "ranks", 32, []),
    ("train", "steps", 200, []),
    ("train", "steps", 100, SAVES),
    ("verify", "layers", 20, []),
    ("verify", "length", 256, []),
    ("verify", "ranks", 16, []),
    ("verify", "steps", 20, []),
]


def cpu_seconds(binary: str, command: str, sizes: dict[str, int], more: list[str]) -> float:
    model = MODEL | {"num_attention_heads": 2, "num_hidden_layers": sizes["layers"]}
    case = {"model": model, "config": CONFIG, "seq_len": sizes["length"], "backend": "sim"}
    with tempfile.TemporaryDirectory() as work:
        Path(work, "case.json").write_text(json.dumps(case | {key: sizes[key] for key in ("ranks", "steps")}))
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        arguments = [binary, command, "case.json", "--threads", "1", *more]
        subprocess.run(arguments, cwd=work, check=True, capture_output=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--binary", default="build/lockstep")
    binary = str(Path(parser.parse_args().binary).resolve())
    for command, size, first, more in ROWS:
        small, large = (cpu_seconds(binary, command, BASE | {size: n}, more) for n in (first, 10 * first))
        name = f"{command}, {first} {'checkpoints' if more else size}"
        print(f"{name:26}{small:7.3f} s{large:8.3f} s{large / small:7.1f} times", flush=True)


if __name__ == "__main__":
    main()
