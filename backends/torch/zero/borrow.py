"""Whole, differentiable copies of sharded parameters, for code outside their units, and the edits of those.

One rank alone may ask for a copy. Every rank must make an edit.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch import parts
from equishard.backends.torch.comm.control import InsideStage
from equishard.backends.torch.parts.edges import UNDER_ZERO
from equishard.backends.torch.zero.bucket import keep_precision
from equishard.backends.torch.zero.module_hooks import ModuleHooks
from equishard.backends.torch.zero.parameter import ShardedParam
from equishard.backends.torch.zero.unfreeze import adopt_unfrozen
from equishard.backends.torch.zero.unit import Unit
from equishard.backends.torch.zero.whole import assemble
from equishard.errors import EquishardError
from equishard.layout import Box


class Lender:
    def __init__(self, module_hooks: ModuleHooks) -> None:
        self.module_hooks, self.engine = module_hooks, module_hooks.engine
        self._params = list(self.engine.params.values())
        self._id = self.engine.world.control.register(self)
        self._answer: list[Tensor] = []

    def borrow(self, param: ShardedParam, unit: Unit) -> Tensor:
        tracked = torch.is_grad_enabled() and param.parameter.requires_grad
        tracked &= param.held or not self.engine.world.in_stage
        if tracked and self.module_hooks.idle:
            adopt_unfrozen(self.engine)
        with torch.inference_mode(False), torch.set_grad_enabled(tracked):
            copy = _Borrow.apply(param.parameter, self, param, unit, self.module_hooks.idle)
        vars(copy)[UNDER_ZERO] = None
        return copy

    def whole(self, param: ShardedParam, unit: Unit) -> Tensor:
        in_stage = self.engine.world.in_stage
        if in_stage and not param.held and self.module_hooks.idle:
            raise InsideStage(param.name)
        if in_stage and not param.held:  # what it goes into is not used in this stage
            return param.view.new_full((), math.nan if param.dtype.is_floating_point else 0).expand(param.shape)
        if not (param.sliced if in_stage else param.spread):
            with self.engine.holding(unit):
                return param.view.clone()
        self.engine.world.control.request(self._id, "whole", self._params.index(param), f"The read of {param.name}")
        return self._answer.pop()

    @torch.no_grad()
    def write(self, param: ShardedParam, whole: Tensor) -> None:
        """Rank 0's values count. Elements that the edit has left alone keep their master precision."""
        if not self.module_hooks.idle or type(param.parameter) is nn.Parameter:
            raise EquishardError(
                f"{param.name} is sharded, and was edited while the model ran. Edit it between steps, or in the "
                "forward of its own module."
            )
        world, bucket = self.engine.world, param.bucket
        world.control.meet(f"an edit of {param.name}")
        self.engine.drop_prefetched()
        whole = parts.whole(whole).to(world.device).contiguous()
        if whole.numel():
            world.all.broadcast(whole).wait()
        bucket.absorb_edits()
        masters = dict(param.boxes(param.piece(bucket.master)))

        def edited(name: str, box: Box) -> Tensor:
            keep_precision(values := masters[box].clone(), whole[box.slices()])
            return values

        bucket.fill(edited, [param])
        bucket.publish().wait()

    def serve(self, action: str, index: int, asked: bool) -> None:
        param = self._params[index]
        param.bucket.restore()
        whole = assemble(param, param.piece(param.bucket.shard))
        self._answer = [whole] if asked else self._answer


class _Borrow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, lender: Lender, param: ShardedParam, unit: Unit, outside: bool) -> Tensor:
        ctx.module_hooks, ctx.param, ctx.outside = lender.module_hooks, param, outside
        whole = lender.whole(param, unit)
        return whole.float() if outside and param.dtype == torch.float16 else whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.module_hooks.join_backward()
        world = ctx.module_hooks.engine.world
        grad = parts.whole(grad)
        if (experts := ctx.param.experts) is not None:  # the other ranks' copies have gradients for these too
            grad = grad.contiguous()
            world.control.meet(f"the gradient of {ctx.param.name}")
            world.expert.all_reduce(grad).wait()
            grad = grad[experts.start : experts.stop]
        if world.pipeline.size > 1 and not world.in_stage:  # every stage has this gradient, and one keeps it
            if world.pipeline.rank != min(ctx.param.holders):
                return None, None, None, None, None
            ctx.module_hooks.borrowed.add(ctx.param.name)
        if (placement := ctx.param.placement) is not None:  # a slice that several ranks hold is summed over them later
            rank = ctx.param.tensor_rank
            own = [(run, holders[0] == rank) for _, run, holders in placement.segments(rank)]
            grad = torch.cat([grad.narrow(placement.dim, r.start, len(r)) * first for r, first in own], placement.dim)
        return grad * ctx.module_hooks.engine.loss_scale if ctx.outside else grad, None, None, None, None
