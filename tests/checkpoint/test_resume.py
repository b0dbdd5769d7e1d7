import errno
import itertools
import os
import random
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import equishard as es
from equishard.backends import torch as backend
from equishard.checkpoint import read_checkpoint
from tests.checkpoint.kills import kill_during_saves
from tests.checkpoint.runs import OPTIMIZERS, Net, Run, assert_same, layout
from tests.sampling import slow

MESHES = [sizes for sizes in itertools.product((1, 2), (1, 2, 3, 4), (1, 2, 3), (1, 2)) if np.prod(sizes) <= 4]
plans = st.builds(
    lambda mesh, zero, place: layout(*mesh, zero=zero, offload=es.Offload(optimizer=place)),
    st.sampled_from(MESHES),
    st.integers(0, 3),
    st.sampled_from([None, "cpu"]),
)


def train_and_save(plan, kind, steps, path):
    Run(plan, kind).train(steps).save(path)


def load_and_train(plan, kind, path):
    return Run(plan, kind, seed=1).train(1).load(path).train(2).state()


def check_resume(ranks, path, first, second, kind, steps):
    ranks.run(first.mesh.size(), train_and_save, first, kind, steps, path)
    expected = Run(None, kind).train(steps + 2).state()
    for state in ranks.run(second.mesh.size(), load_and_train, second, kind, path):
        assert_same(state, expected, 1e-9)


@pytest.mark.parametrize(
    ("first", "second", "kind"),
    [
        (layout(data=2, zero=2), layout(), "AdamW"),
        (layout(data=2, zero=1), layout(data=3, zero=3), "Adafactor"),
        (layout(data=2, zero=3), layout(data=2, tensor=2, zero=1, offload=es.Offload(optimizer="disk")), "AdamW"),
        (layout(data=2, pipeline=2, zero=1), layout(data=2, zero=3), "AdamW"),
        (layout(), layout(pipeline=2), "Adafactor"),
    ],
)
def test_a_run_saved_on_one_mesh_continues_like_the_plain_one_on_another(ranks, tmp_path, first, second, kind):
    check_resume(ranks, tmp_path, first, second, kind, steps=2)


@pytest.mark.slow
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(plans, plans, st.sampled_from(sorted(OPTIMIZERS)), st.sampled_from([2, 2, 0]))
def test_a_run_resumes_between_drawn_plans(ranks, tmp_path_factory, first, second, kind, steps):
    check_resume(ranks, tmp_path_factory.mktemp("checkpoint"), first, second, kind, steps)


def draws():
    return torch.rand(2).tolist(), random.random(), np.random.normal()


def interrupt(plan, path, background):
    whole = Run(plan, dropout=0.3)
    torch.manual_seed(torch.distributed.get_rank())
    saving = whole.train(5).save(path, background=background)
    expected = whole.train(5).state(), draws(), vars(whole.optimizer.engine.scaler)
    if background:
        saving.wait()
    resumed = Run(plan, seed=1, dropout=0.3).load(path).train(5)
    assert_same(resumed.state(), expected[0])
    assert (draws(), vars(resumed.optimizer.engine.scaler)) == expected[1:]
    return expected[2]["scale"]


@pytest.mark.filterwarnings("ignore:Skipped a step")
@pytest.mark.parametrize(
    ("plan", "background"),
    [
        (layout(data=2, zero=2, precision="fp16"), False),
        slow(layout(data=2, tensor=2, zero=3, precision="bf16"), True),
        (layout(data=3, zero=3, offload=es.Offload(optimizer="disk", parameters="disk")), True),
    ],
)
def test_five_steps_and_five_more_are_bit_identical_to_ten(ranks, tmp_path, plan, background):
    scales = ranks.run(plan.mesh.size(), interrupt, plan, tmp_path, background)
    assert plan.precision != "fp16" or scales[0] < 2**16


def load_weights_and_stand_still(path):
    plan = layout(data=2, zero=2, precision="bf16")
    first, second = Run(plan).train(1), Run(plan, seed=1).train(1)
    first.save(path)
    backend.load(path, second.model)
    for group in second.optimizer.param_groups:
        group["lr"] = 0.0
    states = first.state(), second.train(1).state()
    return [{name: state[name] for name, _ in first.model.named_parameters()} for state in states]


