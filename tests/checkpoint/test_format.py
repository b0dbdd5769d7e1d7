import json
import math
import subprocess
import sys
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from equishard import EquishardError
from equishard.checkpoint import Contents, OptimizerState, Shard, Share, commit, lazy, read_checkpoint
from equishard.checkpoint.index import Layout
from equishard.layout import Box, flat_boxes, split

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)
WEIGHT = np.arange(13 * 5, dtype=np.float32).reshape(13, 5)


def share(array, rank, ranks):
    run = split(array.size, ranks)[rank]
    boxes = flat_boxes(array.shape, run.start, run.stop)
    return Share(array.shape, array.dtype, [(box, array[(*box.slices(), ...)]) for box in boxes])


def write(path, array=WEIGHT, ranks=3, **fields):
    contents = [Contents({"w": share(array, rank, ranks)}, rng={rank: rank}, **fields) for rank in range(ranks)]
    return [Shard(rank, own).write(path) for rank, own in enumerate(contents)]


def save(path, *args, **fields):
    commit(path, write(path, *args, **fields))
    return path


def edit_manifest(path, edit):
    manifest = json.loads((path / "manifest.json").read_text())
    edit(manifest)
    (path / "manifest.json").write_text(json.dumps(manifest))


def change_a_weight(file):
    data = bytearray(file.read_bytes())
    data[8 + int.from_bytes(data[:8], "little")] ^= 1
    file.write_bytes(data)


def boxes_of(shape):
    ends = [st.lists(st.integers(0, n), min_size=2, max_size=2, unique=True).map(sorted) for n in shape]
    return st.tuples(*ends).map(lambda ends: Box(tuple(a for a, _ in ends), tuple(b - a for a, b in ends)))


@quick
@given(st.data())
def test_any_box_of_any_tensor_reads_back(tmp_path_factory, data):
    shape = tuple(data.draw(st.lists(st.integers(1, 6), max_size=3)))
    dtype = data.draw(st.sampled_from([np.float64, np.float16, ml_dtypes.bfloat16, np.int64, np.bool_]))
    array = np.arange(math.prod(shape)).reshape(shape).astype(dtype)
    box = data.draw(boxes_of(shape))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazy, "BLOCK", data.draw(st.sampled_from([8, 40, 1 << 20])))
        stored = read_checkpoint(save(tmp_path_factory.mktemp("c"), array, data.draw(st.integers(1, 4)))).weights["w"]
        found, widened = stored.read(box), stored.read(box, np.empty(box.shape))
    assert found.dtype == dtype and np.array_equal(found, array[box.slices()])
    assert np.array_equal(widened, np.float64(array[box.slices()]))


@quick
@given(st.data())
def test_coverage_agrees_with_counting(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 3), max_size=3)))
    cut = data.draw(st.integers(0, math.prod(shape)))
    boxes = [*flat_boxes(shape, 0, cut), *flat_boxes(shape, cut, math.prod(shape))]
    boxes = boxes[data.draw(st.integers(0, 1)) :] + data.draw(st.lists(boxes_of(shape), max_size=1))
    count = np.zeros(shape, int)
    for box in boxes:
        count[box.slices()] += 1
    assert Layout([[0, *box.offset, *box.shape] for box in boxes]).boxes.tile(shape) == (count == 1).all()


def test_positions_come_from_the_manifest_not_from_file_order(tmp_path):
    records = [
        Shard(rank, Contents({"w": share(WEIGHT, (5 * rank + 3) % 12, 12)})).write(tmp_path) for rank in range(12)
    ]
    commit(tmp_path, records)
    assert np.array_equal(read_checkpoint(tmp_path).weights["w"].read(), WEIGHT)
    pieces = [load_file(file) for file in tmp_path.glob("*.safetensors")]
    assert len(pieces) == 12 and sum(a.size for piece in pieces for k, a in piece.items() if "@" in k) == WEIGHT.size


def test_python_data_round_trips_as_strict_json(tmp_path):
    extra = {
        "plain": [None, True, 2**70, 0.1, "é\udcff"],
        "tagged": ((1, (2,)), {3}, b"\0\xff", Counter({3: 2}), {1: "a", (1, 2): "b"}, {"$tuple": 1}, -math.inf),
        "arrays": [np.float32(1.5), np.zeros((0, 3), np.int8), np.arange(6).reshape(2, 3).T],
    }
    saved = read_checkpoint(save(tmp_path, extra=extra))
    assert repr(saved.extra) == repr(extra) and saved.rng == {0: 0, 1: 1, 2: 2}
    json.loads((tmp_path / "manifest.json").read_text(), parse_constant=pytest.fail)


def test_data_that_needs_pickle_is_named(tmp_path):
    loop = []
    loop.append(loop)
    for extra, message in [
        ({"a": [Path()]}, r"extra\['a'\]\[0\] is a \w*Path"),
        (loop, "nests"),
        (np.array([{}]), "dtype"),
    ]:
        with pytest.raises(EquishardError, match=message):
            write(tmp_path, extra=extra)
    assert not list(tmp_path.iterdir())


