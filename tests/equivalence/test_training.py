"""A plan never changes the result: loss, every raw gradient, their norm and the trained weights, to 1e-10."""

import ast
import collections
import dataclasses
import inspect

import pytest

import equishard as es
from equishard.pipeline import SCHEDULES
from equishard.research.equivalence import (
    Case,
    Data,
    Decoder,
    Head,
    Network,
    UsersCode,
    exact,
    optimizers,
    oracle,
    trial,
)
from equishard.research.equivalence.cases import MASKS
from equishard.research.equivalence.head_models import HEAD_FAMILIES
from equishard.research.equivalence.models import FAMILIES, MIXTURES
from equishard.research.equivalence.strategies import cases
from equishard.research.equivalence.users_code import HOOKS, LOSSES
from tests.equivalence.search import CASES, EVERYTHING, ROUNDS, SCALE, explore, has_biases, torch_cases

pytestmark = pytest.mark.equivalence

PINNED = {
    "every axis": EVERYTHING,
    "more ranks than KV heads": Case(
        plan=es.Plan(mesh=es.Mesh(replica=2, tensor=4), zero=1),
        data=Data(steps=2, micro_batches=2, mask="left"),
        frozen=("*embed*",),
    ),
    "five experts on two of four shards, with a balancing loss": Case(
        plan=es.Plan(mesh=es.Mesh(data=2, sequence=2, tensor=2, expert=2), zero=1, fpdt=es.FPDT(chunk=6)),
        model=Decoder(family="mixtral", experts=5, balancing=0.5),
        data=Data(steps=2, mask="right"),
        optimizer="adamw",
        max_grad_norm=0.1,
    ),
}
FOUND = {
    **{
        f"dynamic RoPE sees one micro-batch's positions, {name}": Case(
            plan=es.Plan(microbatches=2, fpdt=fpdt),
            model=Decoder(layers=1, rope="dynamic"),
            data=Data(steps=2, rows=2, tokens=9, mask="documents"),
        )
        for name, fpdt in (("whole", None), ("in chunks", es.FPDT(chunk=4)))
    },
    "a window that hides every key from a padding token": Case(
        plan=es.Plan(fpdt=es.FPDT(chunk=4)), model=Decoder(family="mistral", window=1), data=Data(mask="holes")
    ),
    "adapters whose gain made the probe's stand-in all rounding noise": Case(
        plan=es.Plan(mesh=es.Mesh(tensor=2)),
        model=Decoder(
            family="gemma2",
            heads=8,
            key_value_heads=4,
            head_dim=6,
            hidden=9,
            intermediate=4,
            vocabulary=27,
            tied=True,
            lora=2,
        ),
        data=Data(steps=2, rows=1, tokens=9, ignored=0.0),
    ),
}
TENSOR = es.Plan(mesh=es.Mesh(tensor=2))
FOUND_WITH_HEADS_AND_STATE = {
    "a rank without rows skips a hook on a gradient": Case(
        plan=es.Plan(mesh=es.Mesh(data=2)), data=Data(rows=1, missing_rows=1), code=UsersCode(hook="clip gradient")
    ),
    "a hooked block loses the wrapper that it got in a pass that counts": Case(
        plan=es.Plan(mesh=es.Mesh(data=2, expert=2), zero=3, checkpointing=True, microbatches=2),
        model=Decoder(family="mixtral", layers=1),
        data=Data(steps=2, rows=2),
        code=UsersCode(hook="centre"),
    ),
    "a plain tensor's gradient is a part, and reaches a tensor rank's collective": Case(
        plan=es.Plan(mesh=es.Mesh(data=2, tensor=2), tensor_rules=Network.RULES), model=Network(), data=Data(rows=2)
    ),
    "a stage skips the hooks that collect a vision tower's hidden states": Case(
        plan=es.Plan(mesh=es.Mesh(pipeline=2), schedule="interleaved"),
        model=Head(kind="vision-language", family="llava", layers=4),
        data=Data(rows=2),
    ),
    "state advances once for each micro-batch": Case(
        plan=es.Plan(microbatches=2), model=Network(stateful=True), data=Data(rows=2)
    ),
    "the tensor probe takes changed state for a wrong split": Case(
        plan=dataclasses.replace(TENSOR, tensor_rules=Network.RULES), model=Network(stateful=True)
    ),
    "the loss's probe cannot run a model that is split over tensor ranks": Case(
        plan=es.Plan(mesh=es.Mesh(data=2, tensor=2)), model=Head(kind="question-answering", family="bert")
    ),
    "the tensor probe gives multiple choice no choices": Case(
        plan=TENSOR, model=Head(kind="multiple-choice", family="bert")
    ),
    "the tensor probe gives BART's classifier no end tokens": Case(
        plan=TENSOR, model=Head(kind="sequence-classification", family="bart")
    ),
    **{
        f"the tensor probe compares the NaN loss of rows without labels, {family}": Case(
            plan=es.Plan(mesh=es.Mesh(data=2, tensor=2)), model=Head(kind=kind, family=family), data=Data(rows=1)
        )
        for kind, family in (("sequence-classification", "bart"), ("speech", "whisper"))
    },
}