def test_loading_only_weights_refreshes_the_fp32_masters(ranks, tmp_path):
    saved, stepped = ranks.run(2, load_weights_and_stand_still, tmp_path)[0]
    assert_same(stepped, saved)
    assert not torch.equal(saved["embed.weight"], saved["embed.weight"].bfloat16().float())


def save_and_export(path):
    run = Run(layout(data=2, tensor=2, zero=1)).train(2)
    run.save(path / "all")
    run.save(path / "trained", frozen=False)
    backend.export(path / "export", run.model)
    fresh = Run(layout(replica=2, data=2, zero=3)).load(path / "trained")
    assert_same(fresh.state(), run.state())
    return run.state()


def test_ties_buffers_and_frozen_weights(ranks, tmp_path):
    state = ranks.run(4, save_and_export, tmp_path)[0]
    saved, trained = read_checkpoint(tmp_path / "all"), read_checkpoint(tmp_path / "trained")
    assert saved.aliases == {"head.weight": "embed.weight", "right.weight": "left.weight"}
    assert trained.omitted == ["left.weight"] and saved.weights.keys() - trained.weights.keys() == {"left.weight"}
    files = [load_file(file) for file in (tmp_path / "all").glob("*.safetensors")]
    stored = sum(t.numel() for file in files for name, t in file.items() if name.startswith("model/"))
    assert stored == sum(t.numel() for t in (*Net().parameters(), *Net().buffers()))
    assert [file.name for file in (tmp_path / "export").iterdir()] == ["model.safetensors"]
    exported = load_file(tmp_path / "export/model.safetensors")
    Net().load_state_dict(exported, strict=True)
    assert_same(exported, state)
    assert exported["norm.num_batches_tracked"] == 2


def fail_to_save(path, background, error):
    run = Run(layout(data=2, zero=3)).train(1)
    run.save(path)
    before, files = run.state(), sorted(path.iterdir())
    fails = torch.distributed.get_rank() == 1
    with mock.patch("os.fsync", side_effect=error if fails else None), pytest.raises(Exception) as caught:
        saving = run.train(1).save(path, background=background)
        saving.wait()
    assert_same(run.load(path).state(), before)
    assert sorted(path.iterdir()) == files
    run.train(1).save(path)
    return caught.type, str(caught.value)


@pytest.mark.parametrize(
    ("background", "error"),
    [
        (False, OSError(errno.ENOSPC, "No space left")),
        (True, OSError(errno.ENOSPC, "No space left")),
        (True, MemoryError("died")),
    ],
)
def test_a_failed_save_reaches_every_rank_and_keeps_the_last_checkpoint(ranks, tmp_path, background, error):
    for kind, message in ranks.run(2, fail_to_save, tmp_path, background, error):
        assert kind is es.EquishardError and error.args[-1] in message
    assert read_checkpoint(tmp_path).extra["step"] == 2


def train_while_saving(path):
    run, gate = Run(layout(data=2, zero=3)).train(1), threading.Event()
    before = run.state()
    with mock.patch("os.fsync", lambda _: gate.wait(60)):
        saving = run.save(path, background=True)
        run.train(2)
        assert not saving.done()
        gate.set()
        assert_same(run.load(path).state(), before)  # load waits for the save


def test_training_goes_on_during_a_background_save(ranks, tmp_path):
    ranks.run(2, train_while_saving, tmp_path)


