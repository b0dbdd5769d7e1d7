import collections
import math

import jax
import jax.extend
import numpy as np
import optax
import pytest
from flax import nnx

from equishard.backends import jax as backend
from equishard.backends.jax.compiled_step import causal_lm_loss, differentiate
from equishard.backends.jax.modules import gathering, partitioned
from tests.jax.network import BATCH, Network, loss
from tests.jax.reference import assert_close, config, plan, sharded, weights
from tests.sampling import slow_except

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


def layers(style, count=8):
    def layer(rngs):
        return nnx.Linear(128, 128, kernel_init=nnx.initializers.zeros, rngs=rngs)

    if style == "scan":
        scan = nnx.scan(lambda x, layer: jax.numpy.tanh(layer(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return nnx.vmap(layer)(nnx.Rngs(0).split(count)), lambda model, x: scan(x, model).sum()
    module = nnx.Sequential(*(part for _ in range(count) for part in (layer(nnx.Rngs(0)), jax.numpy.tanh)))
    call = {"loop": lambda function: function, "jit": nnx.jit, "remat": nnx.remat}[style](lambda model, x: model(x))
    return module, lambda model, x: call(model, x).sum()


@pytest.mark.parametrize("style", slow_except(["loop", "scan", "jit", "remat"], "loop"))
def test_stage_3_gathers_a_modules_layers_one_at_a_time(style):
    """The compiled step's scratch memory, counted in whole layers. All 16 with their gradients would take 32."""
    module, loss = layers(style, 16)
    model = backend.shard(module, plan(data=8, zero=3))
    x = backend.local_batch(model, np.ones((8, 128), np.float32))
    step = jax.jit(partitioned.differentiate, static_argnums=(0, 1)).lower(loss, model.structure, model.weights, {}, x)
    scratch = step.compile().memory_analysis().temp_size_in_bytes / (128 * 128 * 4)
    print(f"{style}: {scratch:.1f} layers")
    assert scratch < 6


@pytest.mark.slow
def test_the_barrier_that_accelerators_use_gives_the_same_gradients(monkeypatch):
    models, original = [backend.shard(Network(), plan(data=3, zero=3)) for _ in range(2)], gathering.when_ready
    backend.train_step(loss).backward(models[0], BATCH)
    monkeypatch.setattr(gathering, "when_ready", lambda _, *arguments: original("gpu", *arguments))
    backend.train_step(loss).backward(models[1], BATCH)
    assert_close(*map(backend.full_gradients, models))


def test_stage_3_never_holds_all_layers_whole():
    def stacks(stage):
        made = traced(config(num_hidden_layers=7, intermediate_size=40), plan(data=4, zero=stage), 3)
        return [value for value in made if value.shape in ((7, 40, 12), (7, 12, 40))]

    assert stacks(0)
    assert not stacks(3)
