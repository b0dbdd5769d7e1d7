"""Signals, callbacks' wishes and NaN gradients end a run on all ranks, and lose nothing."""

import contextlib
import os
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import equishard as es
from tests.integrations import support
from tests.integrations.support import PLANS, every_step_is_slow, model_of, signal_in_block
from tests.integrations.test_lightning import fit, language_module, own_module
from tests.integrations.test_trainer import language_model
from tests.sampling import slow, slow_except

ADAM = {"optim": "adamw_torch", "adam_epsilon": 1e-3, "learning_rate": 0.02, "num_train_epochs": 3}
LAYERS = 6


def deep_model():
    return model_of(num_hidden_layers=LAYERS)


def _trainer_gives_up(folder, plan, backward, number, signalled):
    """The signal comes in the second micro-batch of step 4, which is in the middle of the second epoch."""
    plain = language_model(folder, None, model=deep_model, **ADAM)
    start = support.weights_of(plain.model)
    plain.train()
    trainer = language_model(folder, plan, model=deep_model, enable_jit_checkpoint=True, **ADAM)
    trainer.shard_model(trainer.model)

    def when():
        return trainer.state.global_step == 3 and trainer.accelerator.sync_gradients

    later = signal_in_block(trainer.model, when, backward, number, signalled)
    before = signal.getsignal(number)
    with every_step_is_slow():
        assert trainer.train().global_step == 3
    assert os.listdir(trainer.args.output_dir) == ["checkpoint-3"] and signal.getsignal(number) == before
    resumed = language_model(folder, plan, model=deep_model, **ADAM)
    resumed.train(True)
    support.assert_same_update(support.weights_of(resumed.model), plain.model.state_dict(), start)
    assert resumed.state.num_input_tokens_seen == plain.state.num_input_tokens_seen
    return len(later)


@pytest.mark.parametrize(
    ("plan", "backward", "number", "signalled"),
    [
        (PLANS["fpdt"], True, signal.SIGTERM, (1,)),
        slow(PLANS["fpdt"], False, signal.SIGTERM, (0, 1)),
        slow(PLANS["zero3"], False, signal.SIGUSR1, (1,)),
        slow(PLANS["zero3"], True, signal.SIGTERM, (0,)),
        slow(PLANS["tensor"], True, signal.SIGTERM, (1,)),
        slow(PLANS["pipeline"], False, signal.SIGTERM, (0,)),
        slow(PLANS["pipeline"], True, signal.SIGTERM, (1,)),
        slow(es.Plan(checkpointing=True), True, signal.SIGTERM, (1,)),
    ],
)
def test_a_trainer_gives_up_the_step_and_saves_the_last(ranks, tmp_path, plan, backward, number, signalled):
    later = ranks.run(2, _trainer_gives_up, tmp_path, plan, backward, number, signalled)
    assert later[signalled[0]] <= 1  # of the blocks' forwards and backwards


class Asks(transformers.TrainerCallback):
    def __init__(self, event, step, action):
        def react(args, state, control, **_):
            if state.global_step == step:
                action(control)

        setattr(self, event, react)


def _signal_at_the_evaluation(folder):
    """The best checkpoint is step 2's, and the limit is 1. Step 4's must outlive the end of `train` all the same."""
    scores = iter(range(9))
    options = {"save_strategy": "epoch", "load_best_model_at_end": True, "save_total_limit": 1, **ADAM}
    options |= {"metric_for_best_model": "score", "greater_is_better": False, "enable_jit_checkpoint": True}
    given = {"compute_metrics": lambda _: {"score": next(scores)}}
    given["callbacks"] = [Asks("on_epoch_end", 4, lambda _: signal.raise_signal(signal.SIGTERM))]
    trainer = language_model(folder, PLANS["zero3"], given=lambda _: given, **options)
    trainer.train()
    assert next(scores) == 1 and sorted(os.listdir(trainer.args.output_dir)) == ["checkpoint-2", "checkpoint-4"]


@pytest.mark.slow
def test_an_evaluation_is_given_up_too(ranks, tmp_path):
    ranks.run(2, _signal_at_the_evaluation, tmp_path)


def _signal_to_the_workers_too(folder):
    def signal_all(_):
        dist.barrier()
        if dist.get_rank() == 0:
            os.killpg(0, signal.SIGTERM)
        dist.barrier()

    assert os.getpgid(0) != os.getpgid(os.getppid())
    callbacks = [Asks("on_step_end", 1, signal_all)]
    options = {"enable_jit_checkpoint": True, "dataloader_num_workers": 1, "eval_strategy": "no"}
    options["per_device_train_batch_size"] = 1
    trainer = language_model(Path(folder), PLANS["zero3"], given=lambda _: {"callbacks": callbacks}, **options)
    trainer.train()


