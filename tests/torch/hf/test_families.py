"""Every supported family against its plain model."""

import pytest

from equishard import FPDT, Mesh, Offload, Plan
from tests.sampling import diagonal, slow_except
from tests.torch.support import DECODERS, OTHERS, check_family

KINDS = ("plain", "packed", "left", "right", "holes")


@pytest.mark.parametrize(("family", "zero"), diagonal(["gpt2", "llama"], [0, 1, 2, 3]))
@pytest.mark.sample(2)
def test_each_stage(ranks, family, zero):
    ranks.run(3, check_family, family, Plan(zero=zero), KINDS[:4], rows=3)


@pytest.mark.parametrize(("family", "size"), diagonal(DECODERS, [1, 2, 3]))
@pytest.mark.sample(3)
def test_fpdt(ranks, family, size):
    ranks.run(size, check_family, family, Plan(mesh=Mesh(sequence=size), zero=size, fpdt=FPDT(chunk=5)), KINDS)


@pytest.mark.parametrize(("family", "size"), diagonal(DECODERS, [2, 3]))
@pytest.mark.sample(3)
def test_ulysses(ranks, family, size):
    ranks.run(size, check_family, family, Plan(mesh=Mesh(sequence=size), zero=3), KINDS[:3])


@pytest.mark.parametrize(("family", "degree"), diagonal(DECODERS | OTHERS, [2, 3, 4]))
@pytest.mark.sample(4)
def test_tensor_parallelism(ranks, family, degree):
    ranks.run(degree, check_family, family, Plan(mesh=Mesh(tensor=degree), zero=degree - 1), ("plain", "right"))


@pytest.mark.parametrize("family", slow_except(DECODERS, "llama", "gemma2", "mixtral"))
@pytest.mark.sample(1)
def test_sequence_split(ranks, family):
    ranks.run(3, check_family, family, Plan(mesh=Mesh(tensor=3), sequence_split=True), ("packed", "left"))


COMPOSED = [
    Plan(mesh=Mesh(data=2, sequence=2, tensor=2), zero=3, fpdt=FPDT(chunk=6)),
    Plan(mesh=Mesh(replica=2, sequence=2, tensor=2), zero=2, sequence_split=True, fpdt=FPDT(chunk=7, recompute=True)),
    Plan(mesh=Mesh(replica=2, data=2, tensor=2), zero=1, checkpointing=True, offload=Offload(optimizer="cpu")),
    Plan(mesh=Mesh(sequence=8), zero=3, checkpointing=True, offload=Offload(optimizer="disk", parameters="disk")),
]


@pytest.mark.parametrize("family", slow_except(["gpt2", "qwen3"], "qwen3"))
@pytest.mark.parametrize("plan", slow_except(COMPOSED, COMPOSED[1]))
@pytest.mark.slow
def test_composed_meshes(ranks, family, plan):
    ranks.run(8, check_family, family, plan, KINDS[:3], rows=4)