@pytest.fixture(scope="module")
def harness(harness, request):
    """JAX compiles the programs of the later tests, if they are selected, while the torch cases run."""
    if any(item.name == "test_torch_and_jax_equal_the_plain_model[0]" for item in request.session.items):
        drawn = [case for number in range(4) for case in explore(cases(jax=True), 3, number, lambda case: None)]
        for case in (*PINNED.values(), *drawn):
            harness.start_jax(case.trial(), case.plan)
    return harness


@pytest.mark.slow
@pytest.mark.parametrize("number", range(ROUNDS * SCALE))
def test_torch_equals_the_plain_model(harness, number):
    explore(cases(), CASES, number, harness.check)


def three_ways(harness, case):
    """Three sets of weights and batches share one compiled program."""
    for offset in range(3):
        harness.check(dataclasses.replace(case, seed=case.seed + offset), jax=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", PINNED)
def test_pinned_case_is_equal_three_ways(harness, name):
    three_ways(harness, PINNED[name])


def test_a_small_case_is_equal_three_ways(harness):
    """The three-way check of `make test`: one layer and four ranks, so that JAX compiles it quickly."""
    plan = es.Plan(mesh=es.Mesh(sequence=2, tensor=2), zero=3, fpdt=es.FPDT(chunk=6))
    model, data = dataclasses.replace(EVERYTHING.model, layers=1), dataclasses.replace(EVERYTHING.data, micro_batches=2)
    harness.check(dataclasses.replace(EVERYTHING, plan=plan, model=model, data=data), jax=True)


@pytest.mark.parametrize("name", FOUND)
def test_case_that_once_failed_is_equal(harness, name):
    harness.check(FOUND[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", FOUND_WITH_HEADS_AND_STATE)
def test_head_or_state_that_once_failed_is_equal(harness, name):
    harness.check(FOUND_WITH_HEADS_AND_STATE[name])


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "family"), [(k, f) for k, families in HEAD_FAMILIES.items() for f in families])
def test_every_head_is_equal_with_unequal_rows_and_labels(harness, kind, family):
    data = Data(steps=2, rows=2, missing_rows=1, tokens=7, mask="right")
    harness.check(Case(plan=es.Plan(mesh=es.Mesh(data=2), zero=3), model=Head(kind=kind, family=family), data=data))


@pytest.mark.slow
@pytest.mark.parametrize("number", range(4 * SCALE))
def test_torch_and_jax_equal_the_plain_model(harness, number):
    explore(cases(jax=True), 3, number, lambda case: three_ways(harness, case))


@pytest.mark.slow
@pytest.mark.parametrize("jax", [False, True])
@pytest.mark.parametrize("axes", [{"data": 3, "expert": 3}, {"data": 2, "sequence": 2, "expert": 2}], ids=str)
def test_drawn_cases_with_divided_experts(harness, axes, jax):
    count = (2 if jax else 8) * SCALE
    explore(cases(jax=jax, mesh=es.Mesh(**axes)), count, 0, lambda case: harness.check(case, jax=jax))


@pytest.mark.slow
@pytest.mark.parametrize("jax", [False, True])
@pytest.mark.parametrize(
    "axes", [{"data": 1, "pipeline": 3}, {"data": 2, "pipeline": 2}, {"data": 1, "pipeline": 2, "tensor": 2}], ids=str
)
def test_drawn_cases_in_a_pipeline(harness, axes, jax):
    count = (2 if jax else 8) * SCALE
    explore(cases(jax=jax, mesh=es.Mesh(**axes)), count, 0, lambda case: harness.check(case, jax=jax))


def features(case):
    plan, mesh, model, data = case.plan, case.plan.mesh, case.model, case.data
    ranks = mesh.size("replica", "data")
    rows = data.global_rows(ranks)
    in_microbatches = (plan.microbatches or 1) > 1 and rows > ranks and case.entry not in ("call", "trainer")
    found = {
        "replica": mesh.replica > 1,
        "data": mesh.data > 1,
        "sequence": mesh.sequence > 1,
        "tensor": mesh.tensor > 1,
        **{schedule: mesh.pipeline > 1 and plan.schedule == schedule for schedule in SCHEDULES},
        "a tied weight on two stages": mesh.pipeline > 1 and getattr(model, "tied", False),
        "8 ranks": mesh.size() == 8,
        "state on the CPU": plan.offload.optimizer == "cpu",
        "state on disk": plan.offload.optimizer == "disk",
        "parameters offloaded": plan.offload.parameters,
        "checkpointing": plan.checkpointing,
        "sequence_split": plan.sequence_split,
        "several chunks": plan.fpdt and plan.fpdt.chunk < data.tokens,
        "recompute": plan.fpdt and plan.fpdt.recompute,
        "device_budget": plan.fpdt and plan.fpdt.offload and plan.fpdt.device_budget,
        "accumulation": data.micro_batches > 1,
        "rows that do not divide": rows > ranks and rows % ranks,
        "fewer rows than data ranks": rows < ranks,
        "micro-batches": in_microbatches,
        "a loss of the user's in micro-batches": in_microbatches and case.code.loss,
        "frozen": case.frozen,
        "clipping": case.max_grad_norm,
    }
    found |= {f"through {entry}": case.entry == entry for entry in trial.ENTRIES}
    found |= {name: case.code.loss == name for name in LOSSES} | {name: case.code.hook == name for name in HOOKS}
    found |= {f"stage {stage}": plan.zero == stage for stage in range(4)}
    found |= {name: case.optimizer == name for name in optimizers.OPTIMIZERS}
    if isinstance(model, Network):
        stateful = {"stateful": model.stateful, "stateful and rerun": model.stateful and plan.checkpointing}
        return found | stateful | {"plain module": True, "sparse": model.sparse}
    if isinstance(model, Head):
        found |= {kind: model.kind == kind for kind in HEAD_FAMILIES}
        return found | {
            "a head with unequal labels": ranks > 1 and rows > 1 and data.ignored,
            "a head in micro-batches": in_microbatches,
        }
    found |= {name: model.family == name for name in FAMILIES} | {name: data.mask == name for name in MASKS}
    return found | {
        "divided experts": mesh.expert > 1,
        "a balancing loss on a split batch": model.family in MIXTURES and model.balancing and ranks > 1,
        "no labels": data.ignored == 1,
        "odd heads": model.heads % mesh.size("sequence", "tensor"),
        "more ranks than KV heads": model.key_value_heads < mesh.size("sequence", "tensor"),
        "window": model.config().get("sliding_window") in range(data.tokens),
        "biases under sequence_split": plan.sequence_split and has_biases(model) and "*.bias" not in case.frozen,
        "tied": model.tied,
        "lora": model.lora,
    }


def test_the_cases_draw_every_feature():
    counts = collections.Counter()
    for case in torch_cases():
        counts.update({name: int(bool(drawn)) for name, drawn in features(case).items()})
    assert len(set(map(repr, torch_cases()))) >= 200
    assert [name for name, count in counts.items() if not count] == []


def test_a_sample_that_draws_every_feature_equals_the_plain_model(harness):
    """Of the 200 cases, it keeps picking the one that adds the most new features for each rank that it needs."""
    drawn = [(case, {name for name, value in features(case).items() if value}) for case in torch_cases()]
    missing = set().union(*(names for _, names in drawn))
    while missing:
        case, names = max(drawn, key=lambda pair: len(pair[1] & missing) / pair[0].plan.mesh.size())
        harness.check(case)
        missing -= names


def test_the_oracle_imports_nothing_from_the_core():
    own = {module.__name__: module for module in (oracle, trial, optimizers, exact)}
    for module in own.values():
        nodes = list(ast.walk(ast.parse(inspect.getsource(module))))
        names = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        names |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        assert {name for name in names if name.startswith("equishard")} <= set(own)
