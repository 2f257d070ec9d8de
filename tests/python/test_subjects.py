import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist

import lockstep
from lockstep.subjects.pool import Pool

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {
    "LOCKSTEP_PYTHON": sys.executable,
    "PYTHONPATH": os.pathsep.join([str(ROOT / "python"), *sys.path]),
}


def fuzz(folder, *arguments):
    command = [lockstep.binary(), "fuzz", "--json", "--out", folder, *arguments]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | ENVIRONMENT).stdout)


@pytest.mark.parametrize(
    "subject",
    [
        ["--subject", "ddp", "--only", "ranks=2,unused=none,static_graph=default,fp32"],
        ["--subject", "fsdp2", "--only", "ranks=2,unused=none,layers=1,optimizer=SGD,kernel=default,fp32"],
        ["--subject-cmd", f"'{sys.executable}' '{ROOT}/examples/subject.py'"],
    ],
    ids=["ddp", "fsdp2", "example"],
)
def test_a_right_trainer_passes(tmp_path, subject):
    report = fuzz(tmp_path, "--cases", "3", *subject)
    assert (report["verdict"], report["cases"]) == ("pass", 3), report


def test_a_bug_of_deepspeed_is_shrunk_to_a_script_that_shows_it_alone(tmp_path):
    only = (
        "ranks=1,layers=0,stage=0,fp16,loss_scale=fixed,optimizer=SGD,unused=none,masters=fp32,clipping=off"
    )
    (failure,) = fuzz(tmp_path, "--subject", "deepspeed", "--cases", "1", "--only", only)["failures"]
    assert (failure["kind"], failure["needs"], failure["script_shows_fault"]) == ("gradient-scaled", "", True)
    text = Path(failure["script"]).read_text()
    assert "lockstep" not in text

    # The same script passes where there is no loss scale to lose.
    config = json.loads(Path(failure["case"]).read_text())["config"]
    control = tmp_path / "control.py"
    control.write_text(
        text.replace(f"'loss_scale': {float(config['fp16']['loss_scale'])}", "'loss_scale': 1")
    )
    result = subprocess.run([sys.executable, control], capture_output=True, text=True)
    assert (result.returncode, "rank 0 agrees" in result.stdout) == (0, True), result.stderr


def misbehave(folder):
    if folder.name == "hang" and dist.get_rank() == 0:
        dist.barrier()
    if folder.name == "abort" and dist.get_rank() == 1:
        os.abort()
    if folder.name == "busy":
        while time.process_time() < 2.5 and dist.get_rank() == 0:
            pass
        dist.barrier()
    return {"result": "refused" if folder.name == "refuse" else "done", "pid": os.getpid()}


def test_ranks_stay_up_through_a_refusal_and_a_slow_case(tmp_path):
    pool = Pool(2, str(tmp_path / "ranks"), misbehave)
    answers = [pool.run(Path(name)) for name in ("refuse", "busy")]
    assert [answer["result"] for answer in answers] == ["refused", "done"]
    assert pool.is_up
    pool.close()


@pytest.mark.parametrize(
    ("how", "result", "text"), [("hang", "hung", "rank 0 waits"), ("abort", "crashed", "SIGABRT")]
)
def test_a_hang_or_a_death_ends_the_ranks(tmp_path, how, result, text):
    pool = Pool(2, str(tmp_path / "ranks"), misbehave)
    pid = pool.run(Path("fine"))["pid"]
    answer = pool.run(Path(how))
    assert answer["result"] == result and text in answer["message"]
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
