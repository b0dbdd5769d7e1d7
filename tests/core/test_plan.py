import subprocess
import sys

import pytest

from equishard import FPDT, EquishardError, Mesh, Offload, Plan
from equishard.layout import split_heads
from equishard.rules import find_styles

RICH = Plan(
    mesh=Mesh(replica=2, sequence=3),
    zero=3,
    precision="bf16",
    offload=Offload(optimizer="disk", path="fast"),
    fpdt=FPDT(chunk=7, recompute=False),
    tensor_rules={"a.*.up": "column"},
)


@pytest.mark.parametrize("record", [Plan(), RICH, Plan(fpdt=FPDT()), RICH.mesh, RICH.offload])
def test_round_trips(record):
    kind = type(record)
    assert kind.from_json(record.to_json()) == kind.from_toml(record.to_toml()) == record
    assert hash(kind.from_dict(record.to_dict())) == hash(record)


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: Mesh(tensor=0), "Mesh.tensor"),
        (lambda: Mesh(data=2.0), "Mesh.data"),
        (lambda: Plan(zero=4), "Plan.zero"),
        (lambda: Plan(zero=True), "Plan.zero"),
        (lambda: Plan(precision="bfloat16"), "'bf16'"),
        (lambda: Plan(fpdt=True), "equishard.FPDT"),
        (lambda: Plan(mesh=None), "equishard.Mesh"),
        (lambda: Plan(offload=Offload(parameters="cpu")), "zero=3"),
        (lambda: Plan(tensor_rules={"up": "colum"}), "Did you mean 'column'"),
        (lambda: Plan.from_toml("[mesh]\ntensors = 2"), "Did you mean 'tensor'"),
        (lambda: Plan.from_json("{"), "not valid JSON"),
        (lambda: Plan.from_json("[" * 100_000), "not valid JSON"),
        (lambda: Mesh(tensor=2).resolve(3), "a multiple of 2"),
    ],
)
def test_mistakes_are_named(make, why):
    with pytest.raises(EquishardError, match=why):
        make()


def test_tensor_varies_fastest():
    mesh = Mesh(replica=2, tensor=2).resolve(8)
    assert mesh.data == 2
    assert mesh.groups(["tensor"])[:2] == [[0, 1], [2, 3]]
    assert mesh.group(5, ["data", "sequence"]) == [5, 7] and mesh.group(5, ["replica"]) == [1, 5]


@pytest.mark.parametrize(("query", "key_value"), [(9, 3), (28, 7), (6, 1), (5, 5)])
@pytest.mark.parametrize("ranks", [1, 2, 4, 7])
def test_each_query_head_keeps_its_kv_head(query, key_value, ranks):
    read = []
    for own in split_heads(query, key_value, ranks):
        read += [own.key_value[own.expand[i * len(own.expand) // len(own.query)]] for i in range(len(own.query))]
    assert read == [head // (query // key_value) for head in range(query)]


def test_styles_come_from_rules_then_structure_then_the_models_plan():
    linears = ["b.fc1", "b.fc2", "b.other"]
    found = find_styles(["", "b", *linears], linears, {"*.fc1": "rowwise", "other": "colwise"}, {"fc2": "replicate"})
    assert found == {"b.fc1": "column", "b.fc2": "replicate", "b.other": "column"}


def test_the_core_imports_no_framework():
    code = """
import importlib, pathlib, sys, equishard
root = pathlib.Path(equishard.__file__).parent
core = [d for d in root.iterdir() if not d.is_symlink() and d.name not in ("integrations", "interop")]
for path in [*root.glob("*.py"), *(p for d in core for p in d.glob("*.py"))]:
    if not path.stem.startswith("__"):
        importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
sys.exit(" ".join({"torch", "jax", "transformers"} & set(sys.modules)) or 0)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
