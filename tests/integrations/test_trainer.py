"""transformers' Trainer under a plan equals the same script alone."""

import contextlib
import dataclasses

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn

import equishard as es
from equishard.backends import torch as backend
from tests.integrations import support
from tests.integrations.support import PLANS, compare_trainers, examples, model_of, planned, settings, tokenizer
from tests.sampling import slow, slow_except
from tests.torch.support import randomise, with_lora


def accuracy(prediction):
    labels = prediction.label_ids[:, 1:]
    return {"right": int((prediction.predictions.argmax(-1)[:, :-1] == labels).sum()), "rows": len(labels)}


def language_model(folder, plan, cls=None, model=None, collator=None, given=None, **changes):
    """13 examples leave a last batch of one row, and 7 a last one of three."""
    args = transformers.TrainingArguments(**settings(folder, plan, eval_strategy="epoch") | changes)
    model = model() if model else model_of()
    return planned(cls or transformers.Trainer, plan)(
        model,
        args,
        collator or transformers.DataCollatorForSeq2Seq(tokenizer()),
        examples(13),
        examples(7, seed=1),
        **given(model) if given else {},
    )


def _with_metrics(folder, plan):
    options = {"given": lambda _: {"compute_metrics": accuracy}, "then": lambda t: t.predict(examples(5, seed=2))}
    ours, got, expected = compare_trainers(language_model, folder, plan, **options)
    assert ours.state.log_history[-2]["eval_rows"] == 7 and ours.state.epoch == 2
    real = expected.label_ids != -100
    np.testing.assert_allclose(got.predictions[real], expected.predictions[real], atol=1e-4)
    np.testing.assert_array_equal(got.label_ids, expected.label_ids)


@pytest.mark.parametrize("plan", PLANS)
def test_weights_logs_metrics_and_predictions_are_the_lone_scripts(ranks, tmp_path, plan):
    ranks.run(2, _with_metrics, tmp_path, PLANS[plan])


@pytest.mark.slow
def test_on_a_mesh_with_every_axis(ranks, tmp_path):
    plan = es.Plan(mesh=es.Mesh(replica=2, sequence=2, tensor=2), zero=2, fpdt=es.FPDT(chunk=8), sequence_split=True)
    ranks.run(8, _with_metrics, tmp_path, plan)


def _own_optimizer(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, nesterov=True)
    parts = [torch.optim.lr_scheduler.LinearLR(optimizer, 0.5), torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]
    return {"optimizers": (optimizer, torch.optim.lr_scheduler.SequentialLR(optimizer, parts, [2]))}


def _weighted_trainer():
    class Weighted(transformers.Trainer):
        """A loss that is no sum over rows, from logits that the fused loss does not make."""

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            means = (outputs.logits * inputs["attention_mask"][..., None]).mean(1)
            loss = outputs.loss + F.cross_entropy(means @ means.T, torch.arange(len(means)))
            return (loss, outputs) if return_outputs else loss

    return Weighted


OPTIONS = {
    "decay groups": lambda: {
        "optim": "adamw_torch_fused",
        "weight_decay": 0.3,
        "adam_epsilon": 1e-3,
        "warmup_steps": 2,
    },
    "adafactor": lambda: {"optim": "adafactor", "learning_rate": 0.01},
    "own optimizer": lambda: {"given": _own_optimizer},
    "no clipping": lambda: {"max_grad_norm": 0.0, "learning_rate": 0.02},
    "label smoothing": lambda: {"label_smoothing_factor": 0.1},
    "subclass": lambda: {"cls": _weighted_trainer()},
    "lora": lambda: {"model": lambda: with_lora(model_of())},
    "checkpointing": lambda: {"activation_checkpointing": True},
    "flattened": lambda: {
        "collator": transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True),
        "include_num_input_tokens_seen": "all",
    },
    "by length": lambda: {"train_sampling_strategy": "group_by_length"},
}


def _with_option(folder, plan, option):
    compare_trainers(language_model, folder, plan, **OPTIONS[option]())


@pytest.mark.parametrize("option", slow_except(OPTIONS, "own optimizer", "subclass", "flattened"))
@pytest.mark.parametrize("plan", slow_except(PLANS, "zero3"))
def test_arguments_keep_their_meaning(ranks, tmp_path, plan, option):
    ranks.run(2, _with_option, tmp_path, PLANS[plan], option)


