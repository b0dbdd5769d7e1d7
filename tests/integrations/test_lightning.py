"""Lightning under a plan equals the same script on one device."""

import logging
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader

import equishard as es
from equishard.backends import torch as backend
from tests.integrations import support
from tests.integrations.support import PLANS, examples, model_of, tokenizer
from tests.sampling import slow, slow_except
from tests.torch.support import randomise


def language_module():
    import lightning
    import torchmetrics

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.tokens, self.history = model_of(), torchmetrics.SumMetric(sync_on_compute=True), []

        def forward(self, **batch):
            return self.model(**batch)

        def training_step(self, batch, index):
            loss = self(**batch).loss
            self.history.append({"loss": loss.item()})
            return loss

        def validation_step(self, batch, index):
            output = self.model(**batch)
            self.log("loss", output.loss, batch_size=len(batch["labels"]), sync_dist=True)
            self.log("rows", float(len(output.logits)), reduce_fx="sum", batch_size=1, sync_dist=True)

        def on_validation_end(self):
            self.history.append({name: value.item() for name, value in self.trainer.callback_metrics.items()})

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8), "interval": "step"}]

    collate = transformers.DataCollatorForSeq2Seq(tokenizer())
    return Module(), [DataLoader(examples(count), 4, collate_fn=lambda rows: dict(collate(rows))) for count in (13, 7)]


def own_module():
    """Children in a chain, a parameter of its own, batch norm, a child that mixes rows, and a contrastive loss."""
    import lightning

    class Centred(nn.Linear):
        def forward(self, x):
            return super().forward(x - x.mean(0))

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.Linear(3, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 5))
            self.centred, self.heads = Centred(5, 5), nn.ModuleList([nn.Linear(5, 4), nn.Linear(5, 4)])
            self.scale, self.history = nn.Parameter(torch.ones(1)), []

        def training_step(self, x, index):
            code = self.encoder(x)
            first, second = self.heads[0](code), self.heads[1](self.centred(code))
            loss = F.cross_entropy(self.scale * first @ second.T, torch.arange(len(x)))
            self.history.append({"loss": loss.item()})
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.3)

    rows = torch.randn(13, 3, generator=torch.Generator().manual_seed(0))
    return randomise(Module()), [DataLoader(rows, 5, shuffle=True)]


def fit(make, folder, plan, epochs=2, resume=None, **options):
    import lightning

    from equishard.integrations.lightning import Strategy

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    module, loaders = make()
    torch.manual_seed(0)
    trainer = lightning.Trainer(
        strategy=Strategy(plan) if plan else "auto",
        default_root_dir=folder / ("planned" if plan else f"alone-{dist.get_rank()}"),
        max_epochs=epochs,
        logger=False,
        enable_progress_bar=False,
        **{"accumulate_grad_batches": 2, "gradient_clip_val": 0.8} | options,
    )
    trainer.fit(module, *loaders, ckpt_path=resume)
    return module, trainer


def _compare(make, folder, plan, options):
    plain, _ = fit(make, folder, None, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours, _ = fit(make, folder, plan, **options)
    support.assert_same_logs(ours.history, plain.history)
    support.assert_same_update(support.weights_of(ours), plain.state_dict(), make()[0].state_dict())
    return [str(warning.message) for warning in caught if "whole batch" in str(warning.message)]


@pytest.mark.parametrize("plan", slow_except(PLANS, "fpdt"))
def test_a_language_model(ranks, tmp_path, plan):
    assert ranks.run(2, _compare, language_module, tmp_path, PLANS[plan], {}) == [[], []]


@pytest.mark.parametrize(
    ("plan", "options"), [(es.Plan(zero=3), {}), slow(es.Plan(zero=1), {"gradient_clip_algorithm": "value"})]
)
def test_any_loss_of_its_children(ranks, tmp_path, plan, options):
    assert ranks.run(2, _compare, own_module, tmp_path, plan, options) == [[], []]


def _resumes(folder, first, second):
    plain, _ = fit(language_module, folder, None, epochs=3)
    start = language_module()[0].state_dict()
    path = fit(language_module, folder, first, epochs=1)[1].checkpoint_callback.best_model_path
    resumed, trainer = fit(language_module, folder, second, epochs=3, resume=path)
    support.assert_same_update(support.weights_of(resumed), plain.state_dict(), start)

    # A checkpoint is Lightning's own file, and also loads into a module that is sharded.
    last = trainer.checkpoint_callback.best_model_path
    support.assert_same_update(torch.load(last, weights_only=True)["state_dict"], plain.state_dict(), start)
    (metrics,) = trainer.validate(resumed, language_module()[1][1], ckpt_path=last, verbose=False)
    assert metrics == pytest.approx(plain.history[-1], rel=1e-4) and metrics["rows"] == 7


@pytest.mark.parametrize(("first", "second"), [slow("zero3", "tensor"), slow("fpdt", "zero3"), slow(None, "fpdt")])
def test_a_run_resumes_under_another_plan(ranks, tmp_path, first, second):
    ranks.run(2, _resumes, tmp_path, PLANS.get(first), PLANS[second])


def _details(folder):
    import lightning

    module, _ = fit(language_module, folder, es.Plan(zero=2), epochs=1, precision="bf16-mixed")
    assert "bfloat16" in backend.describe(module)
    assert module.history[1]["loss"] == pytest.approx(fit(language_module, folder, None, 1)[0].history[1]["loss"], 0.02)
    module.tokens.update(3.0)
    assert module.tokens.compute() == 3
    with pytest.raises(es.EquishardError, match="Strategy"):
        lightning.Trainer(logger=False).fit(backend.shard(own_module()[0], es.Plan()), *own_module()[1])


@pytest.mark.slow
def test_precision_metrics_and_a_plain_trainer(ranks, tmp_path):
    ranks.run(2, _details, tmp_path)


def _averages(folder, plan, kind):
    from lightning.pytorch import callbacks

    def options():
        average = torch.optim.swa_utils.get_ema_avg_fn(0.5)
        ema, swa = callbacks.WeightAveraging(avg_fn=average), callbacks.StochasticWeightAveraging(0.05, 1, 1)
        return {"callbacks": [ema if kind == "ema" else swa]}

    (plain, _), (ours, _) = (fit(language_module, folder, one, 3, **options()) for one in (None, plan))
    support.assert_same_logs(ours.history, plain.history)
    support.assert_same_update(support.weights_of(ours), plain.state_dict(), language_module()[0].state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ema", "swa"])
@pytest.mark.parametrize("plan", ["zero3", "tensor"])
def test_weight_averaging(ranks, tmp_path, plan, kind):
    ranks.run(2, _averages, tmp_path, PLANS[plan], kind)
