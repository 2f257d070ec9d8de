"""A trainer of your own, as a subject. Put your loop in place of this one, and name its FEATURES.

lockstep fuzz --subject-cmd 'python examples/subject.py'
"""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

import lockstep
from lockstep.subjects import serve

FEATURES = {
    "optimizer": {"only": "AdamW"},
    "accumulation": {},
    "clipping": {},
    "decay": {},
    "masks": {},
    "hidden": {"values": "12:1 24:1"},  # transformers wants a multiple of the head count.
    "kv_heads": {"only": "1|2"},
}


def train(case: Path) -> None:
    recipe = json.loads((case / "recipe.json").read_text())
    batches = load_file(case / "batches.safetensors")
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**recipe["model"])
    )
    model.load_state_dict(load_file(case / "weights.safetensors"))
    (group,) = recipe["groups"]
    optimizer = torch.optim.AdamW(model.parameters(), group["lr"][0], weight_decay=group["weight_decay"])

    with lockstep.record(case / "trace", model, optimizer, steps=recipe["steps"], check=False):
        for step_ids, step_labels in zip(batches["input_ids"], batches["labels"], strict=True):
            count = max(1, int((step_labels[..., 1:] != -100).sum()))
            for ids, labels in zip(step_ids[:, 0], step_labels[:, 0], strict=True):  # Those of rank 0.
                model(input_ids=ids, labels=labels, num_items_in_batch=count).loss.backward()
            if recipe["clip"]:
                torch.nn.utils.clip_grad_norm_(model.parameters(), recipe["clip"])
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    serve("the example trainer", FEATURES, train)
