"""A run that is killed at any point of a save resumes, and ends with the weights of the uninterrupted run."""

import contextlib
import json
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import equishard as es
from equishard.backends import torch as backend
from tests.integrations import support
from tests.integrations.launcher import kill_all_ranks
from tests.integrations.test_lightning import fit, language_module
from tests.integrations.test_trainer import language_model

PLAN = es.Plan(zero=3)
_CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink")


class Points:
    """Counts rank 0's changes to files, and its function calls, during a save. At `kill`, all ranks die."""

    def __init__(self, kill):
        self.kill, self.counts, self.active = kill, {"change": 0, "call": 0}, False
        sys.addaudithook(self._audit)

    @contextlib.contextmanager
    def counting(self):
        self.active = dist.get_rank() == 0
        sys.setprofile(lambda frame, event, _: event in ("call", "c_call") and self._reach("call"))
        yield
        sys.setprofile(None)
        self.active = False

    def _audit(self, event, arguments):
        if event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            self._reach("change")

    def _reach(self, kind):
        if self.active:
            if [kind, self.counts[kind]] == self.kill:
                kill_all_ranks()
            self.counts[kind] += 1


def trainer_run(folder, points, resume, twice=False):
    """Two steps an epoch. The save of step 4 replaces that of step 2, which is the only one kept."""
    options = {"optim": "adamw_torch", "learning_rate": 0.02, "num_train_epochs": 3, "eval_strategy": "no"}
    options |= {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}
    trainer = language_model(folder, PLAN, **options)
    save = trainer._save_checkpoint

    def watched(model, trial):
        watch = trainer.state.global_step == 4
        if watch and twice:
            save(model, trial)
        with points.counting() if watch else contextlib.nullcontext():
            save(model, trial)

    trainer._save_checkpoint = watched
    trainer.train(resume_from_checkpoint=resume)
    assert sorted(os.listdir(trainer.args.output_dir)) == ["checkpoint-6"]
    return trainer.model


def same_step_again(folder, points, resume):
    """As when a callback asks for a save at the end of an epoch whose last step was saved."""
    return trainer_run(folder, points, resume, twice=True)


def lightning_run(folder, points, resume):
    """The save of the second epoch writes its file, removes the first epoch's, and replaces last.ckpt."""
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Watched(ModelCheckpoint):
        def on_train_epoch_end(self, trainer, module):
            with points.counting() if trainer.current_epoch == 1 else contextlib.nullcontext():
                super().on_train_epoch_end(trainer, module)

    saver = Watched(folder / "saved", save_last=True, save_on_train_epoch_end=True)
    module, trainer = fit(language_module, folder, PLAN, 3, "last" if resume else None, callbacks=[saver])
    assert not resume or trainer.ckpt_path, "it started again"
    for file in (folder / "saved").glob("*.ckpt"):
        assert torch.load(file, weights_only=True)["state_dict"]
    return module


RUNS = {"Trainer": trainer_run, "the same step again": same_step_again, "Lightning": lightning_run}


def life(kind, folder, kill=None, resume=False):
    folder, points = Path(folder), Points(kill)
    weights = backend.full_state_dict(RUNS[kind](folder, points, resume))
    if dist.get_rank() == 0:
        torch.save(weights, folder / "weights.pt")
        (folder / "counts.json").write_text(json.dumps(points.counts))


def spread(count, wanted):
    """The middles of `wanted` equal parts of `range(count)`."""
    return sorted({(2 * part + 1) * count // (2 * wanted) for part in range(wanted)})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes", "calls"), [("Trainer", 24, 4), ("the same step again", 24, 0), ("Lightning", 24, 14)]
)
def test_every_resume_reaches_the_uninterrupted_weights(launch, tmp_path, kind, changes, calls):
    launch.succeed(life, kind, tmp_path)
    expected, counts = torch.load(tmp_path / "weights.pt"), json.loads((tmp_path / "counts.json").read_text())
    start = support.model_of().lm_head.weight
    assert not torch.equal(next(value for name, value in expected.items() if "lm_head" in name), start)
    points = [["change", at] for at in spread(counts["change"], changes)]
    points += [["call", at] for at in spread(counts["call"], calls)]
    assert len(points) >= 20
    print(f"{kind}: {len(points)} points, of {counts}")
    for point in points:
        folder = tmp_path / "-".join(map(str, point))
        statuses, log = launch(life, kind, folder, point)
        assert statuses == [-9, -9], (point, log)
        for checkpoint in folder.glob("*/checkpoint-*"):
            assert {"trainer_state.json", "model.safetensors", "rng_state.pth"} < set(os.listdir(checkpoint)), point
        launch.succeed(life, kind, folder, None, True)
        torch.testing.assert_close(torch.load(folder / "weights.pt"), expected, rtol=0, atol=0, msg=str(point))
