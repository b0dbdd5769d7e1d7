"""Under a trainer, each rank reads its own rows, keeps its own logits, and gets 1F1B's memory."""

import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import equishard as es
from equishard.backends.torch.parts import Part
from equishard.backends.torch.pipeline.run import Run
from tests.integrations import support
from tests.integrations.support import PLANS, compare_trainers, examples, model_of, planned, settings, tokenizer
from tests.sampling import slow, slow_except


class Examples(torch.utils.data.Dataset):
    def __init__(self, count, change=None):
        self.rows, self.change, self.read = examples(count), change, []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.read.append(index)
        return self.change(self.rows[index]) if self.change else self.rows[index]


def trainer_on(folder, plan, data=lambda: Examples(13), collator=None, cls=None, **changes):
    random.seed(0)
    args = transformers.TrainingArguments(**settings(folder, plan, **changes))
    collate = collator() if collator else transformers.DataCollatorForSeq2Seq(tokenizer())
    return planned(cls or transformers.Trainer, plan)(model_of(), args, collate, data())


def examples_read(folder):
    rows = 4 * dist.get_world_size()
    with support.as_under_torchrun():
        trainer = trainer_on(folder, es.Plan(zero=3), lambda: Examples(4 * rows), rows=rows, num_train_epochs=1)
        trainer.train()
    return len(trainer.train_dataset.read) / 4


@pytest.mark.parametrize("size", [2, slow(8)])
def test_a_rank_reads_its_own_rows_and_at_most_two_more(ranks, tmp_path, size):
    assert max(ranks.run(size, examples_read, tmp_path)) <= 4 + 2


def _cropped_if_long(row):
    start = random.randrange(3) if len(row["input_ids"]) > 13 else 0
    return {key: value[start:] for key, value in row.items()}


def _padded_on_the_left():
    words = tokenizer()
    words.padding_side = "left"
    return transformers.DataCollatorForSeq2Seq(words, pad_to_multiple_of=4)


def _cut_to_the_shortest():
    def collate(rows):
        length = min(len(row["input_ids"]) for row in rows)
        return {key: torch.tensor([row[key][:length] for row in rows]) for key in rows[0]}

    return collate


class Curriculum:
    def __init__(self):
        self.pad, self.calls = transformers.DataCollatorForSeq2Seq(tokenizer()), 0

    def __call__(self, rows):
        self.calls += 1
        return self.pad([{key: value[: 5 + self.calls] for key, value in row.items()} for row in rows])


def _with_own_generator():
    generator, pad = random.Random(1), transformers.DataCollatorForSeq2Seq(tokenizer())
    return lambda rows: pad([{k: v[:end] for k, v in row.items()} for row in rows for end in [generator.randint(4, 9)]])


LOADING = {
    "random for some examples": {"data": lambda: Examples(13, _cropped_if_long)},
    "left padding": {"collator": _padded_on_the_left},
    "coupled rows": {"collator": _cut_to_the_shortest},
    "a count": {"collator": Curriculum},
    "a generator": {"collator": _with_own_generator},
}


def same_batches(folder, name):
    compare_trainers(trainer_on, folder, PLANS["zero3"], **LOADING[name])


@pytest.mark.parametrize("name", slow_except(list(LOADING), "random for some examples", "coupled rows"))
def test_any_data_set_and_collator_give_the_lone_scripts_batches(ranks, tmp_path, name):
    ranks.run(2, same_batches, tmp_path, name)


def one_rank_looks_at_a_batch(folder):
    with support.as_under_torchrun():
        trainer = trainer_on(folder, PLANS["zero3"])
        if dist.get_rank() == 0:
            assert len(next(iter(trainer.get_train_dataloader()))["input_ids"]) == 4
        dist.barrier()
        trainer.train()


def test_one_rank_alone_can_read_a_loader(ranks, tmp_path):
    ranks.run(2, one_rank_looks_at_a_batch, tmp_path)


def _reading_logits(seen, needs_memory=False):
    class Reading(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            logits = model(**inputs).logits
            seen.append(type(logits))
            if needs_memory:
                logits.data_ptr()
            return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    return Reading


def logits_under_a_trainer(folder, needs_memory):
    seen = []
    options = {"cls": _reading_logits(seen, needs_memory), "data": lambda: Examples(12)}
    ours, *_ = compare_trainers(trainer_on, folder, PLANS["zero3"], **options)
    assert seen[-1] is (torch.Tensor if needs_memory else Part)
    assert bool(ours.model._equishard.world.gathers) == needs_memory


@pytest.mark.parametrize("needs_memory", [False, slow(True)])
def test_a_loss_of_the_logits_leaves_them_divided(ranks, tmp_path, needs_memory):
    ranks.run(2, logits_under_a_trainer, tmp_path, needs_memory)


def passes_in_a_pipeline(folder, own_loss, schedule):
    held, forward = [], Run._forward

    def noting(run, *args):
        sent = forward(run, *args)
        held.append(len(run._saved))
        return sent

    plan = es.Plan(mesh=es.Mesh(pipeline=2), zero=1, schedule=schedule)
    options = {"cls": _reading_logits([]) if own_loss else None, "data": lambda: Examples(16), "rows": 8}
    with mock.patch.object(Run, "_forward", noting):
        compare_trainers(trainer_on, folder, plan, **options)
    return max(held), len(held) // 4


@pytest.mark.parametrize(
    ("own_loss", "schedule", "expected"),
    [(False, "1f1b", (2, 8)), (True, "1f1b", (2, 16)), slow(False, "gpipe", (8, 8))],
)
def test_the_first_stage_holds_as_many_microbatches_as_the_schedule_says(ranks, tmp_path, own_loss, schedule, expected):
    assert ranks.run(2, passes_in_a_pipeline, tmp_path, own_loss, schedule)[0] == expected


def by_name(folder, plan, lora=False):
    import datasets
    import peft
    import trl

    args = trl.SFTConfig(**settings(folder, plan))
    data = datasets.Dataset.from_dict({"text": support.texts(13, 0)})
    adapter = peft.LoraConfig(r=2, task_type="CAUSAL_LM") if lora else None
    torch.manual_seed(0)
    trainer = planned(trl.SFTTrainer, plan)(
        str(folder / "model"), args, train_dataset=data, processing_class=tokenizer(), peft_config=adapter
    )
    assert all(p.is_meta for p in trainer.model.parameters()) == (plan is not None and dist.get_rank() > 0)
    return trainer


def named_model(folder, lora):
    compare_trainers(by_name, folder, PLANS["zero3"], lora=lora)
    ids = torch.arange(3, 9)[None]
    with support.as_under_torchrun():
        early = by_name(folder, PLANS["zero3"]).model(input_ids=ids).logits
    torch.testing.assert_close(early, model_of()(input_ids=ids).logits)


@pytest.mark.parametrize("lora", [False, slow(True)])
def test_a_named_model_is_read_by_one_rank(ranks, tmp_path, lora):
    model_of().save_pretrained(tmp_path / "model")
    ranks.run(2, named_model, tmp_path, lora)
