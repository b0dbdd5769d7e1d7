import json
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import psutil
import pytest

from tests.cli.train_runner import SMALL, metrics, until, write_config
from tests.sampling import slow, slow_except

LONG = ("--seq-len", 16, "--steps", 2000, "--mesh", "data=2", "--zero", 3, "--out", "run")


def documents(batch):
    """Each packed document alone, as transformers' inputs."""
    import torch

    for ids, labels, positions in torch.from_numpy(batch.rows):
        starts = (positions == 0).nonzero().flatten()[1:]
        for own, own_labels in zip(ids.tensor_split(starts), labels.tensor_split(starts), strict=True):
            yield {"input_ids": own[None], "labels": own_labels[None]}


def plain_run(model, data, make_optimizer, rates, clip=1.0, rows=5):
    """Losses and norms, final weights and evaluation loss of transformers alone, one document at a time."""
    import torch
    from transformers import AutoModelForCausalLM

    from equishard.research.data import Dataset, Encoder, byte_tokenizer

    plain, dataset = AutoModelForCausalLM.from_pretrained(model), Dataset(data, Encoder(byte_tokenizer()), 41)
    optimizer, figures = make_optimizer(plain.parameters()), []

    def loss_of(batch):
        return sum(plain(**inputs, num_items_in_batch=batch.labelled).loss for inputs in documents(batch))

    for rate, (batch, _) in zip(rates, dataset.batches(rows), strict=False):
        (loss := loss_of(batch)).backward()
        figures += [loss.item(), torch.nn.utils.clip_grad_norm_(plain.parameters(), clip).item()]
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    return figures, plain, loss_of(next(dataset.batches(1000, repeat=False))[0]).item()


@pytest.mark.parametrize(
    "plan",
    [
        slow(""),
        slow("--mesh data=3 --zero 3 --accumulate 2"),
        "--mesh sequence=2,tensor=2 --zero 2 --chunk 16",
        slow("--backend jax --mesh data=2,sequence=2 --zero 3 --chunk 24"),
    ],
)
@pytest.mark.slow
def test_every_plan_follows_plain_transformers(train, tmp_path, model, data, plan):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    recipe = ("--steps", 5, "--warmup", 2, "--decay", "cosine", "--weight-decay", 0.1, "--eval-data", data)
    run = train("--model", model, "--data", data, *SMALL, *recipe, "--out", "run", *plan.split())
    rates = [0.005, 0.01, 0.01, 0.0075, 0.0025]
    figures, plain, evaluation = plain_run(model, data, lambda p: torch.optim.AdamW(p, weight_decay=0.1), rates)
    assert metrics(tmp_path / "run", "loss", "grad_norm") == pytest.approx(figures, rel=1e-5)
    assert metrics(tmp_path / "run", "lr") == pytest.approx(rates)
    assert metrics(tmp_path / "run")[-1]["eval_loss"] == pytest.approx(evaluation, rel=1e-5)
    inputs = AutoTokenizer.from_pretrained(tmp_path / "run/model")("Some text", return_tensors="pt")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    torch.testing.assert_close(exported(**inputs).logits, plain(**inputs).logits, atol=1e-4, rtol=1e-4)
    assert run.out.count("read as bytes") == 1


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_a_pipeline_follows_plain_transformers(train, tmp_path, data, backend):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model = write_config(tmp_path / "deep", num_hidden_layers=3)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).save_pretrained(model)
    recipe = ("--steps", 5, "--warmup", 2, "--decay", "cosine", "--weight-decay", 0.1, "--eval-data", data)
    plan = ("--backend", backend, "--mesh", "pipeline=2,data=2", "--zero", 1)
    train("--model", model, "--data", data, *SMALL, *recipe, "--out", "run", *plan)
    rates = [0.005, 0.01, 0.01, 0.0075, 0.0025]
    figures, _, evaluation = plain_run(model, data, lambda p: torch.optim.AdamW(p, weight_decay=0.1), rates)
    assert metrics(tmp_path / "run", "loss", "grad_norm") == pytest.approx(figures, rel=1e-5)
    assert metrics(tmp_path / "run")[-1]["eval_loss"] == pytest.approx(evaluation, rel=1e-5)


