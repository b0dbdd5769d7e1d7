"""Runs one case on the unsharded reference (the oracle), on torch ranks and on JAX devices, and compares them."""

import dataclasses
import importlib.util
from concurrent.futures import Future
from typing import Self

from equishard.errors import EquishardError
from equishard.plan import Plan
from equishard.research.equivalence import jax_process, on_torch, oracle
from equishard.research.equivalence.cases import Case
from equishard.research.equivalence.optimizers import IN_JAX
from equishard.research.equivalence.report import TOLERANCE, Report, first_module
from equishard.research.equivalence.trial import Outcome, Trial, arrays
from equishard.research.ranks import Ranks


class Harness:
    """Runs cases. It reuses its ranks and its JAX process until `close`, or the end of a `with` block.

    Args:
        ranks: a pool of ranks to use and leave open. By default the harness starts its own.
    """

    def __init__(self, ranks: Ranks | None = None) -> None:
        self.ranks, self._own_ranks = ranks or Ranks(preload=[on_torch.__name__]), ranks is None
        self.jax = jax_process.JaxProcess()

    def check(self, case: Case, *, jax: bool = False, shard: on_torch.Shard | None = None) -> Report:
        """Call `run` with these arguments. Raise `AssertionError` on a difference, or if `jax` is set but skipped."""
        report = self.run(case, jax=jax, shard=shard)
        if not report.equal or (jax and report.absent):
            raise AssertionError(f"{case}\n\n{report}")
        return report

    def run(self, case: Case, *, jax: bool = False, shard: on_torch.Shard | None = None) -> Report:
        """Train `case` unsharded and under its plan, and compare the results.

        Args:
            case: the model, data and plan.
            jax: also train on JAX devices, if that backend supports the case.
            shard: a module-level function that the torch ranks call instead of `backend.shard`.
        """
        return self.compare(case.trial(), case.plan, jax=jax, shard=shard)

    def close(self) -> None:
        self.jax.close()
        if self._own_ranks:
            self.ranks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def compare(
        self, trial: Trial, plan: Plan, *, jax: bool, shard: on_torch.Shard | None, tolerance: float = TOLERANCE
    ) -> Report:
        """`run` for a trial that is already built."""
        report, size = Report(tolerance=tolerance), plan.mesh.size()
        plan = dataclasses.replace(plan, mesh=plan.mesh.resolve(size))
        skip_reason = _why_jax_cannot_run(trial) if jax else "it was not asked for."
        pending = None if skip_reason else self.start_jax(trial, plan)
        expected = oracle.train(trial)
        outcomes = self.ranks.run(size, on_torch.train, trial, plan, shard)
        report.add("torch", expected, outcomes)
        if (where := report.differences.get("torch", "")).startswith("the loss at step 1") and plan.mesh.pipeline == 1:
            module = first_module(oracle.trace(trial), self.ranks.run(size, on_torch.trace, trial, plan, shard))
            report.differences["torch"] = f"module {module}: its output, and then {where}" if module else where
        if pending is not None:
            try:
                report.add("jax", expected, [pending.result(self.ranks.timeout)])
            except EquishardError as refusal:
                skip_reason = str(refusal)
            except BaseException:
                self.jax.close()
                raise
        if skip_reason:
            report.absent["jax"] = skip_reason
        return report

    def start_jax(self, trial: Trial, plan: Plan) -> Future[Outcome]:
        """Begin `trial` on JAX devices alone."""
        parameters = dict(trial.model.named_parameters())
        frozen = [name for name, parameter in parameters.items() if not parameter.requires_grad]
        steps = [list(map(arrays, step)) for step in trial.steps]
        model = trial.model.config.to_dict(), arrays(parameters), frozen  # type: ignore[operator,union-attr]
        return self.jax.submit(jax_process.train, plan, *model, steps, trial.optimizer, trial.max_grad_norm)


def _why_jax_cannot_run(trial: Trial) -> str | None:
    if not all(map(importlib.util.find_spec, ("jax", "flax", "optax"))):
        return "it is not installed. Install equishard[jax]."
    packages = {type(module).__module__.partition(".")[0] for module in trial.model.modules()}
    if trial.loss is not None or not packages <= {"torch", "transformers"}:
        return "it knows only transformers' own causal language models, with their own loss."
    if trial.quantized:
        return "it has no quantised weights."
    if trial.optimizer not in IN_JAX:
        return f"optax has no optimizer that equals torch's {trial.optimizer}."
    return None