@pytest.mark.slow
def test_a_signal_that_ends_the_loaders_workers_still_saves(launch, tmp_path):
    launch.succeed(_signal_to_the_workers_too, tmp_path)
    assert os.listdir(tmp_path / "planned") == ["checkpoint-1"]


def _one_rank_asks(folder, event, rank):
    def run(plan):
        def ask(control):
            if plan is None or dist.get_rank() == rank:
                control.should_save = control.should_training_stop = True

        trainer = language_model(folder, plan, given=lambda _: {"callbacks": [Asks(event, 2, ask)]}, **ADAM)
        with contextlib.nullcontext() if plan else support.alone():
            trainer.train()
        return trainer.state.global_step, os.listdir(trainer.args.output_dir)

    step, saved = expected = run(None)
    assert run(PLANS["zero3"]) == expected and step < 6 and saved


@pytest.mark.parametrize(
    ("event", "rank"),
    [
        ("on_log", 0),
        *(slow(event, 0) for event in ("on_step_end", "on_step_begin", "on_evaluate")),
        slow("on_epoch_end", 1),
    ],
)
def test_what_a_callback_asks_on_one_rank_all_do(ranks, tmp_path, event, rank):
    ranks.run(2, _one_rank_asks, tmp_path, event, rank)


class Resumable:
    """A loader that Lightning resumes in the middle of an epoch."""

    def __init__(self, batches):
        self.batches, self.position = list(batches), 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.position %= len(self)
        while self.position < len(self):
            self.position += 1
            yield self.batches[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def resumable(make):
    def made():
        module, (loader, *others) = make()
        torch.manual_seed(0)
        return module, [Resumable(loader), *others]

    return made


def on(event, action):
    import lightning

    callback = lightning.Callback()
    setattr(callback, event, lambda trainer, module, *_: action(trainer, module))
    return callback


def _lightning_gives_up(folder, plan, backward, step):
    """Two updates an epoch, of two batches each. The signal comes in the second batch of the update after `step`."""
    from lightning.pytorch.utilities.exceptions import SIGTERMException

    make, found = resumable(language_module), []
    plain, _ = fit(make, folder, None, 3)

    def arm(trainer, module):
        def when():
            return trainer.training and trainer.global_step == step and trainer.fit_loop.epoch_loop.batch_idx % 2

        found.append(signal_in_block(module.model, when, backward, ranks=(1,)))

    with every_step_is_slow(), pytest.raises(SIGTERMException):
        fit(make, folder, plan, 3, callbacks=[on("on_train_start", arm)])
    assert signal.getsignal(signal.SIGTERM) == signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
    (path,) = folder.glob(f"planned/checkpoints/*step={step}.ckpt")
    resumed, _ = fit(make, folder, plan, 3, path)
    support.assert_same_update(support.weights_of(resumed), plain.state_dict(), make()[0].state_dict())
    return len(found[0])


@pytest.mark.parametrize(
    ("plan", "backward", "step"), [("zero3", False, 3), slow("fpdt", True, 1), slow("tensor", True, 2)]
)
def test_lightning_gives_up_the_update_and_saves_the_last(ranks, tmp_path, plan, backward, step):
    assert ranks.run(2, _lightning_gives_up, tmp_path, PLANS[plan], backward, step)[1] <= 1


def _slurm_requeues(folder):
    """Batch norm's statistics have moved in the batch that is given up. The job is stopped twice at the same step."""
    from lightning.pytorch.plugins.environments import SLURMEnvironment
    from lightning.pytorch.utilities.exceptions import SIGTERMException

    make = resumable(own_module)
    plain, _ = fit(make, folder, None, 3)

    def warn(trainer, module):
        if trainer.global_step == 2 and dist.get_rank() == 1:
            signal.raise_signal(signal.SIGUSR1)

    job = {"SLURM_JOB_ID": "17", "SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
    with mock.patch.dict(os.environ, job | {"PATH": str(folder)}):
        for _ in range(2):
            with pytest.raises(SIGTERMException):
                callbacks = [on("on_train_batch_end", lambda t, m: t.fit_loop._should_accumulate() and warn(t, m))]
                fit(make, folder, PLANS["zero3"], 3, callbacks=callbacks, plugins=[SLURMEnvironment()])
        resumed, trainer = fit(make, folder, PLANS["zero3"], 3, plugins=[SLURMEnvironment()])
    assert trainer.ckpt_path.endswith("hpc_ckpt_2.ckpt") and (folder / "asked").read_text() == "requeue 17\n" * 2
    torch.testing.assert_close(support.weights_of(resumed), dict(plain.state_dict()), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_slurms_notice_saves_and_requeues(ranks, tmp_path):
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/asked\n')
    (tmp_path / "scontrol").chmod(0o700)
    ranks.run(2, _slurm_requeues, tmp_path)


def _lightning_stops(folder, event):
    def run(plan):
        def stop(trainer, module):
            trainer.should_stop |= trainer.global_step >= 1 and trainer.is_global_zero

        _, trainer = fit(language_module, folder, plan, 3, callbacks=[on(event, stop)])
        return trainer.global_step, os.path.basename(trainer.checkpoint_callback.best_model_path)

    expected = run(None)
    assert run(PLANS["zero3"]) == expected and expected[0] < 6 and expected[1]


EVENTS = ["on_train_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_epoch_start"]


@pytest.mark.parametrize("event", slow_except(EVENTS, "on_train_batch_end"))
def test_should_stop_on_one_rank_stops_all(ranks, tmp_path, event):
    ranks.run(2, _lightning_stops, tmp_path, event)


def poisoned(model):
    with torch.no_grad():
        model.model.norm.weight[0] = torch.nan
    return model


def _nothing_trained(folder, precision):
    plan = es.Plan(zero=3, precision=precision)
    with pytest.raises(es.EquishardError, match=r"not trained.* 4 steps"):
        language_model(folder, plan, model=lambda: poisoned(model_of()), eval_strategy="no").train()

    def make():
        module, loaders = language_module()
        poisoned(module.model)
        return module, loaders[:1]

    with pytest.raises(es.EquishardError, match=r"not trained.* 2 steps"):
        fit(make, folder, plan, 1)


@pytest.mark.parametrize("precision", slow_except([None, "fp16"], None))
def test_a_run_in_which_every_step_was_skipped_fails(ranks, tmp_path, precision):
    ranks.run(2, _nothing_trained, tmp_path, precision)


def _some_skipped(folder):
    class Spoils(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * (torch.nan if self.state.global_step else 1)

    class Overflows(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * 1e4

    for cls, precision in (Spoils, None), (Overflows, "fp16"):
        trainer = language_model(folder, es.Plan(zero=3, precision=precision), cls, eval_strategy="no")
        assert trainer.train().global_step == 4 and trainer.optimizer.skipped


@pytest.mark.slow
def test_bad_batches_and_a_falling_loss_scale_are_no_failure(ranks, tmp_path):
    ranks.run(2, _some_skipped, tmp_path)


def two_optimizers():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.model = False, model_of()

        def training_step(self, batch, index):
            for optimizer in self.optimizers():
                optimizer.zero_grad()
                self.manual_backward(self.model(**batch).loss)
                optimizer.step()

        def configure_optimizers(self):
            parts = self.model.model.layers
            return [torch.optim.SGD(part.parameters(), lr=0.1) for part in parts[:2]]

    return Module(), language_module()[1][:1]


def _between_two_updates_or_in_validation(folder, manual):
    from lightning.pytorch.utilities.exceptions import SIGTERMException

    make = resumable(two_optimizers if manual else language_module)
    options = {"accumulate_grad_batches": 1, "gradient_clip_val": None} if manual else {}
    plain, _ = fit(make, folder, None, **options)

    def arm(trainer, module):
        signal_in_block(module.model, lambda: trainer.global_step == 3 if manual else trainer.validating)

    with every_step_is_slow(), pytest.raises(SIGTERMException):
        fit(make, folder, PLANS["zero3"], callbacks=[on("on_train_start", arm)], **options)
    (path,) = folder.glob(f"planned/checkpoints/*step={4 if manual else 2}.ckpt")
    resumed, _ = fit(make, folder, PLANS["zero3"], resume=path, **options)
    support.assert_same_update(support.weights_of(resumed), plain.state_dict(), make()[0].state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("manual", [False, True])
def test_lightning_keeps_an_update_that_has_begun_to_change_weights(ranks, tmp_path, manual):
    ranks.run(2, _between_two_updates_or_in_validation, tmp_path, manual)
