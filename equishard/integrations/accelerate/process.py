"""The accelerator as one process, whose work many ranks share. Only the real rank 0 logs and writes."""

import atexit
import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import DistributedType, DynamoBackend, recursively_apply
from torch import Tensor

from equishard.backends.torch.parts import whole
from equishard.errors import EquishardError
from equishard.integrations import ranks
from equishard.integrations.accelerate.schedulers import Processes
from equishard.integrations.part_loaders import PartLoaders
from equishard.plan import Plan

_PLUGINS = ("deepspeed_plugin", "deepspeed_plugins", "fsdp_plugin", "megatron_lm_plugin", "parallelism_config")


class OneProcessAccelerator(Accelerator):
    """`plan` is as given to `with_plan`, with the precision and the compiler that the arguments ask for."""

    plan: Plan

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for name in [*filter(kwargs.get, _PLUGINS), *ranks.launcher_plugins()]:
            raise EquishardError(
                f"The accelerator is given {name}, which splits the model too. Remove it, and say the same in the "
                "plan. Plan.from_deepspeed reads a DeepSpeed config."
            )
        self.ranks = ranks.start_ranks(self.plan)
        if kwargs.get("cpu") and self.ranks.device.type != "cpu":
            raise EquishardError('cpu=True is not enough to keep a plan off the GPU. Set CUDA_VISIBLE_DEVICES="" too.')
        self._loaders = PartLoaders(self.ranks, self.plan)
        self._dataloaders: list[Any] = []
        self._rows_per_rank: set[int] = set()
        super().__init__(*args, **kwargs | ({"cpu": True} if self.ranks.device.type == "cpu" else {}))
        self.plan, self.scaler = _with_settings(self.plan, self), None
        for state in (PartialState(), self.state):  # accelerate's free functions, such as gather_object, read these
            vars(state).update(distributed_type=DistributedType.NO, num_processes=1, device=self.ranks.device)
            vars(state).update(process_index=self.ranks.rank, local_process_index=ranks.local_rank(self.ranks))
        ranks.share_generators(self.ranks)
        atexit.register(self._wait_at_exit)

    @property
    def num_processes(self) -> int:
        """The factor by which a loader's batches will grow, until one is prepared."""
        return 1 if self._dataloaders or self.split_batches else Processes(self._loaders.data_ranks)

    @property
    def is_last_process(self) -> bool:
        return self.ranks.rank == self.ranks.all.size - 1

    def wait_for_everyone(self) -> None:
        self.ranks.control.meet("wait_for_everyone()")

    def main_process_first(self) -> contextlib.AbstractContextManager[None]:
        return self._first(self.is_main_process)

    def local_main_process_first(self) -> contextlib.AbstractContextManager[None]:
        return self._first(self.is_local_main_process)

    def on_main_process(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function if self.is_main_process else lambda *_, **__: None

    def on_local_main_process(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function if self.is_local_main_process else lambda *_, **__: None

    def init_trackers(self, *args: Any, **kwargs: Any) -> None:
        if self.is_main_process:
            super().init_trackers(*args, **kwargs)

    def end_training(self) -> None:
        """The ranks stay connected, since scripts go on to save the model."""
        for tracker in self.trackers:
            tracker.finish()

    def check_trigger(self) -> bool:
        (is_set,) = ranks.any_rank(
            self.ranks, "check_trigger()", [self.flag_tensor is not None and self.flag_tensor.item()]
        )
        self.flag_tensor: Tensor | None = None
        return is_set

    def gather(self, tensor: Any) -> Any:
        return whole(tensor)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return super().reduce(whole(tensor), reduction, scale)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        data = recursively_apply(self._for_all_rows, whole(input_data))
        return super().gather_for_metrics(data, use_gather_object)

    def _for_all_rows(self, tensor: Tensor) -> Tensor:
        """Scripts repeat a batch's loss for the rows of one process, so that a short last batch weighs less."""
        has_rank_rows = tensor.is_floating_point() and tensor.ndim == 1 and len(tensor) in self._rows_per_rank
        is_repeated = has_rank_rows and torch.equal(tensor, tensor[:1].expand_as(tensor))
        return tensor.repeat(self._loaders.data_ranks) if is_repeated else tensor

    @contextlib.contextmanager
    def _first(self, goes_first: bool) -> Iterator[None]:
        if not goes_first:
            self.wait_for_everyone()
        yield
        if goes_first:
            self.wait_for_everyone()

    def _wait_at_exit(self) -> None:
        """Rank 0 may still read the weights, to save them."""
        if torch.distributed.is_initialized() and not hasattr(sys, "last_value"):  # it is set by an uncaught error
            self.ranks.control.meet("the end of the script")


def _with_settings(plan: Plan, accelerator: Accelerator) -> Plan:
    asked, compiler = accelerator.mixed_precision, accelerator.state.dynamo_plugin
    if asked not in ("no", plan.precision or asked) or asked == "fp8":
        raise EquishardError(
            f'The accelerator has mixed_precision="{asked}", and the plan has precision={plan.precision!r}. Give only '
            'one of them, as "bf16" or "fp16".'
        )
    if compiler.backend != DynamoBackend.NO and not plan.compile:
        plan = dataclasses.replace(
            plan, compile=":".join(filter(None, [compiler.backend.value.lower(), compiler.mode]))
        )
    return plan if asked == "no" else dataclasses.replace(plan, precision=asked)
