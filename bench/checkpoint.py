"""Times saving, resuming and exporting, beside a plain write of as many bytes to the same disk.

python bench/checkpoint.py FOLDER --model MODEL --config CONFIG [--ranks 2] [--seq-len 256]

It works in a temporary folder inside FOLDER.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

SAVE_EVERY = 5


def timed(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def plain_write_seconds(file: Path, size: int) -> float:
    block = os.urandom(1 << 24)
    start = time.perf_counter()
    with file.open("wb") as out:
        for _ in range(size // len(block)):
            out.write(block)
        os.fsync(out.fileno())
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--model", required=True)
    parser.add_argument("--config", required=True)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seq-len", default="256")
    parser.add_argument("--binary", default="build/lockstep")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as work:
        out = Path(work) / "run"
        train = [options.binary, "train", "--model", options.model, "--config", options.config]
        train += ["--seq-len", options.seq_len, "--steps", str(3 * SAVE_EVERY)]
        ranks = ["--ranks", str(options.ranks)]

        def seconds_per_interval(log: Path, *more: str) -> float:
            timed([*train, *ranks, "--log", str(log), *more])
            events = [json.loads(line) for line in log.read_text().splitlines()]
            times: list[float] = [event["time"] for event in events if event["event"] == "step"]
            return (times[-1] - times[SAVE_EVERY - 1]) / 2

        plain = seconds_per_interval(Path(work) / "plain.jsonl")
        log = Path(work) / "saving.jsonl"
        saving = seconds_per_interval(log, "--out", str(out), "--save-every", str(SAVE_EVERY))
        saves = [e["seconds"] for e in map(json.loads, log.read_text().splitlines()) if "removed" in e]
        size = sum(file.stat().st_size for file in (out / (out / "latest").read_text().strip()).iterdir())
        resume = [*train, "--out", str(out), "--resume", "--ranks"]
        figures = {
            "checkpoint, GB": size / 1e9,
            "step, s": plain / SAVE_EVERY,
            "training lost to a save, s": saving - plain,
            "an overlapped save is complete after, s": statistics.mean(saves[:-1]),
            "the awaited last save, s": saves[-1],
            "a plain write and fsync of as much, s": plain_write_seconds(Path(work) / "plain", size),
            "start, load and check, s": timed([*resume, str(options.ranks)]),
            "the same on one more rank, s": timed([*resume, str(options.ranks + 1)]),
            "export, s": timed([options.binary, "ckpt", "export", str(out), f"{work}/model"]),
        }
    for name, value in figures.items():
        print(f"{name:42}{value:7.2f}")


if __name__ == "__main__":
    main()