@pytest.mark.slow
def test_a_deepspeed_config_sets_batch_clipping_optimizer_and_schedule(train, tmp_path, model, data):
    import torch

    warmup = {"warmup_min_lr": 0.1, "warmup_max_lr": "auto", "warmup_num_steps": 2, "warmup_type": "linear"}
    config = {
        "zero_optimization": {"stage": 2, "overlap_comm": True},
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 3,
        "gradient_clipping": 0.5,
        "optimizer": {"type": "SGD", "params": {"lr": "auto", "momentum": 0.9}},
        "scheduler": {"type": "WarmupLR", "params": warmup},
    }
    (tmp_path / "ds.json").write_text(json.dumps(config))
    flags = ("--model", model, "--data", data, "--plan", "ds.json", "--seq-len", 41, "--lr", 0.3, "--out", "run")
    assert "--warmup would have no effect" in train.refuse(*flags, "--warmup", 5)
    run = train(*flags, "--mesh", "data=2", "--steps", 3, "--save-every", 3)
    assert run.out.count("overlap_comm") == 1 and "6 × 41 tokens a step in 3 passes" in run.out
    train(*flags, "--steps", 5, "--resume")  # on one rank, the batch stays 6
    figures, _, _ = plain_run(
        model, data, lambda p: torch.optim.SGD(p, momentum=0.9), [0.1, 0.1, 0.2, 0.3, 0.3], 0.5, 6
    )
    assert metrics(tmp_path / "run", "loss", "grad_norm") == pytest.approx(figures, rel=1e-5)


def test_the_built_in_run_learns_and_reports(train, tmp_path):
    run = train("--steps", 8, "--seq-len", 64, plot=True)
    folder = tmp_path / "runs/train-1"
    rows = metrics(folder)
    assert [row["step"] for row in rows] == list(range(1, 9))
    assert rows[0]["loss"] == pytest.approx(math.log(257), abs=0.2) and rows[-1]["loss"] < rows[0]["loss"] - 1
    assert all(row["tokens_per_second"] > 0 and row["peak_memory"] > 2**26 for row in rows)
    assert all(word in run.err for word in ("loss", "tokens/s", "GiB", "left")) and "cpu" in run.out.lower()
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert "already holds a run" in train.refuse("--out", folder, "--mesh", "data=2")
    assert "finished without checkpoints" in train.refuse("--resume")
    assert metrics(folder) == rows


@pytest.mark.slow
def test_random_weights_follow_the_seed_and_not_the_mesh(train, tmp_path):
    flags = (
        "--model",
        write_config(tmp_path / "config", vocab_size=101, attention_dropout=0.5),
        *SMALL,
        "--steps",
        2,
        "--no-export",
    )
    out = train(*flags, "--out", "a").out
    assert out.count("random weights") == 1 and "dropout is off" in out
    train(*flags, "--out", "b", "--mesh", "tensor=2", "--zero", 3)
    train(*flags, "--out", "c", "--seed", 1)
    train(*flags, "--out", "d", "--dropout")
    a, b, c, d = (metrics(tmp_path / name, "loss", "grad_norm") for name in "abcd")
    assert b == pytest.approx(a, rel=1e-5) and c != pytest.approx(a, rel=1e-3) != d


@pytest.mark.slow
def test_lora_trains_resumes_and_exports_an_adapter(train, tmp_path, model, data):
    import peft
    from transformers import AutoModelForCausalLM

    from equishard.research.data import Dataset, Encoder, byte_tokenizer

    flags = ("--model", model, "--data", data, *SMALL, "--lora", 2)
    train(*flags, "--steps", 4, "--out", "a")
    train(*flags, "--steps", 2, "--out", "b", "--save-every", 2, "--mesh", "tensor=2", "--chunk", 16)
    train("--resume", "--steps", 3, "--out", "b", "--mesh", "data=2", "--zero", 3)
    expected = metrics(tmp_path / "a", "loss", "grad_norm")
    assert metrics(tmp_path / "b", "loss", "grad_norm") == pytest.approx(expected[:6], rel=1e-5)
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), tmp_path / "b/model")
    batches = Dataset(data, Encoder(byte_tokenizer()), 41).batches(5)
    fourth = [next(batches)[0] for _ in range(4)][-1]
    loss = sum(adapted(**inputs, num_items_in_batch=fourth.labelled).loss.item() for inputs in documents(fourth))
    assert loss == pytest.approx(expected[6], rel=1e-5)