def test_optimizer_state_merges_over_ranks(tmp_path):
    def contents(rank):
        whole = {"w": {"step": 3}} if rank else {}
        state = OptimizerState(
            "AdamW", [{"betas": (0.9, 0.5), "params": ["w"]}], {"w": {"m": share(-WEIGHT, rank, 2)}}, whole
        )
        return Contents({"w": share(WEIGHT, rank, 2)}, optimizers=[state, OptimizerState("SGD")])

    commit(tmp_path, [Shard(rank, contents(rank)).write(tmp_path) for rank in range(2)])
    adam, sgd = read_checkpoint(tmp_path).optimizers
    assert (adam.groups[0]["betas"], adam.whole, sgd.kind) == ((0.9, 0.5), {"w": {"step": 3}}, "SGD")
    assert np.array_equal(adam.sharded["w"]["m"].read(), -WEIGHT)


def test_saving_over_a_checkpoint_keeps_it_until_the_commit(tmp_path):
    save(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    write(tmp_path, WEIGHT + 1)  # a save that died
    records = write(tmp_path, WEIGHT + 2, ranks=2)
    with pytest.raises(EquishardError, match="each element of model/w once"):
        commit(tmp_path, records[:1])
    assert np.array_equal(read_checkpoint(tmp_path).weights["w"].read(), WEIGHT)
    commit(tmp_path, records)
    assert np.array_equal(read_checkpoint(tmp_path).weights["w"].read(), WEIGHT + 2)
    assert sorted(file.suffix for file in tmp_path.iterdir()) == [".json", ".safetensors", ".safetensors", ".txt"]


def test_another_programs_manifest_is_not_overwritten(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "app"}')
    with pytest.raises(EquishardError, match="another program"):
        save(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "truncated"),
        (lambda file: file.unlink(), "missing"),
        (lambda file: change_a_weight(file), "altered: model/w fails its checksum"),
        (lambda file: file.write_bytes(file.read_bytes()[:-4] + b"1234"), "altered: its index fails its checksum"),
        (lambda file: file.write_bytes(file.read_bytes().replace(b": 1}", b": 7}")), "its index fails its checksum"),
        (lambda file: file.write_bytes(b"\xff" * file.stat().st_size), "damaged"),
    ],
)
def test_a_bad_shard_is_named(tmp_path, damage, message):
    (file,) = save(tmp_path).glob("rank-00001-*")
    damage(file)
    with pytest.raises(EquishardError, match=f"{file.name}.*{message}"):
        read_checkpoint(tmp_path)


def test_ranks_share_out_every_checksum(tmp_path):
    (file,) = save(tmp_path).glob("rank-00002-*")
    change_a_weight(file)
    failures = 0
    for rank in range(4):
        try:
            read_checkpoint(tmp_path, rank=rank, ranks=4)
        except EquishardError:
            failures += 1
    assert failures == 1


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(version=3), "version 3.*Upgrade"),
        (lambda m: m["files"].append(["../other.safetensors", 1, 0]), "points outside"),
        (lambda m: m["layouts"][0][0].__setitem__(0, 3), "points outside"),
        (lambda m: m["layouts"][0].pop(), "each element"),
        (lambda m: m["layouts"][0][0].__setitem__(0, 1), "does not hold"),
        (lambda m: m["layouts"][0][0].pop(), "damaged"),
        (lambda m: m["tensors"]["model/w"].update(dtype="F16"), "does not hold"),
        (lambda m: m.update(weights=3), "damaged"),
        (lambda m: m.pop("extra"), "damaged"),
    ],
)
def test_a_bad_manifest_is_refused(tmp_path, edit, message):
    edit_manifest(save(tmp_path), edit)
    with pytest.raises(EquishardError, match=message):
        read_checkpoint(tmp_path)


def test_a_folder_without_a_checkpoint_says_what_it_is(tmp_path):
    save(tmp_path / "step-1")
    write(tmp_path / "step-2")
    for path, message in [(".", "one of: step-1"), ("step-2", "did not finish"), ("step-3", "not a folder")]:
        with pytest.raises(EquishardError, match=message):
            read_checkpoint(tmp_path / path)


def test_export_imports_neither_torch_nor_jax(tmp_path):
    code = "import sys, equishard.cli as c; c.main(sys.argv[1:]); assert not {'torch', 'jax'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, "export", save(tmp_path / "c"), tmp_path / "out"], check=True)
    assert np.array_equal(load_file(tmp_path / "out/model.safetensors")["w"], WEIGHT)


def test_an_edited_setting_fails_the_manifests_checksum_and_an_edited_layout_does_not(tmp_path):
    edit_manifest(save(tmp_path), lambda manifest: None)
    assert np.array_equal(read_checkpoint(tmp_path).weights["w"].read(), WEIGHT)
    edit_manifest(tmp_path, lambda manifest: manifest.update(extra={"step": 9}))
    with pytest.raises(EquishardError, match=r"manifest\.json was altered"):
        read_checkpoint(tmp_path)


def test_a_rank_opens_only_the_files_that_it_reads_or_verifies(tmp_path, monkeypatch):
    weight = np.arange(64 * 300.0).reshape(64, 300)
    save(tmp_path, weight, ranks=64)
    opened = set()
    monkeypatch.setattr(
        Path, "open", lambda path, *a, real=Path.open, **k: opened.add(path.name) or real(path, *a, **k)
    )
    saved = read_checkpoint(tmp_path, rank=20, ranks=64)
    assert np.array_equal(saved.weights["w"].read(Box((20, 0), (1, 300)))[0], weight[20]) and saved.rng[20] == 20
    assert {name[:10] for name in opened} <= {"manifest.j", "rank-00019", "rank-00020", "rank-00021"}