def refusals(path):
    plan = layout(data=2, zero=3)
    run = Run(plan, seed=1).train(1)
    before = run.state()

    def changed(edit):
        model = Net().double()
        edit(model)
        return backend.shard(model, plan)

    sgd, one_group = Run(plan, "SGD"), backend.optimizer(run.model, torch.optim.AdamW)
    for message, call in [
        ("rank-00001.*altered", lambda: run.load(path / "altered")),
        ("state of AdamW, not SGD", lambda: sgd.load(path / "good")),
        ("2 parameter groups, not 1", lambda: backend.load(path / "good", run.model, one_group)),
        ("1 optimizers, but 2", lambda: backend.load(path / "good", run.model, [run.optimizer, one_group])),
        (
            "lacks blocks.2.up.weight",
            lambda: backend.load(
                path / "good", changed(lambda m: m.blocks.append(torch.nn.ModuleDict({"up": torch.nn.Linear(1, 1)})))
            ),
        ),
        ("has no unused", lambda: backend.load(path / "good", changed(lambda m: delattr(m, "unused")))),
        (
            r"unused has shape \(2,\)",
            lambda: backend.load(path / "good", changed(lambda m: setattr(m.unused, "data", torch.zeros(3)))),
        ),
        (
            "ties left.bias, right.bias",
            lambda: backend.load(path / "good", changed(lambda m: setattr(m.right, "bias", m.left.bias))),
        ),
        ("extra.*MultiStepLR", lambda: backend.save(path / "new", run.model, extra=[run.scheduler])),
        ("Schedulers and other state", lambda: backend.save(path / "new", run.model, run.scheduler)),
    ]:
        with pytest.raises(es.EquishardError, match=message):
            call()
    assert_same(run.state(), before)


def test_bad_input_is_named_on_every_rank_before_any_weight_changes(ranks, tmp_path):
    for name in ("good", "altered"):
        ranks.run(2, train_and_save, layout(data=2, zero=1), "AdamW", 1, tmp_path / name)
    (file,) = (tmp_path / "altered").glob("rank-00001-*")
    data = bytearray(file.read_bytes())
    data[8 + int.from_bytes(data[:8], "little")] ^= 1
    file.write_bytes(data)
    ranks.run(2, refusals, tmp_path)
    assert not (tmp_path / "new").exists()


class Counting(torch.nn.Linear):
    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def two_optimizers(plan, path, resume):
    torch.manual_seed(0)
    model = Counting(4, 6).double()
    model.seen = None if resume else {"rows": torch.tensor([1.5], dtype=torch.bfloat16)}
    backend.shard(model, plan)
    optimizers = [
        backend.optimizer(model, torch.optim.Muon, [model.weight], lr=0.1),
        backend.optimizer(model, torch.optim.AdamW, [model.bias], lr=0.1),
    ]
    if resume:
        backend.load(path, model, optimizers)
    for step in range(resume, 2):
        model(torch.eye(4).double()).sin().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        if step == 0:
            backend.save(path, model, optimizers)
    return {name: backend.full_state_dict(model)[name] for name in ("weight", "bias")} | model.seen


def test_several_optimizers_and_a_modules_extra_state(ranks, tmp_path):
    expected = ranks.run(2, two_optimizers, layout(data=2, zero=3), tmp_path, False)[0]
    assert_same(ranks.run(3, two_optimizers, layout(data=3, zero=1), tmp_path, True)[2], expected, 1e-12)


def resume_version_1():
    return Run(layout(data=3, zero=3), seed=1).load(Path(__file__).parent / "version_1").train(2).state()


def test_the_committed_version_1_checkpoint_resumes(ranks):
    """It was saved after two steps on data=2, tensor=2 at stage 1. Never write it again."""
    expected = Run()
    expected.model.load_state_dict(load_file(Path(__file__).parent / "version_1_start.safetensors"))
    assert_same(ranks.run(3, resume_version_1)[0], expected.train(4).state(), 1e-9)


@pytest.mark.parametrize("kills", [4, slow(20)])
def test_kills_during_saves(ranks, tmp_path, kills):
    ranks.run(1, os.getpid)  # starts the server from which the victims are forked, with its imports
    steps, torn = [], []
    for step, half_done in itertools.islice(kill_during_saves(tmp_path), 20):
        steps.append(step)
        torn.append(half_done)
        if len(steps) >= kills and any(torn):
            break
    assert sorted(set(steps)) == steps and any(torn)
    assert_same(Run(layout(), seed=1).load(tmp_path / "checkpoint").state(), Run().train(steps[-1]).state(), 1e-9)
