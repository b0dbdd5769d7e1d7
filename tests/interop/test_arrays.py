import collections
import copy
import dataclasses
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import BatchEncoding
from transformers.modeling_outputs import CausalLMOutput

import equishard as es
from equishard.interop import to_jax, to_torch

TORCH_DTYPES = {str(x).removeprefix("torch."): x for x in vars(torch).values() if isinstance(x, torch.dtype)}
SUB_BYTE = ("int1", "uint1", "int2", "uint2", "int4", "uint4")  # torch has their names, but no such tensors
SHARED = sorted(name for name in TORCH_DTYPES if hasattr(jnp, name) and name not in SUB_BYTE)


@st.composite
def layouts(draw):
    """A shape, and a view to take of it: the same indexing works on numpy's arrays and torch's tensors."""
    shape = draw(st.lists(st.sampled_from([3, 1, 2, 4, 5, 0]), max_size=3))
    index = tuple(slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 2))) for _ in shape)
    return shape, (*index, ...), draw(st.permutations(range(len(shape)))), draw(st.sampled_from([(), (), (2,)]))


def raw(x):
    if isinstance(x, torch.Tensor):
        return bytes(torch.empty(x.shape, dtype=x.dtype).copy_(x).untyped_storage())
    return np.asarray(x).tobytes()


@pytest.mark.sample(6)
@pytest.mark.parametrize("name", SHARED)
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(layouts())
def test_every_bit_survives_a_round_trip(name, layout):
    (shape, index, order, repeats), dtype = layout, jnp.dtype(name)
    data = np.random.default_rng(0).integers(0, 2 if name == "bool" else 256, 128 * dtype.itemsize, np.uint8)
    count = int(np.prod(shape))
    expected = data.view(dtype)[:count].reshape(shape)[index].transpose(order)
    tensor = torch.tensor(data).view(TORCH_DTYPES[name])[:count].reshape(shape)[index].permute(order)
    expected, tensor = np.broadcast_to(expected, repeats + expected.shape), tensor.expand(repeats + tensor.shape)
    array = to_jax(tensor)
    assert (array.shape, array.dtype, raw(array)) == (expected.shape, dtype, raw(expected))
    for back in (to_torch(array), to_torch(jax.device_put(expected)), to_torch(array, copy=True)):
        assert (back.shape, back.dtype, raw(back)) == (tensor.shape, tensor.dtype, raw(expected))


@pytest.mark.parametrize("name", SHARED)
@settings(max_examples=3, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 9), max_size=3))
def test_a_contiguous_array_is_not_copied(name, shape):
    tensor, array = torch.empty(shape, dtype=TORCH_DTYPES[name]), jax.device_put(np.ones(shape, jnp.dtype(name)))
    shared = to_jax(tensor, copy=False)
    assert shared.unsafe_buffer_pointer() == to_torch(shared).data_ptr() == tensor.data_ptr()
    assert to_torch(array).data_ptr() == array.unsafe_buffer_pointer()
    assert to_jax(tensor).unsafe_buffer_pointer() != tensor.data_ptr()
    assert to_torch(array, copy=True).data_ptr() != array.unsafe_buffer_pointer()


def test_lazy_conjugates_and_negations_are_applied():
    z = torch.tensor([1 + 2j, 3 - 4j])
    assert to_jax(z.conj()).tolist() == [1 - 2j, 3 + 4j] and to_jax(z.conj().imag).tolist() == [-2, 4]


def step(tensor):
    parameter = torch.nn.Parameter(tensor)
    parameter.sum().backward()
    torch.optim.SGD([parameter], lr=1).step()


