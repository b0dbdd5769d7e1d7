"""Small scripts for the trainers, and the comparison of a run under a plan with the same script alone."""

import contextlib
import errno
import functools
import os
import random
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import equishard as es
from equishard.backends import torch as backend
from tests.torch.support import build

PLANS = {
    "zero3": es.Plan(zero=3),
    "tensor": es.Plan(mesh=es.Mesh(tensor=2), zero=1),
    "fpdt": es.Plan(mesh=es.Mesh(sequence=2), zero=3, fpdt=es.FPDT(chunk=6)),
    "pipeline": es.Plan(mesh=es.Mesh(pipeline=2), zero=1),
}
WORDS = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, 101))]
_TIMINGS = ("runtime", "per_second", "_time")


def tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def texts(count, seed, shortest=2, longest=12):
    generator = random.Random(seed)
    return [" ".join(generator.choices(WORDS[3:], k=generator.randint(shortest, longest))) + " " for _ in range(count)]


def examples(count, seed=0):
    """Of unequal lengths, with unequal numbers of labels."""
    rows = [[WORDS.index(word) for word in text.split()] for text in texts(count, seed, 4, 15)]
    return [{"input_ids": ids, "labels": [-100] * (i % 3) + ids[i % 3 :]} for i, ids in enumerate(rows)]


def model_of(family="qwen3", **changes):
    return build(family, torch.float32, **changes)


def data_ranks(plan):
    return dist.get_world_size() // plan.mesh.size("pipeline", "sequence", "tensor")


def settings(folder, plan, rows=4, per_process=False, **changes):
    """`rows` is the global batch. SGD, because Adam would hide a wrong scale."""
    ranks = 1 if plan is None else dist.get_world_size() if per_process else data_ranks(plan)
    return {
        "output_dir": str(folder / ("planned" if plan else f"alone-{dist.get_rank()}")),
        "per_device_train_batch_size": rows // ranks,
        "per_device_eval_batch_size": 4 // ranks,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "optim": "sgd",
        "learning_rate": 0.1,
        "max_grad_norm": 2.0,
        "logging_steps": 1,
        "include_num_input_tokens_seen": "non_padding",
        "save_strategy": "no",
        "bf16": False,
        "use_cpu": True,
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    } | changes


def planned(cls, plan):
    from equishard.integrations.transformers import with_plan

    return cls if plan is None else with_plan(cls, plan)


@contextlib.contextmanager
def as_under_torchrun():
    """accelerate reads the environment, and keeps what it read for the whole process."""
    from accelerate.state import AcceleratorState

    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    found = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1"}
    with mock.patch.dict(os.environ, found):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)


@contextlib.contextmanager
def hidden(folder, from_ranks=(1,)):
    """As if `folder` were on a disk that those ranks do not have: whatever they open, list or make in it fails."""
    active = [dist.get_rank() in from_ranks]

    def refuse(event, arguments):
        touches = event in ("open", "os.mkdir", "os.listdir", "os.scandir") and isinstance(arguments[0], str | Path)
        if active[0] and touches and Path(arguments[0]).absolute().is_relative_to(folder):
            raise PermissionError(errno.EACCES, "Not on this machine", str(arguments[0]))

    sys.addaudithook(refuse)
    try:
        yield
    finally:
        active[0] = False


def signal_in_block(model, when, backward=False, number=signal.SIGTERM, ranks=(0,)):
    """Once `when()` holds, `ranks` get a signal in their next block's forward, or its backward.

    Returns a list that gets an entry for each later forward or backward of a block. Call it on a sharded model.
    """
    sent, later = [], []

    def reach(in_backward):
        if sent:
            later.append(in_backward)
        elif in_backward == backward and when():
            sent.append(True)
            if dist.get_rank() in ranks:
                signal.raise_signal(number)

    def forward(inner, x):
        result = inner(x)
        reach(False)
        if result.requires_grad:
            result.register_hook(lambda _: reach(True))
        return result

    for block in model.model.layers:
        block.input_layernorm.forward = functools.partial(forward, block.input_layernorm.forward)
    return later


def every_step_is_slow():
    return mock.patch("equishard.backends.torch.runtime.stopping.SLOW_STEP", 0.0)


def alone():
    """transformers would write a model's files on rank 0 only."""
    return mock.patch("torch.distributed.is_initialized", lambda: False)


def weights_of(model):
    if hasattr(model, "_equishard"):
        return backend.full_state_dict(model)
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_same_update(got, expected, start, tolerance=1e-4):
    def flat(weights):
        return torch.cat([weights[name].double().flatten() for name in start])

    update = (flat(expected) - flat(start)).norm()
    assert update > 1e-3 and (flat(got) - flat(expected)).norm() <= tolerance * update, (
        update,
        (flat(got) - flat(expected)).norm(),
    )


def assert_same_logs(got, expected, tolerance=1e-4):
    def values(history):
        return [{key: v for key, v in entry.items() if not any(t in key for t in _TIMINGS)} for entry in history]

    assert expected and len(got) == len(expected)
    for ours, theirs in zip(values(got), values(expected), strict=True):
        if theirs.get("step") == 1 and "rewards/accuracies" in theirs:  # DPO starts with ties, which rounding decides
            del ours["rewards/accuracies"], theirs["rewards/accuracies"]
        assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance / 10, nan_ok=True), (ours, theirs)


def compare_trainers(make, folder, plan, tolerance=1e-4, then=lambda _: None, **options):
    """`make(folder, plan, **options)` builds a trainer, the plain one for no plan. Returns ours, trained, and
    what `then` gives for ours and for the plain one.
    """
    plain = make(folder, None, **options)
    start = weights_of(plain.model)
    with alone():
        plain.train()
    logs, expected = list(plain.state.log_history), then(plain)
    with as_under_torchrun():
        ours = make(folder, plan, **options)
        ours.train()
        assert_same_logs(ours.state.log_history, logs, tolerance)
        got = then(ours)
    assert_same_update(weights_of(ours.model), weights_of(plain.model), start, tolerance)
    return ours, got, expected
