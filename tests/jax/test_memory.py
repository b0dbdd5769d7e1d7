import collections
import math

import jax
import jax.extend
import numpy as np
import optax
import pytest
from flax import nnx

from equishard.backends import jax as backend
from equishard.backends.jax.step import causal_lm_loss, differentiate
from tests.jax.reference import config, plan, sharded, weights

SOURCE = config(num_hidden_layers=1, vocab_size=255, hidden_size=96, intermediate_size=127, head_dim=16)
COUNT = sum(value.size for value in weights(SOURCE).values())


def fullest_device(*trees):
    held = collections.Counter()
    for array in jax.tree.leaves(trees):
        for shard in array.addressable_shards:
            held[shard.device] += shard.data.nbytes
    return max(held.values())


def decoder():
    ids = np.zeros((4, 1), np.int32)
    return backend.Decoder(SOURCE), COUNT, causal_lm_loss, {"input_ids": ids, "labels": ids}


def linear():
    layer = nnx.Linear(255, 96, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    return layer, 256 * 96, lambda model, x: model(x).sum(), np.ones((4, 255), np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("make", [linear, decoder])
def test_bytes_per_device_follow_the_formulas_of_zero(make):
    """bf16 weights take 2 bytes an element, gradients 4, and masters with Adam's moments 12."""
    (module, count, loss, batch), totals = make(), []
    for stage in range(4):
        model = backend.shard(module, plan(data=4, zero=stage, precision="bf16"))
        optimizer = backend.optimizer(model, optax.adam(0.1))
        backend.train_step(loss).backward(model, batch)
        optimizer.step()
        held = [fullest_device(x) for x in ((model.masters, optimizer.state), model.gradients, model.weights)]
        expected = [count * size / (4 if stage >= first else 1) for first, size in ((1, 12), (2, 4), (3, 2))]
        assert held == pytest.approx(expected, rel=0.01)
        totals.append(sum(held))
    assert totals[0] > totals[1] > totals[2] > totals[3]


def test_tensor_and_sequence_ranks_split_the_weights_and_replicas_do_not():
    model = sharded(SOURCE, plan(replica=2, sequence=2, tensor=2, zero=3))
    assert fullest_device(model.weights) == pytest.approx(8 * COUNT / 4, rel=0.02)


def values(jaxpr):
    for step in jaxpr.eqns:
        yield from (var.aval for var in step.outvars)
        for inner in jax.extend.core.jaxprs_in_params(step.params):
            yield from values(inner)


def traced(source, layout, tokens):
    model, ids = sharded(source, layout), np.zeros((layout.mesh.data, tokens), np.int32)
    trace = jax.make_jaxpr(differentiate, (0, 1))
    return list(values(trace(causal_lm_loss, model.structure, model.weights, {"input_ids": ids, "labels": ids}).jaxpr))


def test_fpdt_makes_nothing_of_tokens_by_tokens_or_vocabulary_and_offloads_its_store():
    made = traced(config(vocab_size=1000), plan(sequence=2, chunk=16), 4096)
    assert max(math.prod(value.shape) for value in made) < 4096 * 1000 / 2 / 10
    keys = (2, 256, 1, 16, 1, 4)  # layers, chunks, rows, chunk, own KV heads, dim
    assert {value.memory_space for value in made if value.shape == keys} == {jax.memory.Space.Host}


def test_stage_3_never_holds_all_layers_whole():
    def stacks(stage):
        made = traced(config(num_hidden_layers=7, intermediate_size=40), plan(data=4, zero=stage), 3)
        return [value for value in made if value.shape in ((7, 40, 12), (7, 12, 40))]

    assert stacks(0)
    assert not stacks(3)
