"""Measures the fuzzer on outside subjects, and prints the figures of docs/subjects.md.

    python3 bench/subjects.py long deepspeed|fsdp2|ddp   # a long search on the installed release
    python3 bench/subjects.py rediscover                 # two reported bugs, with no hint
    python3 bench/subjects.py upgrade                    # a baseline against itself and a regression

The last two install each release of DeepSpeed into --releases, unless it is there. Releases before 0.19 need
PyTorch 2.13 or older. The exit code is 1 if a bug is missed, or the gate gives the wrong answer.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from fuzz import children_cpu_seconds, run

CASES = {"deepspeed": 2250, "fsdp2": 640, "ddp": 640}  # Some are refused.
REPORTED = {"0.19.2": "muon-partly-reduced-matrix", "0.18.2": "micro-batches-lost"}


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options

    def fuzz(self, name: str, subject: str, *arguments: object) -> Any:
        out: Path = self._options.out
        out.mkdir(parents=True, exist_ok=True)
        start = children_cpu_seconds()
        common = "--subject", subject, "--out", out / name, "--threads", self._options.threads
        report = run(self._options.binary, "fuzz", *common, *arguments)
        (out / f"{name}.json").write_text(json.dumps(report))
        if "error" in report:
            sys.exit(report["error"])
        print(
            f"{report['subject']}: {report['cases']} cases judged in {report['seconds']:.0f} s, "
            f"{report['failed']} failed, {report['refused']} refused, {report['unchecked']} unchecked; "
            f"shrinking took {report['shrink_seconds']:.0f} s; "
            f"{(children_cpu_seconds() - start) / report['subject_runs']:.2f} CPU seconds a run"
        )
        for failure in report["failures"]:
            print(
                f"  {failure['cases']:4} {failure['kind']} [{failure['needs']}] {failure['case']}", flush=True
            )
        return report

    def fuzz_release(self, release: str, name: str, *arguments: object) -> Any:
        folder = self._options.releases.absolute() / release
        if not folder.exists():
            install = "install", "--no-deps", "--no-build-isolation", "--target", folder
            subprocess.run(
                [sys.executable, "-m", "pip", *map(str, install), f"deepspeed=={release}"], check=True
            )
        package = Path(__file__).absolute().parents[1] / "python"
        os.environ["PYTHONPATH"] = f"{folder}{os.pathsep}{package}"
        os.environ["TORCH_EXTENSIONS_DIR"] = str(folder.with_name(f"ext-{release}"))
        return self.fuzz(name, "deepspeed", *arguments)

    def long(self) -> bool:
        (subject,) = self._options.names
        return bool(
            self.fuzz(subject, subject, "--cases", CASES[subject], "--seed", self._options.seed)["cases"]
        )

    def rediscover(self) -> bool:
        found = []
        for release in self._options.names or REPORTED:
            report = self.fuzz_release(
                release, release, "--cases", 120, "--shrink-seconds", self._options.shrink_seconds
            )
            shrunk = {failure["kind"] for failure in report["failures"] if failure["state"] == "shrunk"}
            found.append(REPORTED[release] in shrunk)
        return all(found)

    def upgrade(self) -> bool:
        old, new = self._options.names or ("0.18.2", "0.18.4")
        self.fuzz_release(old, "baseline", "--cases", 200, "--shrink-seconds", 0)
        gate = "--baseline", self._options.out / "baseline.json"
        verdicts = [self.fuzz_release(release, f"gate-{release}", *gate)["verdict"] for release in (old, new)]
        return verdicts == ["pass", "fail"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["long", "rediscover", "upgrade"])
    parser.add_argument("names", nargs="*", help="the subject, or releases in place of the usual ones")
    parser.add_argument("--binary", type=Path, default=Path("build/lockstep"))
    parser.add_argument("--out", type=Path, default=Path("fuzz-failures"))
    parser.add_argument("--releases", type=Path, default=Path("build/deepspeed"))
    parser.add_argument("--shrink-seconds", type=float, default=240, help="of a rediscovery")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    os.environ.setdefault("LOCKSTEP_PYTHON", sys.executable)
    sys.exit(not getattr(Bench(arguments), arguments.what)())
