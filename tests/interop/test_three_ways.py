"""Soft caps, two RoPEs, learned positions and fused weights, in transformers and in both sharded backends."""

import pytest

import equishard as es
from equishard.research.equivalence import Case, Data, Decoder, Harness


@pytest.fixture(scope="module")
def harness(ranks):
    with Harness(ranks) as running:
        yield running


@pytest.mark.slow
@pytest.mark.equivalence
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "gemma3_text"])
def test_a_family_is_equal_three_ways(harness, family):
    plan = es.Plan(mesh=es.Mesh(tensor=2), zero=3, fpdt=es.FPDT(chunk=6))
    model = Decoder(family=family, heads=3, key_value_heads=1, window=4, rope="yarn")
    harness.check(Case(plan=plan, model=model, data=Data(steps=2, rows=2, mask="left")), jax=True)
