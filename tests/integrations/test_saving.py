"""What a trainer saves is what the plain one saves, wherever rank 0's folder is."""

import contextlib
import errno
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import equishard as es
from equishard.backends import torch as backend
from tests.integrations import support
from tests.integrations.support import PLANS, model_of
from tests.integrations.test_lightning import fit, language_module, own_module
from tests.integrations.test_trainer import language_model
from tests.sampling import slow, slow_except

SAVING = {"optim": "adamw_torch", "adam_epsilon": 1e-3, "learning_rate": 0.02, "save_strategy": "epoch"}


def drawn_anew(model, seed, *names):
    """As a script's random start gives other values at each launch."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if any(part in name for part in names):
            parameter.requires_grad_(False).normal_(0, 0.3, generator=generator)
    return model


def frozen_layer(seed, folder):
    return drawn_anew(model_of(), seed, "layers.0.mlp", "embed_tokens")


def frozen_experts(seed, folder):
    return drawn_anew(model_of("mixtral", experts_implementation="eager"), seed, "experts")


def new_tokens(seed, folder):
    """peft saves embeddings that were resized. The frozen half of the adapter is random too."""
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    torch.manual_seed(seed)
    model.resize_token_embeddings(model.config.vocab_size + 7, mean_resizing=False)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj"])
    return drawn_anew(peft.get_peft_model(model, config), seed, "lora_A")


def _frozen_resume(folder, make, plan):
    plain = language_model(folder, None, model=lambda: make(0, folder), **SAVING)
    start = support.weights_of(plain.model)
    with support.alone():
        plain.train()
    first = language_model(folder, plan, model=lambda: make(0, folder), **SAVING)
    first.train()
    resumed = language_model(folder, plan, model=lambda: make(1, folder), **SAVING)
    resumed.train(f"{first.args.output_dir}/checkpoint-2")
    support.assert_same_update(support.weights_of(resumed.model), plain.model.state_dict(), start)


@pytest.mark.parametrize(
    ("make", "plan"),
    [
        (frozen_layer, PLANS["zero3"]),
        slow(new_tokens, PLANS["tensor"]),
        slow(frozen_experts, es.Plan(mesh=es.Mesh(expert=2), zero=3)),
    ],
)
def test_a_resume_restores_the_frozen_weights(ranks, tmp_path, make, plan):
    model_of().save_pretrained(tmp_path / "base")
    ranks.run(2, _frozen_resume, tmp_path, make, plan)


def with_a_head():
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj"], modules_to_save=["lm_head", "norm"])
    return peft.get_peft_model(model_of(tie_word_embeddings=False), config)


def own_save(everywhere):
    class Own(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            if everywhere or self.args.should_save:
                self.model.save_pretrained(output_dir)

    return Own


SAVERS = {
    "modules_to_save": lambda: {"model": with_a_head},
    "a subclass": lambda: {"cls": own_save(True), "model": lambda: model_of(tie_word_embeddings=True)},
    "a subclass on rank 0": lambda: {"cls": own_save(False), "model": with_a_head},
}


def _saved_files(folder, saver, plan):
    def saved(plan):
        trainer = language_model(folder, plan, **SAVERS[saver](), **SAVING)
        with contextlib.nullcontext() if plan else support.alone():
            trainer.train()
            trainer.save_model(f"{trainer.args.output_dir}/final")
        (file,) = Path(trainer.args.output_dir, "final").glob("*.safetensors")
        return load_file(file)

    torch.testing.assert_close(saved(plan), saved(None), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("saver", "plan"),
    [
        ("modules_to_save", "zero3"),
        ("a subclass", "tensor"),
        slow("a subclass", "zero3"),
        slow("a subclass", "pipeline"),
        slow("a subclass on rank 0", "zero3"),
    ],
)
def test_save_pretrained_writes_the_plain_trainers_files(ranks, tmp_path, saver, plan):
    ranks.run(2, _saved_files, tmp_path, saver, PLANS[plan])


def _state_dicts(folder):
    trainer = language_model(folder, es.Plan(zero=1), own_save(False), bf16=True, eval_strategy="no")
    trainer.train()
    trainer.save_model()
    saved, masters = load_file(folder / "planned/model.safetensors"), backend.full_state_dict(trainer.model)
    torch.testing.assert_close(saved, {name: masters[name] for name in saved}, rtol=0, atol=0)

    module, _ = fit(language_module, folder, PLANS["zero3"], 1)
    entries = module.state_dict()
    torch.testing.assert_close({name: entry.clone() for name, entry in entries.items()}, support.weights_of(module))
    entries["model.model.norm.weight"].zero_()
    assert not module.model.model.norm.weight.any()


@pytest.mark.slow
def test_a_state_dict_has_master_weights_and_takes_edits(ranks, tmp_path):
    ranks.run(2, _state_dicts, tmp_path)


def _unshared(folder, how):
    """Saves, a resume from the last checkpoint, the load of the best, and the final model."""
    options = SAVING | {"num_train_epochs": 3, "load_best_model_at_end": True, "metric_for_best_model": "rank"}
    out = folder / "disk/out"

    def make(plan, **changes):
        def score(_):
            return {"rank": {2: 1, 4: 2, 6: 0}[trainer.state.global_step]}

        trainer = language_model(folder, plan, given=lambda _: {"compute_metrics": score}, **options | changes)
        return trainer

    plain = make(None)
    start = support.weights_of(plain.model)
    with support.alone():
        plain.train()
    name = str(out) + (f"-{dist.get_rank()}" if how == "name" and dist.get_rank() else "")
    with support.hidden(folder / "disk") if how == "disk" else contextlib.nullcontext():
        make(PLANS["zero3"], output_dir=name).train()
        if dist.get_rank() == 0:
            shutil.rmtree(out / "checkpoint-4")
            shutil.rmtree(out / "checkpoint-6")
        resumed = make(PLANS["zero3"], output_dir=name)
        resumed.train(True)
        resumed.save_model()
    assert resumed.state.best_model_checkpoint == str(out / "checkpoint-4") and os.listdir(out.parent) == ["out"]
    saved = transformers.AutoModelForCausalLM.from_pretrained(out)
    support.assert_same_update(saved.state_dict(), plain.model.state_dict(), start)


@pytest.mark.parametrize("how", slow_except(["name", "disk"], "disk"))
def test_only_rank_zeros_folder_counts(ranks, tmp_path, how):
    ranks.run(2, _unshared, tmp_path, how)


def _lightning_unshared(folder):
    from lightning.pytorch.callbacks import ModelCheckpoint

    plain, _ = fit(language_module, folder, None, 2)
    with support.hidden(folder / "disk"):
        for epochs, resume in (1, None), (2, "last"):
            saver = ModelCheckpoint(folder / f"disk/{dist.get_rank()}", save_last=True)
            if dist.get_rank():
                saver._find_last_checkpoints = lambda _: set()
            module, _ = fit(language_module, folder, PLANS["zero3"], epochs, resume, callbacks=[saver])
    assert len(module.history) < len(plain.history)
    support.assert_same_update(support.weights_of(module), plain.state_dict(), language_module()[0].state_dict())


@pytest.mark.slow
def test_lightning_resumes_from_rank_zeros_disk(ranks, tmp_path):
    ranks.run(2, _lightning_unshared, tmp_path)


def full_disk():
    return mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left"))


def _full_disk(folder):
    class Fills(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, **_):
            if state.global_step == 4 and dist.get_rank() == 1:
                disk.enter_context(full_disk())

    trainer = language_model(folder, PLANS["zero3"], given=lambda _: {"callbacks": [Fills()]}, **SAVING)
    with contextlib.ExitStack() as disk, pytest.raises(es.EquishardError, match="No space left"):
        trainer.train()
    dist.barrier()
    out = Path(trainer.args.output_dir)
    assert [path.name for path in out.rglob("checkpoint-*")] == ["checkpoint-2"]
    dist.barrier()
    if dist.get_rank() == 0:  # as another program's kill leaves it, with a file that a subclass wrote beforehand
        (out / "checkpoint-4/equishard").mkdir(parents=True)
        (out / "checkpoint-4/notes.txt").write_text("mine")
    resumed = language_model(folder, PLANS["zero3"], **SAVING)
    resumed.train(True)
    torch.testing.assert_close(support.weights_of(resumed.model), support.weights_of(trainer.model), rtol=0, atol=0)
    assert (out / "checkpoint-4/notes.txt").exists() and (out / "checkpoint-4/equishard/manifest.json").exists()


def test_a_full_disk_leaves_only_whole_checkpoints(ranks, tmp_path):
    ranks.run(2, _full_disk, tmp_path)


def _unwritable(folder):
    trainer = language_model(folder, PLANS["zero3"], **SAVING)
    with support.hidden(folder / "planned/_saving", (0,)), pytest.raises(es.EquishardError, match="Cannot write check"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_folder_that_cannot_be_written_is_refused_before_the_first_step(ranks, tmp_path):
    ranks.run(2, _unwritable, tmp_path)


def _lightning_full_disk(folder):
    _, trainer = fit(own_module, folder, PLANS["zero3"], 1)
    path = Path(trainer.checkpoint_callback.best_model_path)
    before = path.read_bytes()
    with full_disk(), pytest.raises(es.EquishardError, match="No space left"):
        trainer.save_checkpoint(path, weights_only=True)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


@pytest.mark.slow
def test_a_failed_save_keeps_lightnings_file(ranks, tmp_path):
    ranks.run(2, _lightning_full_disk, tmp_path)


def _rank_zero_saves_alone(folder, plan):
    import lightning

    class Saves(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1 and state.is_world_process_zero:
                trainer.save_model(folder / "alone")

    trainer = language_model(
        folder, plan, given=lambda _: {"callbacks": [Saves()]}, save_strategy="steps", save_steps=1
    )
    trainer.train()
    alone, together = (load_file(folder / name / "model.safetensors") for name in ("alone", "planned/checkpoint-1"))
    torch.testing.assert_close(alone, together, rtol=0, atol=0)

    class LightningSaves(lightning.Callback):
        def on_train_epoch_end(self, trainer, module):
            if trainer.is_global_zero:
                trainer.save_checkpoint(folder / "alone.ckpt")

    _, trainer = fit(language_module, folder, plan, 1, callbacks=[LightningSaves()])
    alone, together = map(torch.load, (folder / "alone.ckpt", trainer.checkpoint_callback.best_model_path))
    torch.testing.assert_close(alone["state_dict"], together["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(*(one["optimizer_states"][0]["state"] for one in (alone, together)), rtol=0, atol=0)


@pytest.mark.parametrize("plan", slow_except(["zero3", "pipeline"], "zero3"))
def test_a_callback_may_save_on_rank_zero_alone(ranks, tmp_path, plan):
    ranks.run(2, _rank_zero_saves_alone, tmp_path, PLANS[plan])
