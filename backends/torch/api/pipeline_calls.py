"""A plain call of a model in a pipeline: all forwards, then its result on every rank, and later all backwards.

Every rank goes on with the same result and computes the same loss. The last stage's gradient of it is the one used.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.api import parts
from equishard.backends.torch.api.same_batch import checksum
from equishard.backends.torch.checks import hooks
from equishard.backends.torch.hf.causal_lm import targets_of
from equishard.backends.torch.hf.rows import BatchRows
from equishard.backends.torch.pipeline import messages
from equishard.backends.torch.pipeline.links import from_last_rank
from equishard.backends.torch.pipeline.run import Roots, Run
from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.backends.torch.utils.devices import to_device
from equishard.backends.torch.utils.randomness import draw_seed, fingerprint, seeded
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from equishard.errors import EquishardError
from equishard.layout import split

if TYPE_CHECKING:
    from equishard.backends.torch.api.sharding import Sharded

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


class PipelineCalls:
    def __init__(self, state: "Sharded") -> None:
        self.state, self.world, self._compared = state, state.world, False

    @torch.compiler.disable
    def call(self, entry: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        state, world, tracks = self.state, self.world, torch.is_grad_enabled()
        if torch_compat.in_torch_func():
            raise EquishardError(
                "torch.func's transforms cannot pass through a pipeline. Call them inside backend.gathered(model)."
            )
        share = world.rows.find(tensors_in((args, kwargs)), may_ask=tracks)
        given = list({id(t): t for t in tensors_in((args, kwargs)) if t.requires_grad and tracks}.values())
        leaves = {id(tensor): tensor.detach().requires_grad_() for tensor in given}
        inputs = map_tensors(lambda tensor: leaves.get(id(tensor), tensor), (args, kwargs))
        pieces = self._cut(state.model.get_submodule(entry), inputs, bool((world.rows.pinned or share).weight))
        pieces = map_tensors(lambda t: world.rows.mark(t[:], share) if t.ndim else t, pieces)
        calls = [functools.partial(forward, *args, **kwargs) for args, kwargs in pieces]
        with parts.in_parts(state, {}, len(calls)), parts.balanced(state, kwargs, list(calls)):
            run = parts.pipeline_run(state, parts.as_one_forward(state, list(calls)))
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
        return messages.decode(header, values)

    def generate(self, module: Any, _: Any, /, *args: Any, **kwargs: Any) -> Any:
        """On a whole copy of the model. The stages get the same rows, and so must sample the same tokens."""
        from equishard.backends.torch.api.access import whole_model

        world = self.world
        with whole_model(self.state, self.state.model, keep_edits=False):
            states = world.all.exchange(fingerprint(world.device))
            peers = world.mesh.group(world.rank, ("pipeline", "sequence", "tensor"))
            if len({states[rank] for rank in peers}) == 1:
                return module.generate(*args, **kwargs)
            draw_seed()  # so that the next call gets another stream
            with seeded(states[peers[0]], world.device):
                return module.generate(*args, **kwargs)

    def _cut(self, module: nn.Module, inputs: Inputs, counts: bool) -> list[Inputs]:
        """Micro-batches whose results `_join` can put together. A rank that `counts` has more than a filler row."""
        state, world, (args, kwargs) = self.state, self.world, inputs
        named = dict(zip(["input_ids"], args, strict=False)) | kwargs
        whole = BatchRows(module, named) if self._adds_up(module, inputs) else None
        most = 1
        if whole is not None and whole.count:
            tokens = whole.ids.shape[-1] if isinstance(whole.ids, Tensor) else 0
            most = min(state.plan.microbatches or parts.default_count(state, whole.count, tokens), whole.count)
        count = self._agree(tensors_in(inputs), most)
        if whole is None or count == 1:
            return [inputs]
        extra = {}
        if (targets := targets_of(named)) is not None and named.get("num_items_in_batch") is None:
            extra["num_items_in_batch"] = to_device((targets != -100).sum() * counts, world.device)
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
        return ours and not coupled and not by_index and parts.batch_norm_in(module) is None

    def _agree(self, tensors: list[Tensor], most: int) -> int:
        """Checks the stages' inputs, and returns the number of micro-batches that every rank can make."""
        # Reading a device tensor makes the host wait, so those are compared only on the first call.
        readable = [t if self._compared or t.is_floating_point() else t.cpu() for t in tensors]
        notes = self.world.control.meet("a call of the model", f"{checksum(readable)} {most}")
        self._compared = True
        for ranks in self.world.mesh.groups(("pipeline",)):
            if len({notes[rank] for rank in ranks}) > 1:
                raise EquishardError(
                    "The stages of a pipeline were given different inputs, but must get the same rows. Give every rank "
                    "the global batch and call backend.local_batch(model, batch)."
                )
        return min(int(note.split()[1]) for note in notes)


class _Backward:
    """Joins the last stage's results, and later divides their gradients among the micro-batches again.

    Attributes:
        result: the joined result, encoded. None on the other stages.
    """

    def __init__(self, state: "Sharded", run: Run, inputs: list[Tensor]) -> None:
        self.state, self.run, self.inputs = state, run, inputs
        encoded = [messages.encode(result) for result in run.results]
        self._made = [[tensor for tensor in tensors if tensor.requires_grad] for _, tensors in encoded]
        detached = [[t.detach().requires_grad_(t.requires_grad) for t in tensors] for _, tensors in encoded]
        self._leaves = [[tensor for tensor in tensors if tensor.requires_grad] for tensors in detached]
        self.result = None
        if encoded:
            joined = [_join(list(tensors)) for tensors in zip(*detached, strict=True)]
            self.result = messages.encode(messages.decode(encoded[0][0], joined))
        run.results.clear()

    def __call__(self, grads: tuple[Tensor | None, ...], keep_graph: bool) -> list[Tensor]:
        """Returns the gradients of the call's inputs."""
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


def _join(tensors: list[Tensor]) -> Tensor:
    """A number is a term of a loss, and all else has rows."""
    if len(tensors) == 1:
        return tensors[0]
    return torch.cat(tensors) if tensors[0].ndim else torch.stack(tensors).sum()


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
