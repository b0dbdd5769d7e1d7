import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax.test_util import check_grads
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import equishard as es
from equishard.backends import torch as backend
from equishard.interop import jax_function, torch_function
from equishard.kernels.norm import rms_norm
from tests.sampling import slow, slow_except

RNG = np.random.default_rng(0)
X, W, LABELS = RNG.normal(size=(3, 4)), RNG.normal(size=(5, 4)), np.array([4, 0, 2])


def in_jax(inputs, labels, *, power=2):
    logits = inputs["x"] @ inputs["w"][0].T
    picked = jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1)
    return {"loss": -picked.mean(), "more": (jnp.exp(logits) ** power, logits.argmax(1), "text")}


def in_torch(inputs, labels, *, power=2):
    logits = inputs["x"] @ inputs["w"][0].T
    return {"loss": F.cross_entropy(logits, labels.long()), "more": (logits.exp() ** power, logits.argmax(1), "text")}


def leaves():
    return torch.tensor(X.T.copy()).T.requires_grad_(), torch.tensor(W, requires_grad=True)


def floats(result):
    return result["loss"], result["more"][0]


@pytest.mark.parametrize("compiled", slow_except([True, False], True))
def test_a_jax_function_passes_gradcheck(compiled):
    jitted = jax.jit(lambda *args, power: floats(in_jax(*args, power=power)), static_argnames="power")
    function = torch_function(jitted if compiled else lambda *args, **kwargs: floats(in_jax(*args, **kwargs)))

    def call(x, w):
        return function({"x": x, "w": [w]}, torch.tensor(LABELS), power=0.5)

    assert gradcheck(call, leaves())
    assert compiled or gradgradcheck(call, leaves(), fast_mode=True)


@pytest.mark.slow
def test_nested_and_integer_results_equal_torchs():
    x, w = leaves()
    got, expected = (f({"x": x, "w": [w.detach()]}, torch.tensor(LABELS)) for f in (torch_function(in_jax), in_torch))
    assert list(got) == ["loss", "more"] and got["more"][2] == "text" and not got["more"][1].requires_grad
    torch.testing.assert_close((got["loss"], got["more"][:2]), (expected["loss"], expected["more"][:2]))
    torch.testing.assert_close(*(torch.autograd.grad(each["loss"], x) for each in (got, expected)))


def test_a_torch_function_passes_jaxs_check_under_jit():
    function = jax.jit(lambda x, w, labels: floats(jax_function(in_torch)({"x": x, "w": [w]}, labels, power=0.5)))
    check_grads(lambda x, w: function(x, w, LABELS), (X, W), order=2, modes=["rev"])
    for got, expected in zip(
        function(X, W, LABELS), floats(in_jax({"x": X, "w": [W]}, LABELS, power=0.5)), strict=True
    ):
        np.testing.assert_allclose(got, expected, rtol=1e-13)


@pytest.mark.slow
def test_complex_gradients_follow_each_frameworks_convention():
    z = RNG.normal(size=3) + 1j * RNG.normal(size=3)
    assert gradcheck(torch_function(lambda z: (z * z * 1j, abs(z))), torch.tensor(z, requires_grad=True))
    check_grads(jax.jit(jax_function(lambda z: (z * z * 1j, z.abs()))), (z,), order=2, modes=["rev"])


@pytest.mark.slow
def test_a_torch_function_runs_eagerly_and_under_vmap_scan_and_remat():
    function, ours = jax_function(lambda x, w: rms_norm(x, w, 0.1)), lambda x, w: x * w / jnp.sqrt((x * x).mean() + 0.1)
    for wrap in (
        lambda f: lambda w: jax.vmap(f, (0, None))(X, w),
        lambda f: lambda w: jax.lax.map(lambda x: jax.checkpoint(f)(x, w), X),
        lambda f: lambda w: f(X[0], w),
    ):
        for transform in (lambda f: f, jax.jacrev):
            np.testing.assert_allclose(*(transform(wrap(f))(W[0]) for f in (function, ours)), atol=1e-13)


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float32)])
def test_without_x64_dtypes_are_kept_and_indices_cross(dtype):
    x, index = torch.tensor([1.0, 2.0, 3.0], dtype=dtype, requires_grad=True), torch.tensor([2, 2])
    with jax.enable_x64(False):
        y = torch_function(lambda x, i: x[i] * x[i])(x, index)
        function = jax_function(lambda x, i, empty: ((x[i] * x[i]).sum(), (x.argmax(), x > 1, empty)))
        array = jnp.array([1, 2, 3], str(dtype).removeprefix("torch."))
        gradient, (top, mask, _) = jax.jit(jax.grad(function, has_aux=True))(array, jnp.array([2, 2]), array[:0])
    y.sum().backward()
    assert (y.dtype, x.grad.dtype, gradient.dtype) == (dtype, dtype, array.dtype)
    assert x.grad.tolist() == gradient.tolist() == [0, 0, 12] and top == 2 and mask.tolist() == [False, True, True]