def _rows_run(folder):
    """Each data rank runs its own rows, or its own documents of a flattened row."""
    for collator, seen in ((None, []), (transformers.DataCollatorWithFlattening(), [])):
        trainer = language_model(folder, PLANS["zero3"], collator=collator, max_steps=1, eval_strategy="no")
        trainer.model.model.layers[0].register_forward_hook(
            lambda _, args, out, seen=seen: seen.append(backend.local(out).shape)
        )
        trainer.train()
        whole = next(iter(trainer.get_train_dataloader()))["input_ids"]
        assert seen[-1][:2].numel() > 0 and seen[-2][:2].numel() < whole.numel()


def test_data_ranks_divide_the_work(ranks, tmp_path):
    ranks.run(2, _rows_run, tmp_path)


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 1))

    def forward(self, x, labels):
        y = self.layers(x)[:, 0]
        return F.mse_loss(y, labels), y


def _other_model(folder, plan, kind):
    cls, args, given = transformers.Trainer, transformers.TrainingArguments, {}
    rows, changes = examples(14), {}
    if kind == "masked":
        model, rows = model_of("bert"), [{"input_ids": row["input_ids"]} for row in rows]
        words = tokenizer()
        words.mask_token = "w3"
        collator = transformers.DataCollatorForLanguageModeling(words, mlm_probability=0.5)
    elif kind == "seq2seq":
        model, collator = model_of("t5"), transformers.DataCollatorForSeq2Seq(tokenizer())
        cls, args = transformers.Seq2SeqTrainer, transformers.Seq2SeqTrainingArguments
        changes = {"predict_with_generate": True, "generation_max_length": 6}
        given = {"compute_metrics": lambda p: {"sum": int((p.predictions * np.arange(1, 8)[:, None]).sum())}}
    else:
        generator = torch.Generator().manual_seed(0)
        model, collator = randomise(Regressor()), None
        rows = [{"x": x, "labels": x.sum()} for x in torch.randn(14, 3, generator=generator)]
        given = {"compute_metrics": lambda p: {"last": float(p.predictions[-1])}}
    args = args(**settings(folder, plan, eval_strategy="epoch", **changes))
    return planned(cls, plan)(model, args, collator, rows, rows[:7], **given)


def _compare_other(folder, plan, kind):
    compare_trainers(_other_model, folder, plan, kind=kind)


@pytest.mark.parametrize(
    ("kind", "plan"),
    [
        ("seq2seq", "zero3"),
        ("own", "zero3"),
        slow("masked", "zero3"),
        slow("masked", "tensor"),
        slow("seq2seq", "tensor"),
    ],
)
def test_other_kinds_of_model(ranks, tmp_path, kind, plan):
    ranks.run(2, _compare_other, tmp_path, PLANS[plan], kind)


def _resumes(folder, first, second, step, lora):
    options = {"optim": "adamw_torch", "adam_epsilon": 1e-3, "learning_rate": 0.02, "num_train_epochs": 3}
    options |= {"model": lambda: with_lora(model_of())} if lora else {}
    plain = language_model(folder, None, **options)
    start = support.weights_of(plain.model)
    plain.train()
    saver = language_model(folder, first, save_strategy="steps", save_steps=1, **options)
    with contextlib.nullcontext() if first else support.alone():
        saver.train()
    # The script is the same, so on another mesh it asks for another global batch.
    rows = saver.args.per_device_train_batch_size // (support.data_ranks(first) if first else 1)
    resumed = language_model(folder, second, per_device_train_batch_size=rows if first else 2, **options)
    resumed.train(f"{saver.args.output_dir}/checkpoint-{step}")
    support.assert_same_update(support.weights_of(resumed.model), plain.model.state_dict(), start)
    support.assert_same_logs(*([log for log in t.state.log_history if "loss" in log] for t in (resumed, plain)))

    resumed.save_model(str(folder / "saved"))
    if lora:
        import peft

        opened = peft.PeftModel.from_pretrained(with_lora(model_of()).unload(), folder / "saved")
    else:
        opened = transformers.AutoModelForCausalLM.from_pretrained(folder / "saved")
    support.assert_same_update(opened.state_dict(), plain.model.state_dict(), start)


