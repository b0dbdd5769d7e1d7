"""The overrides of `transformers.Trainer`. See `backends/torch/runtime/global_batches.py` for why there are so few."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from accelerate.utils import DistributedType
from torch import nn
from transformers import TrainingArguments

from equishard.backends.torch.api.sharding import shard
from equishard.backends.torch.quantized.modules import packings_of
from equishard.backends.torch.runtime.global_batches import GlobalBatches
from equishard.backends.torch.runtime.state import Sharded, is_sharded, sharded
from equishard.backends.torch.runtime.state_dicts import StateDicts
from equishard.backends.torch.runtime.stopping import Stopper
from equishard.backends.torch.utils.patches import temporarily
from equishard.backends.torch.zero.parameter import whole_shape
from equishard.checkpoint.signals import StopRequest
from equishard.errors import EquishardError
from equishard.integrations import ranks
from equishard.integrations.transformers import arguments, library_steps, named_models, trl
from equishard.integrations.transformers.accelerator import LoneAccelerator
from equishard.integrations.transformers.checkpoints import Checkpoints
from equishard.integrations.transformers.fused_head import FusedHeadCalls, own_forwards
from equishard.integrations.transformers.stopping import SharedCallbacks, Stopping


class ShardedTrainer(Stopping, Checkpoints):
    """Sits directly above `Trainer`, below any subclass of it.

    Attributes:
        plan: as given to `with_plan`, with the precision and the compiler that the arguments ask for.
    """

    _own_forwards: dict[nn.Module, Any]

    def __init__(self, model: Any = None, args: Any = None, *others: Any, **named: Any) -> None:
        args = args or TrainingArguments(output_dir="tmp_trainer")
        self._ranks = ranks.start_ranks(self.plan)
        arguments.refuse_conflicts(args, self._ranks)
        self.plan = arguments.with_settings(self.plan, args)
        arguments.make_lone(args, self.plan, self._ranks)
        args.bf16_full_eval = args.fp16_full_eval = False  # the model is in that precision anyway
        arguments.share_output_dir(args, self._ranks)
        self._stopper = Stopper(self._ranks, StopRequest()) if args.enable_jit_checkpoint else None
        self._global_batches: dict[str, GlobalBatches] = {}
        self._sums_log_probs = False
        if model is not None and is_sharded(model):
            sharded(model).libraries.trainer_knows = True
            StateDicts.of(sharded(model))
        with temporarily([(args, "enable_jit_checkpoint", False)]):  # the plain one saves on one rank, in mid-step
            super().__init__(model, args, *others, **named)
        self.callback_handler: Any = SharedCallbacks(self.callback_handler, self._ranks)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator: Any = LoneAccelerator(self.accelerator, self, self._ranks)
        self.gather_function = self.accelerator.gather_for_metrics

    def shard_model(self, model: nn.Module) -> None:
        """It waits until the model is first run, since a trainer and its user go on changing the model until then."""
        role = self._role_of(model)
        known = self._global_batches.get(role)
        if known is not None and is_sharded(model) and known.state is sharded(model):
            return
        named_models.stop_waiting(model)
        fused_head = FusedHeadCalls.take_over(model, self, self._own_forwards)
        if not is_sharded(model):
            if role == "model":
                self._saved_dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
            shard(model if role == "model" else model.requires_grad_(False), self.plan)
        state = sharded(model)
        if dataclasses.replace(state.plan, compile=self.plan.compile) != self.plan:
            raise EquishardError(
                f"The {role} is already sharded under another plan than the trainer's, {self.plan}. Give both the same."
            )
        state.libraries.trainer_knows = True
        self._global_batches[role] = GlobalBatches.of(state, self._entries(state))
        self._global_batches[role].one_process.modules = [model, *self._other_modules()]
        StateDicts.of(state)
        if self._stopper is not None:
            self._stopper.watch(state)
        if fused_head is not None:
            fused_head.answer_for(state)

    def _role_of(self, model: nn.Module) -> str:
        if model is self.model or model is getattr(self, "ref_model", None):
            return "model" if model is self.model else "reference"
        known = (role for role, batches in self._global_batches.items() if batches.state.model is model)
        return next(known, f"teacher {len(self._global_batches)}")

    def _entries(self, state: Sharded) -> list[nn.Module]:
        """The modules that the trainer calls."""
        return [state.model]

    def _other_modules(self) -> list[nn.Module]:
        """Such as a loss."""
        return [value for value in vars(self).values() if isinstance(value, nn.Module) and value is not self.model]

    @contextlib.contextmanager
    def global_batch(self, purpose: str, inputs: Any) -> Iterator[None]:
        """Inside, the models take the global batch and return its results, and accelerate gathers nothing."""
        with contextlib.ExitStack() as context:
            context.enter_context(ranks.accelerate_alone())
            for index, (role, batches) in enumerate(self._global_batches.items()):
                key = self.args.seed, purpose, self.state.global_step, role
                context.enter_context(batches.step(key, None if index else inputs))
            yield

    def floating_point_ops(self, inputs: Any) -> int:
        """The plain trainer's estimate, which would count only this tensor rank's slices."""
        ids = inputs.get(getattr(self.model, "main_input_name", "input_ids")) if isinstance(inputs, Mapping) else None
        if ids is None or not hasattr(self.model, "num_parameters"):
            return 0
        return 6 * ids.numel() * self._parameters_outside_embeddings

    @functools.cached_property
    def _parameters_outside_embeddings(self) -> int:
        tables = {id(module.weight) for module in self.model.modules() if isinstance(module, nn.Embedding)}
        packed = [math.prod(packing.shape) for packing in packings_of(self.model).values()]
        others = [p for p in self.model.parameters() if id(p) not in tables and not (packed and p.dtype == torch.uint8)]
        return sum(packed) + sum(math.prod(whole_shape(p)) for p in others)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The whole model may not fit there. Sharding moves each rank's part."""