WRITES = {
    "method": lambda t: t.mul_(2),
    "operator": lambda t: t.__iadd__(1),
    "index": lambda t: t.__setitem__((0, 1), 9),
    "view": lambda t: t.T[1].zero_(),
    "one of several views": lambda t: t.unbind()[1].neg_(),
    "another dtype": lambda t: t.view(torch.int64).zero_(),
    "data": lambda t: t.data.add_(1),
    "out": lambda t: torch.add(t, t, out=t),
    "inplace": lambda t: F.relu(t, True),
    "init": lambda t: torch.nn.init.constant_(t, 7),
    "foreach": lambda t: torch._foreach_add_([t, t[0]], 1),
    "aten": lambda t: torch.ops.aten.add_.Scalar(t, 1),
    "statistics": lambda t: F.batch_norm(torch.eye(2).double(), t[0], t[1], training=True),
    "optimizer": step,
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_in_torch_works_and_leaves_the_array_alone(name):
    values = [[-1.0, 2.0], [3.0, 4.0]]
    array, expected = jnp.array(values), torch.tensor(values, dtype=torch.float64)
    tensor = to_torch(array)
    row = tensor[0]
    WRITES[name](tensor), WRITES[name](expected)
    assert tensor.tolist() == expected.tolist() != values
    assert row.tolist() == expected[0].tolist()
    assert array.tolist() == values


def test_a_borrowed_tensor_is_an_ordinary_one_in_use():
    array = jnp.arange(3.0)
    tensor, file, weight = to_torch(array), io.BytesIO(), torch.nn.Parameter(torch.ones(3, dtype=torch.float64))
    torch.save({"x": tensor}, file)
    file.seek(0)
    for result in (tensor + 0, copy.deepcopy(tensor), torch.load(file, weights_only=True)["x"]):
        assert type(result) is torch.Tensor and result.add_(1).tolist() == [1, 2, 3]
    (weight * tensor).sum().backward()
    assert weight.grad.tolist() == array.tolist() and repr(tensor).startswith("tensor([0.")
    assert f"{tensor[1]:.1f}" == "1.0"
    assert not tensor.numpy().flags.writeable and not np.asarray(tensor).flags.writeable


def test_a_parameter_is_copied_and_donation_harms_no_tensor():
    layer = torch.nn.Linear(2, 2)
    before, array = layer.weight.tolist(), to_jax(layer.weight)
    torch.nn.init.zeros_(layer.weight)
    assert array.tolist() == before
    double, ours, theirs = jax.jit(lambda x: x * 2, donate_argnums=0), torch.ones(64), jnp.ones(64) + 0
    borrowed = to_torch(theirs)
    assert double(to_jax(ours)).sum() == double(theirs).sum() == 128
    assert ours.sum() == borrowed.sum() == 64


@dataclasses.dataclass(frozen=True)
class Record:
    x: object
    name: str = "kept"


def test_any_nesting_is_kept():
    x, pair = torch.ones(2), collections.namedtuple("Pair", "a b")
    tree = {
        "z": [x, (x, None, "text", 3)],
        1: pair(x, Record(x)),
        "max": x.max(0),
        "output": CausalLMOutput(logits=x),
        "tokens": BatchEncoding({"ids": x}),
        "state": nnx.State({"w": nnx.Param(x)}),
    }
    there = to_jax(tree)
    for result, kind in ((there, jax.Array), (to_torch(there), torch.Tensor), (tree, torch.Tensor)):
        assert [(key, type(value)) for key, value in result.items()] == [(k, type(v)) for k, v in tree.items()]
        assert result["z"][1][1:] == (None, "text", 3) and result[1].b.name == "kept"
        leaves = [result["z"][0], result[1].b.x, result["max"].indices, result["output"].logits, result["output"][0]]
        assert all(isinstance(leaf, kind) for leaf in (*leaves, result["tokens"].ids, result["state"]["w"].get_value()))


@pytest.mark.parametrize("spec", [jax.P(), jax.P("x")])
def test_an_array_on_several_devices_is_gathered(spec):
    array = jax.device_put(np.arange(8.0), jax.NamedSharding(jax.sharding.Mesh(jax.devices()[4:], "x"), spec))
    with jax.enable_x64(False):
        tensor = to_torch(array)
    assert (tensor + torch.zeros(8)).tolist() == list(range(8)) and tensor.dtype == torch.float64
    assert tensor.device == torch.device("cpu")


def test_what_cannot_cross_is_named():
    loop, deleted = [], jnp.ones(2)
    loop.append(loop), deleted.delete()
    for message, mistake in {
        "float64.*JAX_ENABLE_X64": lambda: to_jax(torch.ones(1, dtype=torch.float64)),
        "int64": lambda: to_jax(torch.tensor([2**40])),
        "complex128": lambda: to_jax(torch.ones(1, dtype=torch.complex128)),
        "torch.bits8": lambda: to_jax(torch.empty(1, dtype=torch.bits8)),
        "device meta": lambda: to_jax(torch.ones(1, device="meta")),
        "sparse_coo": lambda: to_jax(torch.ones(1).to_sparse()),
        "int4": lambda: to_torch(jax.device_put(np.ones(1, jnp.int4))),
        "key_data": lambda: to_torch(jax.random.key(0)),
        "jax_function": lambda: jax.jit(to_torch)(1.0),
        "deleted": lambda: to_torch(deleted),
        "nested over 100": lambda: to_jax(loop),
    }.items():
        with jax.enable_x64(False), pytest.raises(es.EquishardError, match=message):
            mistake()


def test_a_later_write_in_torch_leaves_the_array_alone():
    array = to_jax(tensor := torch.zeros(1024))
    tensor += 1
    assert not array.any()


def test_token_ids_are_narrowed_if_they_fit():
    with jax.enable_x64(False):
        assert to_jax(torch.tensor([-100, 2**31 - 1])).tolist() == [-100, 2**31 - 1]
        with pytest.raises(es.EquishardError, match="int64"):
            to_jax(torch.tensor([2**31]))
