"""The DeepSpeed engine, against what DeepSpeed itself gave on two CPU ranks, and against a plain loop."""

import json

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader

import equishard as es
from equishard.integrations import deepspeed
from tests.integrations import deepspeed_script as script
from tests.integrations import support

CONFIGS = {
    "zero3": script.CONFIG,
    "pipeline": script.CONFIG | {"zero_optimization": {"stage": 1}, "pipeline": {"stages": 2}},
}
REFERENCE = json.loads(script.REFERENCE.read_text())


def _compare(folder, first, second):
    for config, resume in (first, False), (second, True):
        logs, outputs = script.train(deepspeed, config, folder, resume)
        support.assert_same_logs(logs, REFERENCE["logs"][6 * resume :])
        assert outputs == pytest.approx(REFERENCE["outputs"], abs=1e-5)


@pytest.mark.parametrize(("first", "second"), [("zero3", "pipeline"), ("pipeline", "zero3")])
def test_weights_and_logs_are_deepspeeds_also_after_a_resume(ranks, tmp_path, first, second):
    ranks.run(2, _compare, tmp_path, CONFIGS[first], CONFIGS[second])


def _train_batch(stages):
    model = deepspeed.PipelineModule(script.layers(), num_stages=stages, loss_fn=nn.MSELoss())
    engine, *_ = deepspeed.initialize(model=model, training_data=script.data(), config=script.CONFIG)
    expected = torch.tensor([entry["loss"] for entry in REFERENCE["logs"]]).view(6, 2).mean(1)
    torch.testing.assert_close(torch.stack([engine.train_batch() for _ in range(6)]), expected)
    x, y = script.data().tensors
    with torch.no_grad():
        assert engine(x).flatten().tolist() == pytest.approx(REFERENCE["outputs"], abs=1e-5)
        torch.testing.assert_close(engine.eval_batch(iter([(x, y)] * 2)), F.mse_loss(engine(x), y))


@pytest.mark.parametrize("stages", [1, 2])
def test_train_batch(ranks, stages):
    ranks.run(2, _train_batch, stages)


def _own_pieces(folder):
    """The script brings its optimizer, its scheduler and its ranks' rows, and calls `loss.backward()` itself."""
    plain, model, rows = support.model_of(), support.model_of(), support.examples(16)
    collate = transformers.DataCollatorForSeq2Seq(support.tokenizer())
    theirs, ours = (torch.optim.SGD(one.parameters(), 0.1) for one in (plain, model))
    schedulers = [torch.optim.lr_scheduler.StepLR(one, 1, 0.5) for one in (theirs, ours)]
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2, "zero_optimization": {"stage": 2}}
    engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=ours, lr_scheduler=schedulers[1], config=config)
    assert engine.load_checkpoint(folder) == (None, None) and engine.config is model.config
    own = DataLoader(rows[dist.get_rank() :: 2], 2, collate_fn=collate)
    for number, (whole, batch) in enumerate(zip(DataLoader(rows, 4, collate_fn=collate), own, strict=True)):
        (plain(**whole).loss / 2).backward()
        if number % 2:
            nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
            theirs.step(), schedulers[0].step(), theirs.zero_grad()
            engine.save_checkpoint(folder)  # within an update, which must go on with its first gradients
            engine.load_checkpoint(folder)
        optimizer.zero_grad()
        engine(**batch).loss.backward()
        engine.step()
    engine.save_16bit_model(folder)
    support.assert_same_update(
        torch.load(folder / "pytorch_model.bin"), plain.state_dict(), support.model_of().state_dict()
    )


def test_a_scripts_own_optimizer_and_loader(ranks, tmp_path):
    ranks.run(2, _own_pieces, tmp_path)


def test_a_plan_says_what_it_leaves_out():
    with pytest.warns(UserWarning, match="gradient_accumulation_steps, gradient_clipping, optimizer, scheduler"):
        assert es.Plan.from_deepspeed(script.CONFIG) == es.Plan(zero=3)
