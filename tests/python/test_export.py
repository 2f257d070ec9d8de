"""transformers loads what `lockstep ckpt export` writes, and gets the loss that `train` measured."""

import json
import subprocess

import numpy
import pytest
import torch
import transformers

from lockstep.judge import binary

SIZES = {
    "vocab_size": 37,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.25,
}
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "head_dim": 4},
}


def run(*arguments):
    done = subprocess.run([binary(), *arguments, "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("family", MODELS)
def test_transformers_gets_the_validation_loss(family, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokens = numpy.random.default_rng(0).integers(0, SIZES["vocab_size"], (7, 9))
    numpy.save("tokens.npy", tokens)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.02}},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
        "lockstep": {"expert_parallel_size": 2},
    }
    (tmp_path / "ds.json").write_text(json.dumps(config))
    (tmp_path / "model.json").write_text(json.dumps({"model_type": family, **SIZES, **MODELS[family]}))
    options = "--model model.json --config ds.json --ranks 4 --backend sim --steps 3 --out run"
    trained = run("train", *options.split(), "--data", "tokens.npy", "--val-data", "tokens.npy")
    run("ckpt", "export", "run", "model")

    model, loading = transformers.AutoModelForCausalLM.from_pretrained("model", output_loading_info=True)
    assert not any(loading.values())
    ids = torch.from_numpy(tokens)
    ours = trained["validations"][-1]["val_loss"]
    assert ours < trained["losses"][0] - 0.1
    assert model(ids, labels=ids).loss.item() == pytest.approx(ours, rel=1e-5)
