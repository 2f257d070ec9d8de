"""Serves a built-in subject: imports it once, and keeps one pool of ranks for each rank count."""

import gc
import itertools
import os
import runpy
import sys
import warnings
from functools import partial
from pathlib import Path

import torch
import transformers

from lockstep.subjects import script, worker
from lockstep.subjects.case import Case
from lockstep.subjects.frameworks import load
from lockstep.subjects.loop import DEVICE
from lockstep.subjects.pool import CONTEXT, Pool
from lockstep.subjects.protocol import Answer, serve

_MOST_CPU_RANKS = 64


def _warm_up() -> None:
    """Makes the imports that PyTorch and transformers put off, so that no rank has to."""
    import lockstep.recording  # noqa: F401

    sizes = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size", "head_dim"], 4)
    counts = dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 1)
    for family in "llama", "mistral", "qwen2", "qwen3":
        config = transformers.AutoConfig.for_model(family, **sizes, **counts)
        model = transformers.AutoModelForCausalLM.from_config(config)
        ids = torch.zeros(1, 2, dtype=torch.long)
        model(input_ids=ids, labels=ids).loss.backward()
        torch.optim.AdamW(model.parameters()).step()


def _run_script(path: Path) -> None:
    os.dup2(2, 1)
    if DEVICE != "cpu":
        os.execv(sys.executable, [sys.executable, str(path)])
    runpy.run_path(str(path), run_name="__main__")


def run(name: str) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    framework = load(name)
    framework.prepare()
    if DEVICE == "cpu":
        _warm_up()
    gc.freeze()  # DeepSpeed collects garbage many times in each start.
    most_ranks = torch.cuda.device_count() or _MOST_CPU_RANKS
    pools: dict[int, Pool] = {}
    numbers = itertools.count()

    def train(folder: Path) -> Answer:
        ranks = Case(folder).asked("world_size")
        if ranks > most_ranks:
            return {"result": "refused", "message": f"this machine takes at most {most_ranks} ranks"}
        if ranks in pools and not pools[ranks].is_up:
            pools.pop(ranks).close()
        if ranks not in pools:
            pools[ranks] = Pool(ranks, f"{folder.parent}/ranks-{next(numbers)}", partial(worker.train, name))
        return pools[ranks].run(folder)

    def write_script(folder: Path, path: Path) -> bool:
        case = Case(folder)
        framework.adapt(case)
        path.write_text(script.text_of(case, framework))
        process = CONTEXT.Process(target=_run_script, args=(path,))
        process.start()
        process.join()
        return bool(process.exitcode)

    try:
        serve(framework.title, framework.features, train, write_script)
    finally:
        for pool in pools.values():
            pool.close()
