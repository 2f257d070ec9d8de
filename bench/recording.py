"""Times three AdamW updates with and without the recorder. Writing the trace counts; judging it does not.

torchrun --nproc-per-node 2 bench/recording.py MODEL TRACE [--fsdp] [--length 128] [--accumulation 1]
"""

import argparse
import contextlib
import time

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lockstep


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("trace")
    parser.add_argument("--fsdp", action="store_true")
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--accumulation", type=int, default=1)
    options = parser.parse_args()

    dist.init_process_group("gloo")
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32").train()
    vocabulary = model.config.vocab_size
    if options.fsdp:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for unit in [*model.model.layers, model]:
            fully_shard(unit, mesh=mesh)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    torch.manual_seed(dist.get_rank())

    for label, steps in ("warm-up", 1), ("plain", 3), ("recorded", 3):
        wall, cpu = time.perf_counter(), time.process_time()
        with contextlib.ExitStack() as stack:
            if label == "recorded":
                settings = {"accumulation": options.accumulation, "check": False}
                stack.enter_context(lockstep.record(options.trace, model, optimizer, **settings))
            for _ in range(steps):
                for _ in range(options.accumulation):
                    ids = torch.randint(vocabulary, (1, options.length))
                    (model(input_ids=ids, labels=ids).loss / options.accumulation).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        print(f"rank {dist.get_rank()}, {label}: {wall:.1f} s, and {cpu:.1f} s of CPU time", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
