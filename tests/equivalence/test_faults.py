"""The suite can fail: its own cases catch each planted fault, and the report points at the right place."""

import functools
import re

import pytest

import equishard as es
from equishard.research.equivalence import Case, Data, Decoder, Head, Network, on_torch, oracle
from equishard.research.equivalence.report import Report, first_module
from tests.equivalence import faults
from tests.equivalence.search import EVERYTHING, has_biases, torch_cases
from tests.sampling import slow_except

pytestmark = pytest.mark.equivalence


def splits(case, *axes):
    return isinstance(case.model, Decoder) and case.plan.mesh.size(*axes) > 1


def chunks(case):
    return isinstance(case.model, Decoder) and case.plan.fpdt and case.plan.fpdt.chunk < case.data.tokens


TORCH = {  # the cases in which the faulty code runs, and where one of them must first differ
    faults.world_size_without_sequence_ranks: (lambda c: splits(c, "sequence"), "the gradient of"),
    faults.bias_added_on_every_rank: (
        lambda c: splits(c, "tensor") and c.model.bias and c.model.family in ("llama", "qwen3", "gemma2", "opt"),
        r"module \S*layers\.0\.self_attn\.(o|out)_proj: its output",
    ),
    faults.labels_shifted_in_each_shard: (lambda c: splits(c, "sequence"), "^the loss"),
    faults.lost_key_gradient: (chunks, "the gradient of"),
    faults.copies_not_summed: (
        lambda c: splits(c, "tensor") and c.model.key_value_heads < c.plan.mesh.tensor,
        "the gradient of",
    ),
    faults.copies_counted_in_the_norm: (lambda c: splits(c, "tensor"), "^the gradient norm"),
    faults.replicas_not_summed: (lambda c: splits(c, "replica"), "the gradient of"),
    faults.tied_weight_not_summed_over_stages: (lambda c: splits(c, "pipeline") and c.model.tied, "the gradient of"),
    faults.mean_of_the_ranks_means: (lambda c: splits(c, "data") and c.data.ignored, "^the loss"),
    faults.heads_average_the_ranks_means: (
        lambda c: isinstance(c.model, Head) and c.plan.mesh.size("replica", "data") > 1 and c.data.ignored,
        "^the loss",
    ),
    faults.rows_count_alike_on_every_rank: (
        lambda c: isinstance(c.model, Network) and c.plan.mesh.size("replica", "data") > 1 and c.data.missing_rows,
        "^the loss",
    ),
    faults.hook_sees_one_ranks_rows: (
        lambda c: splits(c, "replica", "data") and c.code.hook == "centre",
        "the loss",
    ),
    faults.sequence_split_bias_not_summed: (
        lambda c: c.plan.sequence_split and has_biases(c.model),
        r"the gradient of \S*bias",
    ),
    faults.rerun_changes_state_again: (
        lambda c: isinstance(c.model, Network) and c.model.stateful and c.plan.checkpointing,
        "the gradient of|step 2",
    ),
    faults.documents_attend_to_each_other: (
        lambda c: (chunks(c) or splits(c, "sequence")) and c.data.mask == "documents",
        r"module \S*\.(self_)?attn\.\w+: its output",
    ),
    faults.joined_rows_attend_to_each_other: (
        lambda c: isinstance(c.model, Decoder) and c.data.rows > 1 and c.data.mask in ("left", "right"),
        "^the loss",
    ),
    faults.adafactor_on_shards: (lambda c: c.optimizer == "adafactor", "step 2"),
    faults.micro_batch_overwrites_the_last: (lambda c: c.data.micro_batches > 1 and c.plan.zero < 2, "the gradient of"),
    faults.unused_parameter_is_stepped: (
        lambda c: isinstance(c.model, Network) and c.optimizer in ("sgd", "adamw"),
        "step [23]|the final value of",
    ),
}
UNDRAWN = [  # what the drawn cases lack: ranks with unequal rows and no filler; reruns of a state in one micro-batch
    Case(plan=es.Plan(mesh=es.Mesh(data=2)), model=Network(), data=Data(rows=2, missing_rows=1)),
    Case(plan=es.Plan(checkpointing=True), model=Network(stateful=True), data=Data(rows=2)),
]
QUICK = (faults.bias_added_on_every_rank, faults.lost_key_gradient)
JAX = {
    "world size with sequence ranks": "module model.norm: the gradient",
    "bias added on every rank": "^the loss",
    "labels shifted in each shard": "^the loss",
    "lost dK and dV": r"layers\.1\.(self_attn|input_layernorm)",
    "copies not summed": r"layers\.1\.self_attn\.k_norm: the gradient",
    "copies counted in the norm": "^the gradient norm",
}


@pytest.mark.parametrize("fault", slow_except(TORCH, *QUICK), ids=lambda fault: fault.__name__)
def test_fault_in_torch_is_caught(harness, fault):
    reaches, place = TORCH[fault]
    for case in sorted(filter(reaches, torch_cases() + UNDRAWN), key=lambda case: case.plan.mesh.size()):
        try:
            report = harness.run(case, shard=functools.partial(faults.shard_with, fault))
        finally:
            harness.ranks.run(case.plan.mesh.size(), faults.remove)
        if not report.equal and re.search(place, report.differences["torch"]):
            harness.check(case)
            return
    pytest.fail("No case of the suite notices this fault, and names its place.")


@pytest.mark.slow
def test_no_module_is_blamed_without_a_fault(harness):
    for case in torch_cases()[::16]:
        trial = case.trial()
        pieces = harness.ranks.run(case.plan.mesh.size(), on_torch.trace, trial, case.plan, None)
        assert all(piece.outputs for piece in pieces)
        assert first_module(oracle.trace(trial), pieces) is None, case


@pytest.mark.slow
@pytest.mark.parametrize("fault", JAX)
def test_fault_in_jax_is_caught(harness, fault):
    """Without a fault, this case is equal three ways in test_training.py."""
    trial, report = EVERYTHING.trial(), Report()
    harness.jax.submit(faults.plant_in_jax, fault).result()
    try:
        report.add("jax", oracle.train(trial), [harness.start_jax(trial, EVERYTHING.plan).result()])
    finally:
        harness.jax.submit(faults.plant_in_jax, None).result()
    assert not report.equal
    assert re.search(JAX[fault], report.differences["jax"]), report
