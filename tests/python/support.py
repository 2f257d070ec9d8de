"""Tiny models, a training loop, and real ranks to run it on."""

import contextlib
import datetime
import json
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import traceback

import torch
import torch._dynamo  # Imported here once, and not in every rank.
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import lockstep.callback  # noqa: F401

VOCABULARY = 37
LlamaForCausalLM = transformers.LlamaForCausalLM


def on_ranks(count, function):
    """Runs function(rank) in forked processes over gloo. Returns their results, or raises the first error."""

    def main(rank, store, pipe):
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        os.environ.update({key: str(value) for key, value in place.items()})
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo")
        try:
            limit = datetime.timedelta(minutes=5)
            dist.init_process_group("gloo", f"file://{store}", limit, world_size=count, rank=rank)
            outcome = function(rank), None
            dist.barrier()
        except Exception as error:
            traceback.print_exc()
            outcome = None, error
        pipe.send_bytes(pickle.dumps(outcome))

    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        pipes = []
        for rank in range(count):
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=main, args=(rank, f"{folder}/store", sender))
            process.start()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            sender.close()
            pipes.append(receiver)
        results = {}
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            for pipe in multiprocessing.connection.wait(waiting):
                results[pipe], error = pickle.loads(pipe.recv_bytes())
                if error:
                    raise error
        return [results[pipe] for pipe in pipes]


class Net(nn.Module):
    """It has a convolution, a tied weight, and sizes that no rank count divides."""

    def __init__(self, width=13):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv1d(1, 3, 3)
        self.norm = nn.GroupNorm(1, 3)
        self.first = nn.Linear(21, width)
        self.middle = nn.Linear(width, width)
        self.again = nn.Linear(width, width)
        self.again.weight = self.middle.weight
        self.last = nn.Linear(width, 5)

    def forward(self, x):
        x = self.norm(self.conv(x.to(self.conv.weight.dtype)[:, None])).flatten(1)
        return self.last(self.again(self.middle(self.first(x).tanh()).tanh()).tanh()).float()


def net_loss(model, *seed):
    generator = torch.Generator().manual_seed(hash(seed) % 2**31)
    x, y = torch.randn(24, 9, generator=generator), torch.randint(5, (24,), generator=generator)
    return nn.functional.cross_entropy(model(x), y)


def llama(family="llama", **settings):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 25, "num_hidden_layers": 2, "num_attention_heads": 4}
    defaults = {"num_key_value_heads": 2, "initializer_range": 0.2, "use_cache": False}
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCABULARY, **shape | defaults | settings)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def bert():
    torch.manual_seed(0)
    shape = {"hidden_size": 8, "intermediate_size": 9, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=VOCABULARY, **shape)).train()


def sample(*seed, length=12):
    """Its count of labels varies."""
    generator = torch.Generator().manual_seed(hash(seed) % 2**31)
    ids = torch.randint(VOCABULARY, (length,), generator=generator)
    prompt = torch.randint(1, length - 1, (), generator=generator)
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(length) < prompt, -100)}


def llama_loss(model, *seed):
    ids = torch.stack([sample(*seed, row)["input_ids"] for row in range(2)])
    return model(input_ids=ids, labels=ids).loss


def shard(model, mesh_shape=None, **policy):
    names = ("replicate", "shard") if mesh_shape else None
    mesh = init_device_mesh("cpu", mesh_shape or (dist.get_world_size(),), mesh_dim_names=names)
    for unit in [*(model.model.layers if hasattr(model, "model") else [model.first]), model]:
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(**policy))
    return model


def adamw(model, **settings):
    return torch.optim.AdamW(model.parameters(), **{"lr": 0.01} | settings)


def train(model, optimizer, loss_of=net_loss, *, rank=0, steps=3, first=0, accumulation=1, clip=0, factor=1):
    optimizers = optimizer if isinstance(optimizer, list) else [optimizer]
    for step in range(first, first + steps):
        for index in range(accumulation):
            quiet = hasattr(model, "no_sync") and index + 1 < accumulation
            with model.no_sync() if quiet else contextlib.nullcontext():
                (loss_of(model, rank, step, index) * factor / accumulation).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        for each in optimizers:
            each.step()
            each.zero_grad()


def header(trace):
    return json.loads((trace / "trace.json").read_text())


def tensors(trace, step=0, rank=0):
    return load_file(trace / f"step-{step}" / f"rank-{rank}.safetensors")