def test_in_place_changes_corrupt_nothing():
    x, constant = torch.ones(64, dtype=torch.float64, requires_grad=True), jnp.ones(64)
    outputs = torch_function(lambda x: (jnp.exp(x), x, constant))(x)  # exp saves its result for backward
    for output in outputs:
        output.mul_(2)
    outputs[0].sum().backward(retain_graph=True)
    x.grad.mul_(1), outputs[0].sum().backward()
    torch.testing.assert_close(x.grad, 4 * x.detach().exp())
    assert (x == 1).all() and (constant == 1).all()
    y = torch_function(jnp.square)(changed := x + 1)
    changed.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    doubles = jax_function(lambda x: x.mul_(2).sum())
    assert doubles(constant) == 128 and (jax.grad(doubles)(constant) == 2).all() and (constant == 1).all()


def test_backward_uses_the_forward_that_ran():
    scales, x = iter([2.0, 3.0]), torch.ones(2, dtype=torch.float64, requires_grad=True)
    function = torch_function(lambda x: x * next(scales) if x[0] > 0 else x)
    (function(x) + function(x)).sum().backward()
    assert x.grad.tolist() == [5, 5]


class JaxLayer(torch.nn.Module):
    def __init__(self, in_jax):
        super().__init__()
        self.weight, self.in_jax = torch.nn.Parameter(torch.randn(4, 4, dtype=torch.float64) / 2), in_jax

    def forward(self, x):
        return torch_function(lambda x, w: jnp.tanh(x @ w))(x, self.weight) if self.in_jax else (x @ self.weight).tanh()


def layer_gradients(plan):
    def build(in_jax):
        torch.manual_seed(0)
        return torch.nn.Sequential(*(JaxLayer(in_jax) for _ in range(3)))

    model, plain, x = backend.shard(build(True), plan), build(False), torch.tensor(W)
    optimizer, theirs = backend.optimizer(model, torch.optim.SGD, lr=0.5), torch.optim.SGD(plain.parameters(), lr=0.5)
    with jax.enable_x64(True):
        for _ in range(2):
            penalty = torch_function(lambda w: jnp.square(w).sum())(model[1].weight)
            (model(backend.local_batch(model, x)).square().mean() + penalty).backward()
            (plain(x).square().mean() + plain[1].weight.square().sum()).backward()
            for each in (optimizer, theirs):
                each.step(), each.zero_grad()
    torch.testing.assert_close(backend.full_state_dict(model), dict(plain.state_dict()), rtol=0, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("plan", [es.Plan(zero=1), es.Plan(zero=3), es.Plan(zero=3, checkpointing=True)])
def test_a_layer_written_in_jax_trains_in_a_sharded_torch_model(ranks, plan):
    ranks.run(2, layer_gradients, plan)


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_jax_function_can_be_checkpointed(reentrant):
    function = torch_function(lambda x, w: jnp.sin(jnp.exp(x @ w.T)))
    gradients = []
    for call in (function, lambda *inputs: checkpoint(function, *inputs, use_reentrant=reentrant)):
        call(*(inputs := leaves())).sum().backward()
        gradients.append([x.grad for x in inputs])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy):
        return 2 * ctx.saved_tensors[0] * dy


def test_mistakes_are_named():
    square, shape = jnp.eye(2, dtype=jnp.float32), jax.ShapeDtypeStruct((2, 2), jnp.float32)
    for message, mistake in {
        "tensor is float64": lambda: torch_function(jnp.sin)(torch.ones(1, dtype=torch.float64)),
        "4294967296, which does not fit": lambda: torch_function(jnp.abs)(torch.tensor([1, 2**32])),
        "float64, which JAX": lambda: jax.jit(jax_function(torch.Tensor.double))(square),
        "JAX_ENABLE_X64": lambda: jax_function(torch.sin)(np.ones(2)),
        "random numbers": lambda: jax.jit(jax_function(torch.nn.Dropout()))(square),
        "result_shapes": lambda: jax.jit(jax_function(torch.linalg.cholesky))(square),
        "takes a JAX function": lambda: torch_function(square),
    }.items():
        with jax.enable_x64(False), pytest.raises(es.EquishardError, match=message):
            mistake()
    assert (jax.jit(jax_function(torch.linalg.cholesky, result_shapes=shape))(4 * square) == 2 * square).all()
    promised = jax_function(lambda x: {"b": x + 1, "a": x}, result_shapes={"a": shape, "b": shape})
    assert (jax.jit(promised)(square)["a"] == square).all()
    for message, mistake in {
        "random numbers": lambda: jax.jit(jax_function(torch.nn.Dropout(), result_shapes=shape))(square),
        "empty tensor for zeros": lambda: jax.jit(jax_function(torch.nonzero))(square),
        "JAX was promised": lambda: jax.jit(jax_function(lambda x: x[x < 1]))(square),
        "only once": lambda: jax.grad(jax.grad(jax_function(Once.apply)))(1.0),
    }.items():
        with pytest.raises(Exception, match=message):  # JAX wraps a callback's error in one of its own
            jax.block_until_ready(mistake())