@pytest.mark.parametrize(
    ("first", "second", "step", "lora"),
    [
        ("zero3", "tensor", 3, False),
        slow("fpdt", "zero3", 2, False),
        slow("tensor", "fpdt", 1, True),
        slow(None, "zero3", 3, False),
    ],
)
def test_a_run_resumes_under_another_plan(ranks, tmp_path, first, second, step, lora):
    """An epoch has two steps, so these resume within the first, at the second's start, and within the second."""
    ranks.run(2, _resumes, tmp_path, PLANS.get(first), PLANS[second], step, lora)


def _best_model(folder, only_model):
    options = {"save_strategy": "epoch", "load_best_model_at_end": True, "greater_is_better": False}
    options |= {"save_total_limit": 1, "metric_for_best_model": "epoch", "save_only_model": only_model}
    counts = iter([1, 2, 1, 2])
    given = {"compute_metrics": lambda _: {"epoch": next(counts)}}
    ours, *_ = compare_trainers(language_model, folder, PLANS["zero3"], given=lambda _: given, **options)
    assert ours.state.best_model_checkpoint.endswith("checkpoint-2")


@pytest.mark.slow
@pytest.mark.parametrize("only_model", [False, True])
def test_the_best_model_is_loaded_at_the_end(ranks, tmp_path, only_model):
    ranks.run(2, _best_model, tmp_path, only_model)


def _noise_and_precision(folder, plan):
    losses = {}
    for name, options in {"plain": {}, "noise": {"neftune_noise_alpha": 5.0}, "bf16": {"bf16": True}}.items():
        trainer = language_model(folder, plan, eval_strategy="no", max_steps=2, **options)
        losses[name] = trainer.train().training_loss
    assert "bfloat16" in backend.describe(trainer.model) and losses["bf16"] == pytest.approx(losses["plain"], rel=0.02)
    assert 1e-4 < abs(losses["noise"] - losses["plain"]) < 1


@pytest.mark.slow
@pytest.mark.parametrize("plan", PLANS)
def test_neftune_and_bf16_take_effect(ranks, tmp_path, plan):
    ranks.run(2, _noise_and_precision, tmp_path, PLANS[plan])


def _refusals(folder):
    from equishard.integrations.transformers import with_plan

    plan, model = PLANS["zero3"], backend.shard(model_of(), PLANS["zero3"])
    args = transformers.TrainingArguments(**settings(folder, plan))
    with pytest.raises(es.EquishardError, match="with_plan"):
        transformers.Trainer(model, args)
    with pytest.raises(es.EquishardError, match="another plan"):
        with_plan(transformers.Trainer, PLANS["tensor"])(model, args, train_dataset=examples(4)).train()
    for name in ("deepspeed", "fsdp", "parallelism_config"):
        conflicting = transformers.TrainingArguments(**settings(folder, plan))
        setattr(conflicting, name, "set")
        with pytest.raises(es.EquishardError, match=f"set {name},"):
            with_plan(transformers.Trainer, plan)(model_of(), conflicting)
    with pytest.raises(es.EquishardError, match="bf16=False"):
        language_model(folder, dataclasses.replace(plan, precision="fp32"), bf16=True)
    with pytest.raises(es.EquishardError, match="from_deepspeed"):
        with_plan(transformers.Trainer, {"zero_optimization": {"stage": 3}})
    assert args.per_device_train_batch_size == 2  # the user's own object is left alone

    trainer = language_model(folder, plan)
    trainer.train_dataset = [row | {"input_ids": [dist.get_rank() + 3] * len(row["labels"])} for row in examples(8)]
    with pytest.raises(es.EquishardError, match="give every rank the same data"):
        trainer.train()


def test_conflicts_are_refused_by_name(ranks, tmp_path):
    ranks.run(2, _refusals, tmp_path)


def test_another_version_is_refused_by_number():
    from equishard.integrations.assumptions import check_assumptions

    class Trainer:
        def save_model(self):
            self._write()

    check_assumptions("transformers", Trainer, {"save_model": ("_write",)})
    for assumed in ({"save_model": ("_save",)}, {"_save": ()}):
        with pytest.raises(es.EquishardError, match=f"transformers {transformers.__version__} .*_save"):
            check_assumptions("transformers", Trainer, assumed)