class Steps:
    """Comes first in the class, so that it also surrounds the overrides of a user's subclass."""

    args: Any
    plan: Any
    model: Any
    accelerator: Any
    shard_model: Any
    global_batch: Any
    _global_batches: Any
    _ranks: Any
    _saving_weights: Any
    _stoppable: Any

    def __init__(self, *others: Any, **named: Any) -> None:
        def own(value: Any) -> Any:
            return copy.copy(value) if isinstance(value, TrainingArguments) else value

        self._wants_only_loss = False
        others, named = tuple(map(own, others)), {name: own(value) for name, value in named.items()}
        given = (*others, *named.values())
        self._own_forwards = own_forwards(value for value in given if isinstance(value, nn.Module))
        with named_models.loaded_by_first_rank(others, named, self.plan) as on_first_rank:
            for args in (value for value in given if isinstance(value, TrainingArguments) and trl.is_config(value)):
                arguments.make_lone(args, self.plan, ranks.start_ranks(self.plan))  # TRL reads its batch sizes early
            super().__init__(*others, **named)
        if on_first_rank:
            named_models.shard_when_first_called(self.model, self.shard_model, self._ranks)
        self.args.distributed_state.distributed_type = DistributedType.NO

    def train(self, *args: Any, **kwargs: Any) -> Any:
        ranks.share_generators(self._ranks)
        with self.accelerator.own_rows.together():
            return super().train(*args, **kwargs)  # type: ignore[misc]

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        ranks.share_generators(self._ranks)
        with self.accelerator.own_rows.together():
            return super().evaluation_loop(*args, **kwargs)  # type: ignore[misc]

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        batches = self._global_batches.get("model")
        forwards = library_steps.training(self, batches, *args, **kwargs)
        step = _on_fresh_inputs(super().training_step, model, inputs, args, kwargs)  # type: ignore[misc]
        with self._stoppable(training=True), self.global_batch("training", inputs), forwards:
            if batches is None or library_steps.is_library_step(self):
                self._last_loss = step()
            else:
                had_gradients = any(param.used for param in batches.state.engine.params.values())

                def undo() -> bool:
                    if not had_gradients:
                        model.zero_grad()
                    return not had_gradients

                self._last_loss = batches.one_process.run(step, undo)
        return self._last_loss

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with self._saving_weights():
            super().save_model(*args, **kwargs)  # type: ignore[misc]

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        only_loss = temporarily([(self, "_wants_only_loss", prediction_loss_only)])
        with self._stoppable(training=False), self.global_batch("prediction", inputs), only_loss:
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)  # type: ignore[misc]

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """`prediction_step` reads all outputs even when it wants only the loss, which would make the logits."""
        compute = _on_fresh_inputs(super().compute_loss, model, inputs, args, kwargs)  # type: ignore[misc]
        batches = self._global_batches.get("model")
        result = compute() if batches is None else batches.run_loss(compute)
        return (result[0], {}) if self._wants_only_loss and isinstance(result, tuple) else result


def _on_fresh_inputs(method: Any, model: nn.Module, inputs: Any, args: Any, kwargs: Any) -> Callable[[], Any]:
    """A call that can be repeated, though `method` may take the labels out of its inputs."""
    given = copy.copy(inputs)
    attempts = itertools.chain([inputs], map(copy.copy, itertools.repeat(given)))
    return lambda: method(model, next(attempts), *args, **kwargs)