@pytest.mark.parametrize(
    ("later", "tolerance"),
    [
        ("--mesh data=2 --zero 3", 0),
        slow("--mesh sequence=3 --zero 1 --chunk 12", 1e-5),
        slow("--backend jax --mesh tensor=2", 1e-5),
    ],
)
def test_a_resumed_run_is_the_uninterrupted_one(train, tmp_path, model, data, later, tolerance):
    recipe = ("--model", model, "--data", data, *SMALL, "--shuffle", "--steps", 7, "--warmup", 1, "--decay", "linear")
    train(*recipe, "--mesh", "data=2", "--zero", 3, "--save-every", 2, "--out", "run")
    folder = tmp_path / "run"
    assert sorted(path.name for path in folder.glob("step-*")) == ["step-4", "step-6", "step-7"]
    expected, weights = (
        metrics(folder, "step", "loss", "grad_norm", "lr"),
        (folder / "model/model.safetensors").read_bytes(),
    )
    for name in "model", "step-7":
        shutil.rmtree(folder / name)
    (folder / "step-6/manifest.json").unlink()  # as if killed while saving
    train("--resume", "--out", "run", *later.split())
    assert metrics(folder, "step", "loss", "grad_norm", "lr") == pytest.approx(expected, rel=tolerance, abs=0)
    if not tolerance:
        assert (folder / "model/model.safetensors").read_bytes() == weights
        assert "started with --batch 5, not 6" in train.refuse("--resume", "--out", "run", "--batch", 6)


def test_a_run_folder_of_version_0_1_resumes_and_ends_as_an_unbroken_run(train, tmp_path):
    """Never regenerate `released_run/`: its age is what is tested.

    It holds 3 steps with the flags below, without the plot and with its paths made relative. Its data files cover gzip,
    UTF-16 with and without a byte-order mark, and joined UTF-8 files.
    """
    import numpy as np
    from safetensors.numpy import load_file

    recipe = ("--model", "model", "--data", "data", "--seq-len", 16, "--batch", 2, "--lr", 0.01, "--warmup", 4)
    plan = ("--mesh", "data=2", "--zero", 3)
    shutil.copytree(Path(__file__).with_name("released_run"), tmp_path, dirs_exist_ok=True)
    assert "Resumed from run/step-3" in train("--resume", "--out", "run", "--steps", 8, *plan).out
    train(*recipe, "--out", "unbroken", "--steps", 8, *plan)

    # Not bit for bit: the first three steps ran on another CPU.
    keys = ("step", "loss", "grad_norm", "lr")
    assert metrics(tmp_path / "run", *keys) == pytest.approx(metrics(tmp_path / "unbroken", *keys), rel=1e-5)
    got, expected = (load_file(tmp_path / name / "model/model.safetensors") for name in ("run", "unbroken"))
    assert got.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(got[name], expected[name], rtol=0, atol=1e-5, err_msg=name)


@pytest.mark.slow
def test_a_late_broken_record_loses_nothing(train, tmp_path, model):
    lines = [json.dumps({"text": f"record {number} " * 3}) for number in range(40)]
    chat = {"messages": [{"role": "assistant", "tool_calls": [{"name": "f"}]}]}  # parses, but does not encode
    (tmp_path / "a.jsonl").write_text("\n".join([*lines * 3, json.dumps(chat)]))
    flags = ("--model", model, "--data", "a.jsonl", "--seq-len", 41, "--batch", 32, "--steps", 4, "--mesh", "data=2")
    message = train.refuse(*flags)
    assert "a.jsonl, line 121" in message and "Step 2 is saved" in message
    (tmp_path / "a.jsonl").write_text("\n".join(lines * 3))
    assert "Resumed from" in train(*flags, "--resume").out
    assert metrics(tmp_path / "runs/train-1", "step") == [1, 2, 3, 4]


