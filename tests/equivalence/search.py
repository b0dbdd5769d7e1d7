"""How the properties search: seeded, with no time limit, and ten times as far under the `thorough` profile."""

import functools

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis.internal.conjecture import providers

import equishard as es
from equishard.research.equivalence import Case, Data, Decoder
from equishard.research.equivalence.strategies import cases

# Hypothesis also draws the constants that it finds in imported source files. The cases would then change with every
# edit, and with the tests that ran before.
_NO_CONSTANTS = providers.Constants()
assert callable(providers._get_local_constants)
providers._get_local_constants = lambda: _NO_CONSTANTS

SCALE = max(settings().max_examples // 100, 1)
ROUNDS, CASES = 8, 25
"""The torch cases come in rounds, each under a seed of its own."""

EVERYTHING = Case(
    plan=es.Plan(mesh=es.Mesh(data=2, sequence=2, tensor=2), zero=3, fpdt=es.FPDT(chunk=6)),
    model=Decoder(family="qwen3", heads=9, key_value_heads=3, hidden=10, tied=True, window=8),
    data=Data(steps=2, mask="documents"),
    optimizer="adamw",
    max_grad_norm=0.01,
)


def seeded(examples, number=0):
    chosen = settings(
        max_examples=examples,
        deadline=None,
        database=None,
        phases=(Phase.explicit, Phase.generate, Phase.shrink),
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: seed(number)(chosen(test))


class _Enough(BaseException):
    pass


def explore(strategy, count, number, check):
    """`check` on `count` unrelated cases; a failing one is shrunk.

    Hypothesis follows each fresh case with several near copies, which are not worth their time on real ranks. They
    show by their repeated `seed`.
    """
    seen, passed = {0}, []

    @seeded(30 * count, number)
    @given(strategy)
    def run(case):
        shrinking = len(seen) > len(passed) + 1
        if shrinking or case.seed not in seen:
            seen.add(case.seed)
            check(case)
            if not shrinking:
                passed.append(case)
                if len(passed) == count:
                    raise _Enough

    try:
        run()
    except _Enough:
        return passed
    raise AssertionError(f"Only {len(passed)} of {count} cases were drawn.")


@functools.cache
def torch_cases():
    """The cases of the default profile, without running them."""
    return [case for number in range(ROUNDS) for case in explore(cases(), CASES, number, lambda case: None)]


def has_biases(model):
    """On the output projections of attention, and trained."""
    with_setting = isinstance(model, Decoder) and model.family in ("llama", "qwen3", "gemma2", "opt")
    return with_setting and model.bias and not model.lora
