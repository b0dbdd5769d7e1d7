"""Every head's own `.loss` is the plain model's on the global batch."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf

from equishard import FPDT, EquishardError, Mesh, Plan
from equishard.backends import torch as backend
from tests.sampling import slow
from tests.torch.heads import FAMILIES, build_head, head_batch, shrunk
from tests.torch.support import (
    assert_same,
    build,
    compare,
    make_batch,
    plain_gradients,
    plain_loss,
    randomise,
    with_lora,
)

QUICK = ["t5", "bart", "whisper", "hubert", "llava", "qwen2_vl", "bert"]
CASES = [(kind, family) if family in QUICK else slow(kind, family) for kind in FAMILIES for family in FAMILIES[kind]]


def own_loss(model, batch):
    return model(**batch).loss


def equal(plain, plan, batches):
    compare(plain, plan, batches, 2e-5, loss_of=own_loss)


def head_is_equal(kind, family, plan):
    equal(build_head(kind, family), plan, [head_batch(kind, family, rows, seed=rows) for rows in (5, 4)])


@pytest.mark.parametrize(("kind", "family"), CASES)
def test_a_head_under_data_ranks(ranks, kind, family):
    ranks.run(2, head_is_equal, kind, family, Plan(zero=3))


def equal_or_refused(kind, family, plan):
    try:
        head_is_equal(kind, family, plan)
    except EquishardError as error:
        return str(error)


@pytest.mark.parametrize(("kind", "family"), CASES)
@pytest.mark.sample(3)
def test_a_head_under_tensor_ranks(ranks, kind, family):
    first, second = ranks.run(2, equal_or_refused, kind, family, Plan(mesh=Mesh(tensor=2)))
    assert (first is None) == (second is None)
    assert first is None or (family not in ("t5", "bert", "llama") and "tensor" in first), first


def more_ranks_than_rows():
    for kind, family in (("Seq2SeqLM", "t5"), ("QuestionAnswering", "bert"), ("ImageTextToText", "llava")):
        equal(build_head(kind, family), Plan(mesh=Mesh(replica=2), zero=2), [head_batch(kind, family, 3)])
    compare(build("llama"), Plan(mesh=Mesh(sequence=2), fpdt=FPDT(chunk=6)), [make_batch(1), make_batch(3)], 1e-5)
    compare(build("gpt2"), Plan(zero=3), [make_batch(3), make_batch(6)], 1e-10)


@pytest.mark.slow
def test_more_ranks_than_rows(ranks):
    ranks.run(4, more_ranks_than_rows)


def xlnet(plan):
    plain = randomise(
        hf.XLNetLMHeadModel(hf.XLNetConfig(vocab_size=61, d_model=16, n_layer=2, n_head=2, d_inner=8, dropout=0.0))
    )
    equal(plain.train(), plan, [head_batch("MaskedLM", "xlnet")])


@pytest.mark.parametrize(
    "plan", [Plan(zero=2), Plan(mesh=Mesh(tensor=2), tensor_rules={"*.layer_1": "column", "*.layer_2": "row"})]
)
def test_a_causal_model_whose_loss_is_not_ours_keeps_it(ranks, plan):
    ranks.run(2, xlnet, plan)


LOSSES = {
    "masked mean": lambda logits, labels: (logits[..., 0].square() * (labels >= 0)).sum() / (labels >= 0).sum(),
    "sum over a count on the host": lambda logits, labels: (
        logits[..., 0][labels >= 0].exp().sum() / int((labels >= 0).sum())
    ),
    "root of a mean": lambda logits, labels: logits.square().mean().sqrt() + 0.5 * logits.abs().sum() / len(labels),
    "class weights": lambda logits, labels: F.cross_entropy(
        logits.flatten(0, 1), labels.flatten(), torch.linspace(1, 3, 101, dtype=logits.dtype), label_smoothing=0.1
    ),
}


def custom_loss(name):
    plain = build("gpt2")
    plain.loss_function = lambda logits, labels, *_, **__: LOSSES[name](logits, labels)
    equal(plain, Plan(zero=3), [make_batch(3), make_batch(4)])


@pytest.mark.parametrize("name", LOSSES)
def test_the_normalisation_of_a_custom_loss_is_found(ranks, name):
    ranks.run(2, custom_loss, name)


def coupled_rows():
    tower = shrunk("clip_vision_model", image_size=4, patch_size=2).to_dict()
    clip = hf.CLIPModel(
        hf.CLIPConfig(text_config=shrunk("clip_text_model").to_dict(), vision_config=tower, projection_dim=8)
    )
    batch = {
        "input_ids": head_batch("MaskedLM", "clip", 4)["input_ids"],
        "pixel_values": torch.ones(4, 3, 4, 4).cumsum(0),
    }
    equal(
        randomise(clip.double()),
        Plan(zero=3),
        [batch | {"return_loss": True, "pixel_values": batch["pixel_values"].double()}],
    )
    centred = build("gpt2")
    centred.loss_function = lambda logits, *_, **__: (logits - logits.mean(0)).square().mean()
    equal(centred, Plan(), [make_batch(3)])


def test_a_loss_that_couples_rows(ranks):
    ranks.run(2, coupled_rows)


def other_forms():
    plain, batch = build_head("Seq2SeqLM", "t5"), head_batch("Seq2SeqLM", "t5")
    batch["labels"][3:] = -100  # all of the second rank's
    equal(copy.deepcopy(plain), Plan(zero=1, checkpointing=True), [batch])
    model = backend.shard(copy.deepcopy(plain), Plan())
    own = {key: value[3 * dist.get_rank() :][:3] for key, value in batch.items()}  # as from a DistributedSampler
    for call in (model, torch.compile(model, backend="eager")):
        torch.testing.assert_close(call(**own, return_dict=False, return_logits=True)[0], own_loss(plain, batch))
    torch.compiler.reset()
    pixels = {"pixel_values": torch.ones(4, 3, 8, 8)}
    masked = backend.shard(hf.ViTMAEForPreTraining(shrunk("vit_mae")), Plan())  # it masks at random
    loss = own_loss(masked, backend.local_batch(masked, pixels))
    return loss.item()


@pytest.mark.slow
def test_no_labels_on_a_rank_tuples_compiling_and_random_masks(ranks):
    first, second = ranks.run(2, other_forms)
    assert first == second > 0


def adapters():
    import peft

    plain = build_head("SequenceClassification", "bert")
    plain = randomise(peft.get_peft_model(plain, peft.LoraConfig(task_type="SEQ_CLS", r=2)).double())
    equal(plain, Plan(zero=3), [head_batch("SequenceClassification", "bert")])
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    tuned = randomise(peft.get_peft_model(build("gpt2"), prompt).double())
    compare(tuned, Plan(zero=2), [make_batch(3)], 2e-5, loss_of=lambda model, batch: own_loss(model, batch).double())


def test_adapters_around_other_heads(ranks):
    ranks.run(2, adapters)


def with_logits(plan):
    plain, batch = with_lora(build("llama")).double(), make_batch()
    model = backend.shard(copy.deepcopy(plain), plan)
    local = backend.local_batch(model, batch)
    assert model(**local, return_logits=False).logits is None
    result = model(**local, return_logits=True)
    (result.loss + result.logits.square().mean()).backward()
    logits, expected = plain(input_ids=batch["input_ids"]).logits, plain_loss(plain, batch)
    (expected + logits.square().mean()).backward()
    torch.testing.assert_close(
        (result.loss, result.logits), (expected, backend.local_batch(model, logits)), rtol=1e-5, atol=1e-5
    )
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-5)


@pytest.mark.parametrize(
    "plan", [Plan(zero=3), Plan(mesh=Mesh(tensor=2)), Plan(mesh=Mesh(sequence=2), fpdt=FPDT(chunk=6))]
)
def test_return_logits(ranks, plan):
    ranks.run(2, with_logits, plan)


class PenalisedInTraining(hf.GPT2LMHeadModel):
    def forward(self, input_ids, labels=None, **kwargs):
        result = super().forward(input_ids=input_ids, labels=labels, **kwargs)
        if self.training and labels is not None:
            result["loss"] = result.loss + 0.1 * result.logits.square().mean().float()
        return result


def penalised():
    equal(randomise(PenalisedInTraining(build("gpt2").config).double()).train(), Plan(zero=1), [make_batch(3)])


def test_a_term_that_exists_only_in_training_is_kept(ranks):
    ranks.run(2, penalised)


def big_bird():
    with pytest.raises(EquishardError, match=r"replaces modules.*original_full"):
        backend.shard(build_head("MaskedLM", "big_bird"), Plan(mesh=Mesh(tensor=2)))
    plain = build_head("MaskedLM", "big_bird", attention_type="original_full")
    equal(plain, Plan(mesh=Mesh(tensor=2)), [head_batch("MaskedLM", "big_bird")])


def test_a_model_that_replaces_its_modules_is_refused_under_tensor_ranks(ranks):
    ranks.run(2, big_bird)