def started(train, *flags):
    run, log = train.start(*flags), train.folder / "run/metrics.jsonl"
    until(lambda: not run.processes() or (log.exists() and log.read_text().count("\n") > 1))
    assert len(run.processes()) == 3, (run.logs / "2").read_text()
    return run


@pytest.mark.parametrize(
    ("send", "number"), [(os.kill, signal.SIGTERM), slow(os.killpg, signal.SIGTERM), slow(os.kill, signal.SIGUSR1)]
)
def test_a_signal_saves_and_the_run_goes_on(train, tmp_path, send, number):
    run = started(train, *LONG)
    send(run.pid, number)
    assert run.wait().status == 128 + number and not run.processes(), run.err
    step = len(metrics(tmp_path / "run"))
    assert f"step-{step}" in train("--resume", "--out", "run", "--steps", step + 1, "--no-export").out
    assert metrics(tmp_path / "run", "step") == list(range(1, step + 2))


@pytest.mark.parametrize("victim", slow_except(["rank", "parent", "terminal"], "rank"))
def test_all_ranks_end_together(train, victim):
    run = started(train, *LONG)
    listening = [c.laddr.ip for p in run.processes() for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert set(listening) == {"127.0.0.1"}
    if victim == "terminal":
        os.killpg(run.pid, signal.SIGINT)
    else:
        os.kill(psutil.Process(run.pid).children()[1].pid if victim == "rank" else run.pid, signal.SIGKILL)
    run.wait()
    until(lambda: not run.processes())
    status, message = {"rank": (1, "ended by SIGKILL"), "parent": (-9, ""), "terminal": (130, "interrupted")}[victim]
    assert run.status == status and message in run.err and "Traceback" not in run.err, run.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--zero 4", "invalid choice"),
        ("--steps 0", "not a whole number"),
        ("--lr nan", "not a finite number"),
        ("--mesh sequnce=2", "Did you mean 'sequence'"),
        ("--mesh data=100000", "at most 256"),
        ("--model ./absent --mesh data=2", "not a folder"),
        ("--model .", "no config.json"),
        ("--model t5", "causal language models"),
        ("--model gpt2 --seq-len 65", "only 64 positions"),
        ("--data empty.txt --mesh data=2", "is empty"),
        ("--data short.txt", "too short"),
        ("--eval-data absent.txt", "does not exist"),
        ("--out short.txt/run", "Not a directory"),
        ("--resume --out absent", "no run to resume"),
        ("--backend jax --lora", "--backend torch"),
    ],
)
def test_a_mistake_gets_one_message(train, tmp_path, flags, message):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "short.txt").write_text("Too short.")
    write_config(tmp_path / "t5", model_type="t5")
    write_config(tmp_path / "gpt2", model_type="gpt2", n_positions=64)
    assert message in train.refuse(*flags.split())
    assert not (tmp_path / "runs").exists()


def launch(*flags, cwd, **environment):
    line = [sys.executable, "-m", "equishard", "train", *map(str, flags)]
    return subprocess.Popen(line, cwd=cwd, env=os.environ | environment, stdout=subprocess.PIPE, text=True)


def output(process):
    out, _ = process.communicate()
    assert process.returncode == 0
    return out


@pytest.mark.slow
def test_no_arguments(tmp_path):
    output(launch(cwd=tmp_path))
    losses = metrics(tmp_path / "runs/train-1", "loss")
    assert len(losses) == 100 and sum(losses[-10:]) / 10 < losses[0] / 2


