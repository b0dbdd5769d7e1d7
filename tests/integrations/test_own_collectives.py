"""Losses that gather from all ranks when torch.distributed is up, sentence-transformers' among them."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn

from tests.integrations import support
from tests.integrations.support import PLANS, compare_trainers, model_of, planned, settings, texts, tokenizer


class Contrast(nn.Module):
    """As open_clip's loss: it keeps its rank, and puts its own rows back among the gathered ones."""

    def __init__(self, distributed):
        super().__init__()
        self.rank, self.world_size = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)

    def forward(self, a, b):
        if dist.is_initialized():
            everyone = [torch.zeros_like(b) for _ in range(self.world_size)]
            dist.all_gather(everyone, b.contiguous())
            b = torch.cat([*everyone[: self.rank], b, *everyone[self.rank + 1 :]]) + everyone[0].detach()
        else:
            b = b + b.detach()
        return F.cross_entropy(a @ b.T, self.rank * len(a) + torch.arange(len(a)))


class Encoder(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.net, self.loss = nn.Sequential(nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5), nn.Linear(5, 4)), loss

    def forward(self, x, y):
        a, b = self.net(x), self.net(y)
        return (a, b) if self.loss is None else {"loss": self.loss(a, b)}


def contrastive(folder, plan, place):
    class InLoss(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return self.contrast(*model(**inputs))

    class InStep(transformers.Trainer):
        def training_step(self, model, inputs, *_):
            self.accelerator.backward(loss := self.contrast(*model(**inputs)))
            return loss.detach()

    torch.manual_seed(0)
    contrast, data = Contrast(plan is not None), [{"x": torch.randn(4), "y": torch.randn(4)} for _ in range(12)]
    args = transformers.TrainingArguments(**settings(folder, plan, include_num_input_tokens_seen="no"))
    kind = {"model": transformers.Trainer, "loss": InLoss, "step": InStep}[place]
    trainer = planned(kind, plan)(Encoder(contrast if place == "model" else None), args, train_dataset=data)
    trainer.contrast = contrast
    return trainer


def _compare(make, folder, plan, options):
    compare_trainers(make, folder, plan, **options)


@pytest.mark.parametrize("place", ["loss", "model", "step"])
def test_each_row_counts_once(ranks, tmp_path, place):
    ranks.run(2, _compare, contrastive, tmp_path, PLANS["zero3"], {"place": place})


def embedder(folder, plan, **changes):
    import datasets
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses

    path = folder / "bert"
    if dist.get_rank() == 0 and not path.exists():
        model_of("bert").bert.save_pretrained(path)
        tokenizer().save_pretrained(path)
    dist.barrier()
    torch.manual_seed(0)
    model = st.SentenceTransformer(str(path), device="cpu")
    in_batch = losses.MultipleNegativesRankingLoss(model, gather_across_devices=True)
    loss = losses.MatryoshkaLoss(model, in_batch, [model.get_embedding_dimension(), 8])
    data = datasets.Dataset.from_dict({"anchor": texts(14, 0), "positive": texts(14, 1)})
    changes["dataloader_drop_last"] = True  # the arguments turn it on whenever there are several processes
    args = st.SentenceTransformerTrainingArguments(
        **settings(folder, plan, include_num_input_tokens_seen="no", **changes)
    )
    return planned(st.SentenceTransformerTrainer, plan)(model, args, data, loss=loss)


def _embeds(folder, first, second):
    import sentence_transformers as st

    def saved(trainer):
        with support.alone() if not hasattr(trainer, "plan") else torch.no_grad():
            trainer.save_model()
        return st.SentenceTransformer(trainer.args.output_dir, device="cpu").encode(texts(3, 2), convert_to_tensor=True)

    ours, got, expected = compare_trainers(embedder, folder, first, then=saved, save_strategy="epoch")
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    with support.as_under_torchrun():
        resumed = embedder(folder, second)
        resumed.train(str(folder / f"planned/checkpoint-{ours.state.global_step // 2}"))
        torch.testing.assert_close(saved(resumed), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), [("zero3", "tensor"), ("tensor", "zero3")])
def test_sentence_transformers_train_save_and_resume(ranks, tmp_path, first, second):
    ranks.run(2, _embeds, tmp_path, PLANS[first], PLANS[second])
