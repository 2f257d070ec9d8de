"""Counts the verdicts of `lockstep diff` on right runs of one global batch, split in different ways."""

import argparse
import collections
import json
import random
import subprocess
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PRECISIONS = ["fp64", "fp32", "bf16", "fp16"]


def run(binary: Path, *words: object) -> dict[str, Any]:
    command = [str(binary), *map(str, words), "--json", "--threads", "1"]
    report: dict[str, Any] = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
    return report


def record_pair(binary: Path, seed: int, folder: Path) -> None:
    """Leaves two traces, in `a` and `b`. One pair in four is of two precisions."""
    draw = random.Random(seed)
    model = {
        "model_type": draw.choice(["llama", "qwen2", "qwen3"]),
        "vocab_size": draw.randint(20, 100),
        "hidden_size": draw.choice([8, 16, 32]),
        "intermediate_size": draw.randint(8, 48),
        "num_hidden_layers": draw.randint(1, 3),
        "num_attention_heads": 2,
        "num_key_value_heads": draw.randint(1, 2),
        "head_dim": 8,
        "initializer_range": draw.choice([0.02, 0.1, 0.3]),
    }
    optimizer = {"lr": draw.choice([1e-4, 1e-3, 1e-2]), "weight_decay": draw.choice([0, 0.1])}
    config = {
        "train_batch_size": 8,
        "gradient_clipping": draw.choice([0, 1]),
        "optimizer": {"type": draw.choice(["AdamW", "SGD", "Muon"]), "params": optimizer},
        "fp16": {"initial_scale_power": 8},
    }
    first = draw.choice(PRECISIONS)
    second = draw.choice(PRECISIONS) if seed % 4 == 0 else first
    for name, ranks, precision in [("a", 2, first), ("b", 4, second)]:
        split = {
            "gradient_accumulation_steps": draw.randint(1, 2),
            "zero_optimization": {"stage": draw.randint(0, 3)},
        }
        case = {"model": model, "config": config | split, "ranks": ranks, "precision": precision}
        (folder / "case.json").write_text(json.dumps(case | {"steps": 4, "seq_len": 8, "seed": seed}))
        report = run(binary, "verify", folder / "case.json", "--save-trace", folder / name)
        if report["verdict"] not in ("pass", "unchecked"):
            raise RuntimeError(f"seed {seed}: {report}")


def hide_model(trace: Path) -> None:
    header = json.loads((trace / "trace.json").read_text())
    del header["model"]
    (trace / "trace.json").write_text(json.dumps(header))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "build/lockstep")
    parser.add_argument("--pairs", type=int, default=300)
    options = parser.parse_args()
    counts: collections.Counter[str] = collections.Counter()
    for seed in range(options.pairs):
        with tempfile.TemporaryDirectory() as name:
            traces = [Path(name) / "a", Path(name) / "b"]
            record_pair(options.binary, seed, Path(name))
            for model in ["with", "without"]:
                for trace in traces if model == "without" else []:
                    hide_model(trace)
                report = run(options.binary, "diff", *traces)
                counts[f"{model} the model: {report['verdict']}"] += 1
                if report["verdict"] != "pass":
                    why = report.get("error") or report["reason"] or report["findings"][0]["explanation"]
                    print(f"seed {seed}, {model} the model: {why}", flush=True)
    for outcome, count in sorted(counts.items()):
        print(f"{outcome}: {count}")


if __name__ == "__main__":
    main()
