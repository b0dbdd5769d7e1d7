import json
import subprocess
import sys
import time
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from equishard import EquishardError
from equishard.checkpoint import Contents, Lazy, ModelInfo, Shard, Share, commit, export_folder, read_pretrained
from equishard.checkpoint.lazy import in_memory
from equishard.cli import main
from equishard.layout import Box, split

ARRAYS = {name: np.random.default_rng(i).normal(size=(7, 3)).astype(np.float32) for i, name in enumerate("abc")}


def contents(**fields):
    fields.setdefault("model", ModelInfo({"model_type": "toy", "dtype": "bfloat16"}))
    return Contents({name: in_memory(array) for name, array in ARRAYS.items()}, **fields)


def save_filled(path, count, shape, ranks=2):
    """Tensor i is all i. No tensor is ever in memory."""
    records = []
    for rank, rows in enumerate(split(shape[0], ranks)):
        box, dtype = Box.whole(shape).along(0, rows.start, len(rows)), np.dtype("float32")
        pieces = [Lazy(box.shape, dtype, lambda _, out, i=i: out.fill(i)) for i in range(count)]
        weights = {f"w{i}": Share(shape, dtype, [(box, piece)]) for i, piece in enumerate(pieces)}
        records.append(Shard(rank, Contents(weights)).write(path))
    commit(path, records)
    return path


def test_split_files_have_an_index_and_replace_an_earlier_export(tmp_path):
    export_folder(tmp_path, contents())
    export_folder(tmp_path, contents(), file_size=2 * 7 * 3 * 4)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert sorted(file.name for file in tmp_path.glob("*.safetensors")) == sorted(set(index["weight_map"].values()))
    assert len(list(tmp_path.iterdir())) == 4 and index["metadata"]["total_size"] == 3 * 7 * 3 * 4
    found = read_pretrained(tmp_path)
    assert found.model.config["dtype"] == "float32"
    for name, array in ARRAYS.items():
        assert np.array_equal(load_file(tmp_path / index["weight_map"][name])[name], array)
        assert np.array_equal(found.weights[name].read(Box((2, 1), (3, 2))), array[2:5, 1:])


def test_the_dtype_applies_to_weights_and_not_to_buffers(tmp_path):
    buffers = {"count": in_memory(np.array(2**40)), "mean": in_memory(ARRAYS["a"])}
    export_folder(tmp_path, contents(buffers=buffers), dtype="bf16")
    found = {name: tensor.read() for name, tensor in read_pretrained(tmp_path).weights.items()}
    assert found["a"].tobytes() == ARRAYS["a"].astype(ml_dtypes.bfloat16).tobytes()
    assert found["count"] == 2**40 and np.array_equal(found["mean"], ARRAYS["a"])


def test_fp16_overflow_is_refused_and_the_earlier_export_stays(tmp_path):
    export_folder(tmp_path, contents())
    with pytest.raises(EquishardError, match="big has values too large for fp16"):
        export_folder(tmp_path, Contents({"big": in_memory(np.float32([1e6]))}), dtype="fp16")
    assert load_file(tmp_path / "model.safetensors").keys() == ARRAYS.keys() and len(list(tmp_path.iterdir())) == 2


def test_a_tie_is_stored_once_if_the_loader_restores_it(tmp_path):
    info = ModelInfo({"model_type": "toy"}, tied=["head"])
    export_folder(tmp_path, contents(aliases={"head": "a", "custom": "b"}, model=info))
    assert load_file(tmp_path / "model.safetensors").keys() == {*ARRAYS, "custom"}


def test_the_tokenizer_comes_from_the_source(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    export_folder(tmp_path / "out", contents(model=ModelInfo(source=str(tmp_path))))
    assert (tmp_path / "out/tokenizer.json").read_text() == "{}"
    with pytest.warns(UserWarning, match="no tokenizer"):
        export_folder(tmp_path / "other", contents(model=ModelInfo(source=str(tmp_path / "moved"))))


def test_a_broken_hugging_face_folder_is_named(tmp_path):
    export_folder(tmp_path, contents(), file_size=1)
    first, second, third = sorted(tmp_path.glob("*.safetensors"))
    for damage, message in [
        (lambda: third.write_bytes(third.read_bytes()[:-3]), f"{third.name} is truncated"),
        (lambda: save_file(ARRAYS, second), "a is doubled"),
        (first.unlink, f"{first.name} is missing"),
        ((tmp_path / "model.safetensors.index.json").unlink, "nor an index"),
        ((tmp_path / "config.json").unlink, "no config.json"),
    ]:
        damage()
        with pytest.raises(EquishardError, match=message):
            read_pretrained(tmp_path)


def test_export_and_column_reads_hold_less_than_one_tensor(tmp_path):
    save_filled(tmp_path / "c", 2, (4096, 2048))
    tracemalloc.start()
    try:
        assert main(["export", str(tmp_path / "c"), str(tmp_path / "out")]) == 0
        (tmp_path / "out/config.json").write_text("{}")
        column = read_pretrained(tmp_path / "out").weights["w1"].read(Box((0, 5), (4096, 2)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (column == 1).all() and peak < 4096 * 2048 * 4 / 2


def export_in_a_process(path):
    code = "import sys, equishard.cli as c; assert not c.main(sys.argv[1:]); print(open('/proc/self/status').read())"
    start = time.perf_counter()
    status = subprocess.check_output([sys.executable, "-c", code, "export", path, path / "out"], text=True)
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024, time.perf_counter() - start


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_2_gb_export_takes_the_memory_of_a_tiny_one(tmp_path):
    figures = {
        (count, shape): export_in_a_process(save_filled(tmp_path / f"{count}-{shape[0]}", count, shape))
        for count, shape in [(1, (2, 2)), (32, (4096, 4096)), (2000, (64, 64)), (20000, (64, 64))]
    }
    for case, (peak, seconds) in figures.items():
        print(case, f"{peak / 2**20:.0f} MiB, {seconds:.2f} s")
    assert figures[32, (4096, 4096)][0] - figures[1, (2, 2)][0] < 4096 * 4096 * 4
    (tmp_path / "32-4096/out/config.json").write_text("{}")
    assert (read_pretrained(tmp_path / "32-4096/out").weights["w31"].read() == 31).all()
