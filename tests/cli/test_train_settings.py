"""The data formats, optimizers, epochs, trackers and record of `equishard train`, from the command line."""

import hashlib
import importlib.metadata
import json

import pytest

from equishard import EquishardError, Mesh, Offload, Plan
from equishard.cli import parse
from equishard.cli.train import run
from equishard.research.train import start
from equishard.research.train.local import fit_mesh
from tests.cli.test_train import plain_run
from tests.cli.train_runner import SMALL, metrics, write_config
from tests.research.conversations import json_lines, write_format


@pytest.mark.slow
def test_the_same_conversations_give_the_same_losses_in_any_format(train, tmp_path, model):
    flags = ("--model", model, "--seq-len", 96, "--batch", 2, "--lr", 0.01, "--shuffle", "--no-export")
    train(*flags, "--data", write_format(tmp_path, "chats.jsonl"), "--steps", 4, "--out", "unbroken")
    for name in "chats.jsonl", "chats.json", "chats.parquet", "saved", "sharegpt.json", "alpaca.json", "alpaca.csv":
        train(*flags, "--data", write_format(tmp_path, name), "--steps", 2, "--save-every", 2, "--out", f"run-{name}")
        train("--resume", "--steps", 4, "--out", f"run-{name}")
        assert metrics(tmp_path / f"run-{name}", "loss") == metrics(tmp_path / "unbroken", "loss"), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "kind", "settings"),
    [
        ("--betas 0.5,0.6 --eps 1e-3", "AdamW", {"betas": (0.5, 0.6), "eps": 1e-3}),
        ("--optimizer adam --betas 0.5 0.6 --eps 1e-3 --backend jax", "Adam", {"betas": (0.5, 0.6), "eps": 1e-3}),
        ("--optimizer sgd --momentum 0.8", "SGD", {"momentum": 0.8}),
        ("--optimizer adafactor --mesh data=2 --zero 3", "Adafactor", {}),
        ("--optimizer adagrad --eps 1e-3", "Adagrad", {"eps": 1e-3}),
        ("--optimizer rmsprop --momentum 0.5 --eps 1e-3", "RMSprop", {"momentum": 0.5, "eps": 1e-3}),
    ],
)
def test_each_optimizer_follows_torchs_through_a_resume(train, tmp_path, model, data, flags, kind, settings):
    import torch

    recipe = ("--model", model, "--data", data, *SMALL, "--weight-decay", 0.1, *flags.split())
    train(*recipe, "--steps", 2, "--save-every", 2, "--out", "run")
    train("--resume", "--steps", 4, "--out", "run")
    figures, _, _ = plain_run(
        model, data, lambda p: getattr(torch.optim, kind)(p, weight_decay=0.1, **settings), [0.01] * 4
    )
    assert metrics(tmp_path / "run", "loss", "grad_norm") == pytest.approx(figures, rel=1e-5)


@pytest.mark.parametrize("flags", ["--shuffle --mesh data=2", "--shuffle", ""])
@pytest.mark.slow
def test_epochs_learn_each_record_that_many_times(train, tmp_path, model, data, flags):
    from equishard.checkpoint import read_checkpoint
    from equishard.research.data import Dataset, Encoder, byte_tokenizer

    recipe = ("--model", model, "--data", data, *SMALL, "--decay", "linear", "--out", "run", *flags.split())
    assert train.start(*recipe, "--epochs", 3, stop_at=2).wait().status == 143
    train("--resume", "--out", "run")
    dataset = Dataset(data, Encoder(byte_tokenizer()), 41, 0 if flags else None)
    rows = sum(1 for _ in dataset.batches(1, epochs=3))
    steps = -(-rows // 5)
    assert metrics(tmp_path / "run", "lr") == pytest.approx([0.01 * (1 - step / steps) for step in range(steps)])
    position = read_checkpoint(tmp_path / f"run/step-{steps}").extra["position"]
    assert (position["epoch"], position["records"]) in ((3, 0), (2, 30))


def test_the_record_and_tensorboard_hold_the_run(train, tmp_path, model, data):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    json_lines(tmp_path / "held-out.jsonl", [{"text": "Held out."}])
    flags = ("--model", model, "--data", data, *SMALL, "--eval-data", "held-out.jsonl", "--eval-every", 2)
    train(*flags, "--steps", 3, "--save-every", 1, "--report-to", "tensorboard", "--out", "run")
    train("--resume-from", 1, "--out", "run", "--lr", 0.02, "--zero", 2)
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(metrics(tmp_path / "run", "loss"))
    assert [event.step for event in events.Scalars("eval_loss")] == [2, 3]

    first, second = json.loads((tmp_path / "run/run.json").read_text())["launches"]
    assert [(one["first_step"], one["plan"]["zero"], one["lr"]) for one in (first, second)] == [
        (1, 0, 0.01),
        (2, 2, 0.02),
    ]
    assert second["versions"]["transformers"] == importlib.metadata.version("transformers")
    assert second["evaluation"]["every"] == 2
    digested = {data: second["data"], model / "model.safetensors": second["model"]["weights"]}
    for path, entry in (digested | {tmp_path / "held-out.jsonl": second["evaluation"]}).items():
        assert entry["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.slow
def test_wandb_gets_one_run_across_a_resume(train, tmp_path, model, data):
    pytest.importorskip("wandb")
    train(
        "--model",
        model,
        "--data",
        data,
        *SMALL,
        "--steps",
        2,
        "--save-every",
        2,
        "--report-to",
        "wandb",
        "--out",
        "run",
    )
    train("--resume", "--out", "run", "--steps", 3, "--mesh", "data=2")
    name = json.loads((tmp_path / "run/run.json").read_text())["id"]
    logged = b"".join(path.read_bytes() for path in tmp_path.glob(f"run/wandb/offline-run-*/run-{name}.wandb"))
    assert all(repr(loss).encode() in logged for loss in metrics(tmp_path / "run", "loss"))


@pytest.mark.slow
def test_a_misspelt_lora_target_is_named(train, model):
    message = train.refuse("--model", model, "--lora", "--lora-targets", "q_proj", "v_prj")
    assert "no layer named 'v_prj'. Did you mean 'v_proj'?" in message


@pytest.mark.slow
@pytest.mark.parametrize(("family", "targets"), [("gpt2", "c_attn"), ("llama", "embed_tokens,lm_head,up_proj")])
def test_a_lora_checkpoint_merges_with_a_base_that_is_tied_or_stored_under_other_names(
    train, tmp_path, family, targets
):
    import peft
    import torch
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

    config = write_config(tmp_path / "base", model_type=family, tie_word_embeddings=True)
    AutoModel.from_config(AutoConfig.from_pretrained(config)).save_pretrained(config)  # without the usual prefix
    lora = ("--lora", 2, "--lora-targets", targets, "--mesh", "data=2", "--zero", 3)
    train("--model", "base", *SMALL, *lora, "--steps", 1, "--save-every", 1, "--out", "run")
    train("--resume", "--out", "run", "--steps", 2)
    train("run/step-2", "merged", "--merge", command="export")
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(config), tmp_path / "run/model")
    merged, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), torch.arange(20)[None]
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits, atol=1e-5, rtol=1e-5)


