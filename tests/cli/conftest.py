import json
import os
import random
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from tests.cli.train_runner import Runner, write_config


@pytest.fixture(scope="session")
def server():
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    environment |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", "tests.cli.train_runner"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, **pipes) as process:
        yield process
        process.kill()  # ranks forked by other tests may hold its input open


@pytest.fixture
def train(server, tmp_path):
    runner = Runner(server, tmp_path)
    yield runner
    for run in runner.runs:
        run.end()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Weights with non-zero biases, and no tokenizer."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = write_config(tmp_path_factory.mktemp("model") / "tiny")
    torch.manual_seed(0)
    plain = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    for parameter in plain.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    plain.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    rng, words = random.Random(0), topics["types"].split()

    def text():
        return " ".join(rng.sample(words, 3))[: rng.randint(3, 17)]

    path = tmp_path_factory.mktemp("data") / "data.jsonl"
    records = [{"prompt": text(), "completion": text()} if index % 3 else {"text": text()} for index in range(30)]
    path.write_text("\n".join(map(json.dumps, records)))
    return path
