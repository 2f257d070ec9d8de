import os

os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu", HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")
os.environ["TORCH_COMPILE_DISABLE"] = "1"  # DeepSpeed would compile Newton-Schulz.

import pytest  # noqa: E402


def pytest_addoption(parser):
    parser.addoption(
        "--pretrained", metavar="FOLDER", help="a Llama for test_trainer.py, in place of a tiny one"
    )


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "trace"
