"""`verify` for a flax module: flax's own loop on one device, against the JAX backend. Both run in JAX's process."""

import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from equishard.errors import EquishardError
from equishard.plan import Plan
from equishard.records import check_choice
from equishard.research.equivalence.harness import Harness
from equishard.research.equivalence.jax_process import JaxProcess
from equishard.research.equivalence.optimizers import IN_JAX
from equishard.research.equivalence.own_trial import STEPS
from equishard.research.equivalence.report import Report
from equishard.research.equivalence.trial import Arrays, Outcome

Function = Callable[[Any, Any], Any] | None


def verify(
    module: Any,
    plan: Plan,
    batch: Mapping[str, Any] | None,
    loss: Function,
    loss_fn: Function,
    optimizer: str,
    tolerance: float,
    harness: Harness | None,
) -> Report:
    if batch is None:
        raise EquishardError(f"verify cannot guess the inputs of {type(module).__name__}. Pass `batch`.")
    check_choice("optimizer", optimizer, IN_JAX)
    try:
        job = pickle.dumps((module, {key: np.asarray(value) for key, value in batch.items()}, loss, loss_fn))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise EquishardError(
            f"{error}. Another process imports the module's classes and the loss. Define them at the top of a file."
        ) from error
    process = harness.jax if harness else JaxProcess()
    try:
        expected, got = process.submit(_train_both, job, plan, optimizer).result()
    finally:
        if harness is None:
            process.close()
    notes = [f"{type(module).__name__} under {plan.mesh}, ZeRO {plan.zero}: {STEPS} steps of {optimizer} in float64"]
    report = Report(notes=notes, tolerance=tolerance, absent={"torch": "this is a flax module."})
    report.add("jax", expected, [got])
    return report


def _train_both(job: bytes, plan: Plan, optimizer: str) -> tuple[Outcome, Outcome]:
    import jax
    import optax
    from flax import nnx

    from equishard.backends import jax as backend
    from equishard.research.equivalence.on_jax import transform_of

    def widened(x: Any) -> Any:
        return x.astype(np.float64) if jax.numpy.issubdtype(x.dtype, np.floating) else x

    def named(state: Any) -> Arrays:
        return {".".join(map(str, path)): np.array(value[...]) for path, value in nnx.to_flat_state(state)}

    def objective(model: Any, batch: Any) -> Any:
        if loss is not None:
            return loss(model, batch)
        output = model(**{key: value for key, value in batch.items() if key != "labels" or loss_fn is None})
        return (
            loss_fn(output, batch)
            if loss_fn
            else output[-1]
            if type(output) is tuple
            else getattr(output, "loss", output)
        )

    given, batch, loss, loss_fn = pickle.loads(job)  # from the process that started this one
    graph, state = nnx.split(given)
    plain, batch = nnx.merge(graph, jax.tree.map(widened, state)), jax.tree.map(widened, batch)
    model, step, expected, got = backend.shard(plain, plan), backend.train_step(objective), Outcome(), Outcome()
    ours, theirs = (
        backend.optimizer(model, transform_of(optimizer)),
        nnx.Optimizer(plain, transform_of(optimizer), wrt=nnx.Param),
    )
    for _ in range(STEPS):
        value, gradients = nnx.value_and_grad(objective)(plain, batch)
        theirs.update(plain, gradients)
        expected.losses.append(float(value))
        expected.gradients.append(named(gradients))
        expected.norms.append(float(optax.tree.norm(gradients)))
        got.losses.append(float(step.backward(model, batch)))
        unused = {name: np.zeros_like(x) for name, x in expected.gradients[-1].items()}
        got.gradients.append(unused | backend.full_gradients(model))
        got.norms.append(backend.step(ours))
    expected.weights, whole = named(nnx.state(plain, nnx.Any(nnx.Param, nnx.BatchStat))), backend.full_state_dict(model)
    got.weights = {name: whole[name] for name in expected.weights}
    return expected, got
