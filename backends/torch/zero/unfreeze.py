"""A frozen parameter has no master and no gradients. It gets them when it is first trained."""

import torch

from equishard.backends.torch.comm.control import digest
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.zero.engine import Engine
from equishard.backends.torch.zero.parameter import ShardedParam
from equishard.backends.torch.zero.unit import Unit
from equishard.errors import EquishardError


def adopt_unfrozen(engine: Engine) -> None:
    """Move the parameters that were unfrozen into trainable buckets. Collective if there are any."""
    with torch_compat.unguarded():
        frozen = (param for bucket in engine.buckets if not bucket.trainable for param in bucket.params)
        unfrozen = [param for param in frozen if param.parameter.requires_grad]
    if not unfrozen:
        return
    names = [param.name for param in unfrozen]
    if len(set(engine.world.control.meet("a parameter that was unfrozen", digest(names)))) > 1:
        raise EquishardError(f"The ranks have unfrozen different parameters, this one {names[0]}. Unfreeze the same.")
    if any(param.dtype == torch.float16 for param in unfrozen) and not engine.scaler.dynamic:
        raise EquishardError(
            f"{names[0]} is fp16 and was unfrozen, but nothing in fp16 was trainable at shard(), so there is no loss "
            "scale. Leave it trainable for shard(), and freeze it afterwards for as long as you need."
        )
    for unit in engine.units:
        if own := set(unfrozen).intersection(unit.params):
            _rebuild(engine, unit, own)


def _rebuild(engine: Engine, unit: Unit, unfrozen: set[ShardedParam]) -> None:
    """The old buffers keep their values, for any graph that has saved views of them."""
    old = [bucket for bucket in unit.buckets if unfrozen.intersection(bucket.params)]
    values = {param: param.view for bucket in old for param in bucket.params}
    engine.hold(unit, prefetch=False)
    with torch.no_grad():
        for param in unfrozen:
            param.trainable = True
        for bucket in unit.replace_buckets(old, list(values)):
            for param in bucket.params:
                param.piece(bucket.master).copy_(values[param].view(-1)[param.run.start : param.run.stop])
            bucket.publish().wait()
    engine.release(unit)
