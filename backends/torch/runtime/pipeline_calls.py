"""A plain call of a model in a pipeline: all forwards, then its result on every rank, and later all backwards.

Every rank goes on with the same result and computes the same loss. The last stage's gradient of it is the one used.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.checks import hooks
from equishard.backends.torch.hf.rows import BatchRows
from equishard.backends.torch.loss.targets import targets_of
from equishard.backends.torch.parts import local, parts_in
from equishard.backends.torch.pipeline import messages
from equishard.backends.torch.pipeline.links import from_last_rank
from equishard.backends.torch.pipeline.run import Microbatch, Roots, Run
from equishard.backends.torch.runtime import microbatches as passes
from equishard.backends.torch.runtime.same_batch import checksum
from equishard.backends.torch.runtime.scheduled_calls import ScheduledCall, join_results
from equishard.backends.torch.runtime.split import count_microbatches
from equishard.backends.torch.runtime.state import Sharded
from equishard.backends.torch.runtime.whole_model import whole_model
from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.backends.torch.utils.devices import to_device
from equishard.backends.torch.utils.patches import temporarily
from equishard.backends.torch.utils.randomness import draw_seed, fingerprint, seeded
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from equishard.backends.torch.zero.batch_norm import BATCH_NORMS
from equishard.errors import EquishardError
from equishard.layout import split

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


class PipelineCalls:
    def __init__(self, state: Sharded) -> None:
        self.state = state
        self.world = state.world
        self._compared = False
        self._by_schedule = False
        self._expected: float | None = None
        self._unfinished: list[ScheduledCall] = []

    @contextlib.contextmanager
    def by_schedule(self, expected: float | None) -> Iterator[None]:
        """For a trainer's forward, whose backward `finish_backward` will follow. See `scheduled_calls.py`."""
        self._unfinished = []
        with temporarily([(self, "_by_schedule", self.state.plan.schedule != "gpipe"), (self, "_expected", expected)]):
            yield

    def finish_backward(self) -> None:
        while self._unfinished:
            self._unfinished.pop().finish()

    @torch.compiler.disable
    def call(self, entry: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        state, world, tracks = self.state, self.world, torch.is_grad_enabled()
        if torch_compat.in_torch_func():
            raise EquishardError(
                "torch.func's transforms cannot pass through a pipeline. Call them inside backend.gathered(model)."
            )
        peers = next((part.cut.peers for part in parts_in((args, kwargs))), state.calls.peers)
        packed = messages.pack_parts(state.calls.accept((args, kwargs), None))
        given = list({id(t): t for t in tensors_in(packed) if t.requires_grad and tracks}.values())
        leaves = {id(tensor): tensor.detach().requires_grad_() for tensor in given}
        inputs = messages.unpack_parts(map_tensors(lambda tensor: leaves.get(id(tensor), tensor), packed), peers)
        pieces = self._cut(state.model.get_submodule(entry), inputs)
        calls: list[Microbatch] = [functools.partial(_packing, forward, *piece) for piece in pieces]
        if self._by_schedule and tracks and len(calls) > 1 and not given:
            scheduled = ScheduledCall(state, calls, kwargs, self._expected)
            self._expected = None
            self._unfinished.append(scheduled)
            header, values = from_last_rank(scheduled.result, world.pipeline, world.device)
            return messages.unpack_parts(messages.decode(header, scheduled.take_gradients(values)), peers)
        in_microbatches = passes.in_microbatches(state, {}) if len(calls) > 1 else contextlib.nullcontext()
        with in_microbatches, passes.balanced(state, kwargs, calls, forwards_first=True):
            run = passes.pipeline_run(state, passes.as_one_forward(state, calls))
            run.forwards()
        with world.together():
            backward = _Backward(state, run, list(leaves.values()))
        header, values = from_last_rank(backward.result, world.pipeline, world.device)
        needed = [index for index, flag in enumerate(messages.differentiable(header)) if flag and tracks]
        if needed:
            trainable = [parameter for parameter in state.model.parameters() if parameter.requires_grad]
            results = _Results.apply(backward, [values[index] for index in needed], *given, *trainable)
            for index, result in zip(needed, results, strict=True):
                values[index] = result
        return messages.unpack_parts(messages.decode(header, values), peers)

    def generate(self, module: Any, _: Any, /, *args: Any, **kwargs: Any) -> Any:
        """On a whole copy of the model. The stages get the same rows, and so must sample the same tokens."""
        world = self.world
        with whole_model(self.state, self.state.model):
            states = world.all.exchange(fingerprint(world.device))
            peers = world.mesh.group(world.rank, ("pipeline", "sequence", "tensor"))
            if len({states[rank] for rank in peers}) == 1:
                return module.generate(*args, **kwargs)
            draw_seed()  # so that the next call gets another stream
            with seeded(states[peers[0]], world.device):
                return module.generate(*args, **kwargs)

    def _cut(self, module: nn.Module, inputs: Inputs) -> list[Inputs]:
        """Micro-batches whose results `join_results` can put together."""
        state, world, (args, kwargs) = self.state, self.world, inputs
        named = dict(zip(["input_ids"], args, strict=False)) | kwargs
        whole = BatchRows(module, named) if self._adds_up(module, inputs) else None
        most = count_microbatches(state, whole.count, whole.ids) if whole is not None and whole.count else 1
        count = self._agree(tensors_in(local(inputs)), most)
        if whole is None or count == 1:
            return [inputs]
        extra = {}
        if (targets := targets_of(named)) is not None and named.get("num_items_in_batch") is None:
            extra["num_items_in_batch"] = to_device((targets != -100).sum() * (not world.filler), world.device)
            world.batch.all_reduce(extra["num_items_in_batch"]).wait()
        return [((), whole.take(rows) | extra) for rows in split(whole.count, count)]

    def _adds_up(self, module: nn.Module, inputs: Inputs) -> bool:
        """True for a causal language model whose loss is ours, and whose rows do not depend on each other."""
        lm, (args, kwargs) = self.state.lm, inputs
        if lm is None or hf_compat.unwrap_adapters(module) is not lm.decoder.model or len(args) > 1:
            return False
        ours = lm.traits.plain_loss and not lm.keeps_own_loss and lm.names[0] == "input_ids"
        coupled = bool(lm.decoder.scaled_ropes) and kwargs.get("position_ids") is not None
        by_index = isinstance(kwargs.get("logits_to_keep"), Tensor)
        norms = (norm for norm in module.modules() if isinstance(norm, BATCH_NORMS))
        coupled |= any(norm.training or norm.running_mean is None for norm in norms)
        users_code = self.state.decoder_calls is not None and self.state.decoder_calls.has_users_code()
        return ours and not (coupled or by_index or users_code)

    def _agree(self, tensors: list[Tensor], most: int) -> int:
        """Checks the stages' inputs, and returns the number of micro-batches that every rank can make."""
        # Reading a device tensor makes the host wait, so those are compared only on the first call.
        readable = [t if self._compared or t.is_floating_point() else t.cpu() for t in tensors]
        notes = self.world.control.meet("a call of the model", f"{checksum(readable)} {most}")
        self._compared = True
        for ranks in self.world.mesh.groups(("pipeline",)) if len(set(notes)) > 1 else ():
            if len({notes[rank].split()[0] for rank in ranks}) > 1:
                raise EquishardError(
                    "The stages of a pipeline were given different inputs, but must get the same rows. Give every rank "
                    "the global batch and call backend.local_batch(model, batch)."
                )
        return min(int(note.split()[1]) for note in set(notes))


def _packing(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return messages.pack_parts(forward(*args, **kwargs))


class _Backward:
    """Joins the last stage's results, and later divides their gradients among the micro-batches again.

    Attributes:
        result: the joined result, encoded. None on the other stages.
    """

    def __init__(self, state: Sharded, run: Run, inputs: list[Tensor]) -> None:
        self.state, self.run, self.inputs = state, run, inputs
        encoded = [messages.encode(result) for result in run.results]
        self._made = [[tensor for tensor in tensors if tensor.requires_grad] for _, tensors in encoded]
        detached = [[t.detach().requires_grad_(t.requires_grad) for t in tensors] for _, tensors in encoded]
        self._leaves = [[tensor for tensor in tensors if tensor.requires_grad] for tensors in detached]
        self.result = None
        if encoded:
            joined = [join_results(tensors) for tensors in zip(*detached, strict=True)]
            self.result = messages.encode(messages.decode(encoded[0][0], joined))
        run.forget_results()

    def __call__(self, grads: tuple[Tensor | None, ...], keep_graph: bool) -> list[Tensor]:
        """Returns the gradients of the call's inputs."""
        reached = any(map(torch_compat.backward_will_run, self.run.nodes))
        if "True" in self.state.world.control.meet("a backward through the pipeline", str(reached)):
            raise EquishardError(
                "The loss uses a tensor that a hook or an attribute took from inside the model. In a pipeline, only "
                "one stage has that tensor. Return it from the model's forward instead."
            )
        self.run.nodes = self.run.nodes if keep_graph else []
        joined = [tensor for tensor in self.result[1] if tensor.requires_grad] if self.result else []
        if pairs := [(tensor, grad) for tensor, grad in zip(joined, grads, strict=False) if grad is not None]:
            starts, gradients = zip(*pairs, strict=True)
            torch.autograd.backward(starts, gradients, retain_graph=True)
        self.run.backwards(self._roots, keep_graph)
        self.state.module_hooks.join_backward()  # so that all ranks end it, also those with nothing to train
        found = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.contiguous() for leaf in self.inputs]
        for leaf, grad in zip(self.inputs, found, strict=True):
            leaf.grad = None
            self.state.world.pipeline.all_reduce(grad).wait()
        return found

    def _roots(self, microbatch: int) -> Roots:
        roots: Roots = []
        for made, leaf in zip(self._made[microbatch], self._leaves[microbatch], strict=True):
            roots += [] if leaf.grad is None else [(made, leaf.grad)]
            leaf.grad = None
        return roots


class _Results(torch.autograd.Function):
    """The parameters are inputs only so that a backward for some of them reaches the node, which refuses it."""

    @staticmethod
    def forward(ctx: Any, backward: _Backward, values: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.run_backward, ctx.parameters = backward, inputs[len(backward.inputs) :]
        ctx.set_materialize_grads(False)
        return tuple(value.detach() for value in values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if not torch_compat.backward_reaches_all() or torch.is_grad_enabled():
            raise EquishardError(
                "A pipeline always adds to the parameters' gradients, so torch.autograd.grad, backward(inputs=...) and "
                "create_graph are not supported. Call backward(), read an input's .grad or "
                "backend.full_gradients(model), then zero_grad()."
            )
        if ctx.run_backward is None:
            raise EquishardError("backward() has freed this call's graph. Pass retain_graph=True the first time.")
        keep_graph = torch_compat.backward_keeps_graph()
        backward, ctx.run_backward = ctx.run_backward, ctx.run_backward if keep_graph else None
        found = backward(grads, keep_graph)
        for parameter in ctx.parameters:
            hooks.hide_none(parameter)
        return None, None, *found, *(None for _ in ctx.parameters)
