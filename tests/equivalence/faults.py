"""Faults that sharding libraries have really had, as replacements for one function of a backend each."""

import contextlib
import functools
from unittest import mock

import torch

from equishard.backends import torch as backend
from equishard.backends.torch import parts
from equishard.backends.torch.checks import hooks
from equishard.backends.torch.checks.surroundings import Surroundings
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.hf import causal_lm as causal
from equishard.backends.torch.loss import targets
from equishard.backends.torch.optim import optimizer
from equishard.backends.torch.parts import part
from equishard.backends.torch.probes import start
from equishard.backends.torch.sequence import chunked, row_mask
from equishard.backends.torch.tensor import apply, layers
from equishard.backends.torch.tensor.placing import Placing
from equishard.backends.torch.zero.engine import Engine
from equishard.backends.torch.zero.gradients import Gradients
from equishard.backends.torch.zero.parameter import ShardedParam
from equishard.schedule import Visibility


def around(owner, name, wrapper):
    """A patch that calls `wrapper(original, ...)`."""
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def world_size_without_sequence_ranks(plan):
    return mock.patch.object(Engine, "gradient_factor", property(lambda engine: 1 / engine.world.batch.size))


def bias_added_on_every_rank(plan):
    return around(layers, "add_bias", lambda add, y, bias: add(y, None if bias is None else bias * plan.mesh.tensor))


def labels_shifted_in_each_shard(plan):
    def shift(original, labels):
        return torch.cat([original(part) for part in labels.chunk(plan.mesh.sequence, -1)], -1)

    return around(targets, "shift_labels", shift)


def lost_key_gradient(plan):
    def add(original, attention, key, parts, dtype):
        own = parts[0].to(dtype, copy=True)
        return own, original(attention, key, parts, dtype)[1]

    return around(chunked.ChunkedAttention, "_with_earlier", add)


def copies_not_summed(plan):
    unsummed = functools.wraps(apply.sum_shared)(lambda placement, shared, group, grad: grad)  # not a user's hook
    return mock.patch.object(apply, "sum_shared", unsummed)


def copies_counted_in_the_norm(plan):
    def norm(original, *args):
        with around(ShardedParam, "boxes", lambda boxes, param, piece, owned: boxes(param, piece)):
            return original(*args)

    return around(optimizer.ShardedOptimizer, "_norm", norm)


def replicas_not_summed(plan):
    return mock.patch.object(Gradients, "sum_replicas", lambda gradients: None)


def tied_weight_not_summed_over_stages(plan):
    return mock.patch.object(World, "copies", lambda world, holders: world.replica)


def mean_of_the_ranks_means(plan):
    def mean(original, lm, part, targets, count, *group):
        return original(lm, part, targets, int((targets != -100).sum()) * lm.world.batch.size, *group)

    return around(causal.CausalLM, "_mean", mean)


def heads_average_the_ranks_means(plan):
    """As DDP does: each rank takes the mean over its own labels, and the ranks' losses are averaged."""

    def own_mean(func, *args, **kwargs):
        peers = parts.parts_in((args, kwargs))[0].cut.peers
        args, kwargs = parts.local((args, kwargs))
        return parts.add_up(func(*args, **kwargs), peers) / peers.count

    return mock.patch.dict(part.FUNCTION_RULES, {torch.nn.functional.cross_entropy: own_mean})


def rows_count_alike_on_every_rank(plan):
    def mean(func, x):
        return parts.add_up(func(parts.local(x)).nan_to_num(), x.cut.peers) / x.cut.peers.count

    def rule(func, x, *args, **kwargs):
        return NotImplemented if args or kwargs else mean(func, x)

    return mock.patch.dict(part.FUNCTION_RULES, {torch.Tensor.mean: rule})


def hook_sees_one_ranks_rows(plan):
    return mock.patch.object(hooks, "sees_whole", lambda module: False)


def sequence_split_bias_not_summed(plan):
    def skip_biases(original, placing, name, parameter):
        return None if name.endswith("bias") else original(placing, name, parameter)

    return around(Placing, "whole_but_partial", skip_biases)


def rerun_changes_state_again(plan):
    return mock.patch.object(Surroundings, "restored", lambda state: contextlib.nullcontext())


def documents_attend_to_each_other(plan):
    return around(row_mask, "visibility", lambda original, *args, **mask: original(*args, **mask | {"documents": None}))


def joined_rows_attend_to_each_other(plan):
    def join(original, mask, kept):
        joined = original(mask, kept)
        return Visibility(joined.start * 0, joined.stop, joined.valid)

    return around(Visibility, "joined", join)


def adafactor_on_shards(plan):
    return mock.patch.object(optimizer, "ELEMENT_WISE", (torch.optim.Adafactor,))


def micro_batch_overwrites_the_last(plan):
    def add(original, gradients, param, *args):
        param.written = False
        original(gradients, param, *args)

    return around(Gradients, "add", add)


def unused_parameter_is_stepped(plan):
    def update(original, sharded, *args):
        for param in sharded.update_of:
            param.used |= param.bucket.gradients.reduced is not None
        original(sharded, *args)

    return around(optimizer.ShardedOptimizer, "_update", update)


def shard_with(fault, model, plan):
    """`backend.shard` with `fault` planted until `mock.patch.stopall`. The start-up probes run without it."""
    found = []

    def probe(original, *args):
        patch.stop()
        found.append(original(*args))
        patch.start()
        return found[-1]

    mock.patch.stopall()
    patch = fault(plan)
    patch.start()
    with around(start, "probe_tokens", probe), around(start, "probe_tensors", probe):
        backend.shard(model, plan)
    assert found
    return model


def plant_in_jax(name):
    """Plant the fault `name` in this process, in the place of any other; None plants nothing."""
    import jax
    import jax.numpy as jnp

    from equishard.backends.jax.decoder import llama
    from equishard.backends.jax.parallel import attention, tensor, zero

    def shift(original, labels):
        return jnp.concatenate([original(part) for part in jnp.array_split(labels, 2, 1)], 1)

    def row_linear(original, x, weight, bias=None, *, axis):
        return tensor.reduce_from(tensor.linear(x, weight, bias), axis)

    def overwrite(add, totals, index, gradient):
        return add(totals.at[index].set(0), index, gradient)

    mock.patch.stopall()
    jax.clear_caches()
    faults = {
        "world size with sequence ranks": (zero, "average", lambda mean, x, mesh: mean(x, mesh) / mesh.sequence),
        "bias added on every rank": (tensor, "row_linear", row_linear),
        "labels shifted in each shard": (llama, "shift_labels", shift),
        "lost dK and dV": (attention, "accumulate", overwrite),
        "copies not summed": (zero, "sum_copies", lambda _, gradient, layout: gradient),
        "copies counted in the norm": (zero, "owned", lambda _, shard, layout: shard),
    }
    if name is not None:
        around(*faults[name]).start()


def remove():
    mock.patch.stopall()