@pytest.mark.slow
def test_a_launcher_gives_the_ranks(train, tmp_path, model, data):
    """The environment is torchrun's, and so is the store, except that it listens only on loopback."""
    import torch.distributed as dist

    listener = socket.create_server(("127.0.0.1", 0))
    store = dist.TCPStore(*listener.getsockname(), is_master=True, master_listen_fd=listener.detach())
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    environment |= {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    flags = ("--model", model, "--data", data, *SMALL, "--steps", 3, "--zero", 3)
    ranks = [launch(*flags, cwd=tmp_path, RANK=rank, LOCAL_RANK=rank, **environment) for rank in "01"]
    first, second = map(output, ranks)
    train(*flags)
    launched, alone = (metrics(tmp_path / f"runs/train-{number}", "loss", "grad_norm") for number in (1, 2))
    assert launched == pytest.approx(alone, rel=1e-5) and "data=2" in first and not second


@pytest.mark.slow
def test_spawned_ranks_equal_forked_ones(train, tmp_path):
    """Ranks are spawned on a GPU machine, and in a process that has threads, as this one."""
    from equishard.cli import main

    flags = ["--steps", "2", "--seq-len", "16", "--mesh", "data=2", "--zero", "2", "--out"]
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr("torch.cuda.device_count", lambda: 0)
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert pool.submit(main, ["train", *flags, str(tmp_path / "a")]).result() == 0
    train(*flags, "b")
    assert metrics(tmp_path / "a", "loss") == pytest.approx(metrics(tmp_path / "b", "loss"), rel=1e-6)


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2_under_fpdt_follows_the_unsharded_run(train, tmp_path):
    (tmp_path / "a.txt").write_text(topics["types"][:1200])
    flags = ("--model", "HuggingFaceTB/SmolLM2-135M", "--data", "a.txt", "--precision", "fp32", "--no-export")
    flags += ("--steps", 5, "--seq-len", 200, "--batch", 2)
    train(*flags, "--out", "alone")
    train(*flags, "--out", "split", "--mesh", "sequence=3", "--zero", 3, "--chunk", 64)
    alone, split = (metrics(tmp_path / name, "loss", "grad_norm") for name in ("alone", "split"))
    assert split == pytest.approx(alone, abs=1e-3)
    assert split[-2] < split[0] < 5  # a pretrained model's loss, and it falls


@pytest.mark.gpu
@pytest.mark.slow
def test_llama_1b_shape_at_128k_tokens(tmp_path):
    shape = {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rope_theta": 500000.0,
        "tie_word_embeddings": True,
    }
    (tmp_path / "config.json").write_text(json.dumps(shape))
    flags = ("--model", ".", "--seq-len", 131072, "--batch", 1, "--steps", 3, "--out", "run", "--no-export")
    out = output(launch(*flags, "--mesh", "data=1", "--precision", "bf16", "--chunk", 16384, cwd=tmp_path))
    rows = metrics(tmp_path / "run")
    print(
        out, *(f"{131072 / r['tokens_per_second']:.2f} s, {r['peak_memory'] / 2**30:.1f} GiB" for r in rows), sep="\n"
    )
    assert "random weights" in out and "NCCL" in out
    assert rows[0]["loss"] == pytest.approx(math.log(128256), abs=2) and rows[-1]["loss"] < rows[0]["loss"]
    assert rows[-1]["peak_memory"] < 34 * 2**30  # 21 GiB of weights, gradients and optimizer state, and the chunks


def test_qlora_trains_resumes_and_merges_into_the_quantised_weights(train, tmp_path, model, data):
    import peft
    import torch
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    flags = ("--model", model, "--data", data, *SMALL, "--quantize", "nf4")
    assert "Add --lora" in train.refuse(*flags, "--out", "never")
    train(*flags, "--lora", 2, "--steps", 3, "--out", "a")
    train(*flags, "--lora", 2, "--steps", 2, "--out", "b", "--save-every", 2, "--chunk", 16)
    train("b/step-2", "merged", "--merge", "--dtype", "fp32", command="export")
    base = AutoModelForCausalLM.from_pretrained(
        model, quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    )
    adapted, ids = peft.PeftModel.from_pretrained(base, tmp_path / "b/model").train(), torch.arange(20)[None]
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits, atol=1e-5, rtol=1e-5)
    train("--resume", "--steps", 3, "--out", "b", "--mesh", "tensor=2")
    expected = metrics(tmp_path / "a", "loss", "grad_norm")
    assert metrics(tmp_path / "b", "loss", "grad_norm") == pytest.approx(expected, rel=1e-5)
