"""The ways in which a script trains a sharded model. Each runs a trial's steps on one rank, and notes the outcome."""

import functools
import math
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from equishard.backends import torch as backend
from equishard.plan import Plan
from equishard.research.equivalence.optimizers import assign
from equishard.research.equivalence.trial import Batch, Outcome, Trial, arrays, count_labels


def loss_of(trial: Trial, model: nn.Module, inputs: Batch, step: list[Batch]) -> Tensor:
    """One micro-batch's share of the loss of its `step`."""
    if trial.loss is not None:
        return trial.loss(model, inputs) / len(step)
    return model(**inputs, **({"num_items_in_batch": count_labels(step)} if len(step) > 1 else {})).loss


def _optimizers(trial: Trial, model: nn.Module) -> list[Any]:
    return [
        backend.optimizer(model, cls, parameters, trial.max_grad_norm, **settings)
        for cls, parameters, settings in assign(model, trial.optimizer)
    ]


def _loop(trial: Trial, model: nn.Module, backward: Callable[[Batch, list[Batch]], Tensor]) -> Outcome:
    outcome = Outcome()
    optimizers = _optimizers(trial, model)
    for step in trial.steps:
        outcome.losses.append(sum(backward(batch, step).item() for batch in step))
        outcome.gradients.append(arrays(backend.full_gradients(model)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        outcome.norms.append(math.hypot(*(float(optimizer.grad_norm or 0) for optimizer in optimizers)))
    return outcome


def by_calls(trial: Trial, model: nn.Module, plan: Plan) -> Outcome:
    def backward(batch: Batch, step: list[Batch]) -> Tensor:
        loss = loss_of(trial, model, backend.local_batch(model, batch), step)
        loss.backward()
        return loss

    return _loop(trial, model, backward)


def by_forward_backward(trial: Trial, model: nn.Module, plan: Plan) -> Outcome:
    loss_fn = None if trial.loss_fn is None else functools.partial(trial.loss_fn, model)
    return _loop(trial, model, lambda batch, _: backend.forward_backward(model, batch, loss_fn))


def by_trainer(trial: Trial, model: nn.Module, plan: Plan) -> Outcome:
    from transformers import PrinterCallback, Trainer, TrainingArguments

    from equishard.integrations.transformers import with_plan

    outcome = Outcome()
    losses: list[float] = []
    accumulated = len(trial.steps[0])
    ranks = plan.mesh.size("replica", "data")
    batches = [batch for step in trial.steps for batch in step]

    class Script(Trainer):
        def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
            loss = loss_of(trial, model, inputs, trial.steps[self.state.global_step])
            losses.append(loss.item())
            return loss * accumulated

        def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
            loss = super().training_step(*args, **kwargs)
            if len(losses) == accumulated:
                outcome.losses.append(sum(losses))
                outcome.gradients.append(arrays(backend.full_gradients(self.model)))
                losses.clear()
            return loss

    ((cls, parameters, settings),) = assign(model, trial.optimizer)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=accumulated,
            max_steps=len(trial.steps),
            max_grad_norm=trial.max_grad_norm or math.inf,
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",
            remove_unused_columns=False,
            save_strategy="no",
            logging_steps=1,
            disable_tqdm=True,
        )
        trainer = with_plan(Script, plan)(
            model,
            arguments,
            data_collator=lambda numbers: batches[numbers[0] // ranks],
            train_dataset=range(len(batches) * ranks),
            optimizers=(cls(parameters, **settings), None),
        )
        trainer.model_accepts_loss_kwargs = False
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        dist.barrier()  # all ranks use rank 0's folder, which must outlast them
    outcome.norms = [float(logs["grad_norm"]) for logs in trainer.state.log_history if "grad_norm" in logs]
    return outcome


def by_command(trial: Trial, model: nn.Module, plan: Plan) -> Outcome:
    """The steps of `equishard train`, which takes packed rows."""
    from equishard.research import data
    from equishard.research.train.engine import Engine
    from equishard.research.train.torch_process import TorchProcess, started

    def packed(batch: Batch) -> data.Batch:
        ids = batch["input_ids"]
        positions = batch.get("position_ids", torch.arange(ids.shape[1]).expand_as(ids))
        return data.Batch(torch.stack([ids, batch["labels"], positions], 1).numpy())

    outcome = Outcome()
    (optimizer,) = _optimizers(trial, model)
    optimizer.register_step_pre_hook(lambda *_: outcome.gradients.append(arrays(backend.full_gradients(model))))
    with started(plan.timeout) as process_groups:
        engine = Engine(TorchProcess(process_groups, plan.mesh))
        engine.take(model, optimizer, training=True)
        for step in trial.steps:
            metrics = engine.step(list(map(packed, step)), optimizer.param_groups[0]["lr"])
            outcome.losses.append(metrics["loss"])
            outcome.norms.append(metrics["grad_norm"])
    return outcome


RUNS = {"call": by_calls, "forward_backward": by_forward_backward, "trainer": by_trainer, "command": by_command}