@pytest.fixture
def job(monkeypatch):
    monkeypatch.setattr(start, "run_job", lambda job: job)
    return lambda flags: run(parse(["train", *flags.split()]))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--steps 2 --epochs 1", "not allowed with"),
        ("--betas 0.9", "two numbers"),
        ("--betas 0.9,1", "below 1"),
        ("--optimizer sgd --betas 0.9,0.9", "SGD has no --betas"),
        ("--lora-alpha 4", "needs --lora"),
        ("--columns prompt", "FIELD=COLUMN"),
        ("--report-to mlflow", "'tensorboard', 'wandb'"),
        ("--eval-every 2", "needs --eval-data"),
    ],
)
def test_bad_settings_are_named(job, flags, message):
    with pytest.raises(EquishardError, match=message):
        job(flags).recipe(1)


def test_flags_override_a_deepspeed_configs_optimizer(job, tmp_path):
    optimizer = {"type": "AdamW", "params": {"betas": [0.8, 0.9], "eps": 1e-6}}
    (tmp_path / "ds.json").write_text(json.dumps({"optimizer": optimizer}))
    assert job(f"--plan {tmp_path}/ds.json --betas 0.5,0.6").recipe(1).optimizer_settings == {
        "betas": [0.5, 0.6],
        "eps": 1e-6,
    }
    assert job(f"--plan {tmp_path}/ds.json --optimizer sgd").recipe(1).optimizer_settings == {}


def test_an_inherited_plan_gives_way_to_flags(job, tmp_path):
    offload = Offload(optimizer="cpu", parameters="cpu")
    saved = Plan(mesh=Mesh(data=2, tensor=2), zero=3, precision="fp16", reduce_dtype="fp16", offload=offload)
    record = {"recipe": {}, "plan": saved.to_dict(), "options": {"accumulate": 2}}
    (tmp_path / "run.json").write_text(json.dumps(record))

    def resumed(flags):
        return job(f"--resume --out {tmp_path} {flags}")

    assert (resumed("").plan, resumed("").options.accumulate) == (saved, 2)
    changed = resumed("--mesh sequence=3 --zero 1 --precision bf16").plan
    assert changed == Plan(mesh=Mesh(sequence=3), zero=1, precision="bf16", offload=Offload(optimizer="cpu"))
    assert resumed("--backend jax").plan.offload == Offload()
    assert (resumed("--reset-plan").plan, resumed("--reset-plan").options.accumulate) == (Plan(precision="fp16"), None)


def test_a_mesh_is_inherited_where_it_fits():
    mesh, opened = Mesh(data=2, tensor=2), Mesh(tensor=2)
    assert [fit_mesh(mesh, gpus) for gpus in (0, 8, 4, 2, 3, 1)] == [mesh, mesh, mesh, opened, Mesh(), Mesh()]
    assert [fit_mesh(mesh, 0, launched) for launched in (4, 6, 3)] == [mesh, opened, Mesh()]
