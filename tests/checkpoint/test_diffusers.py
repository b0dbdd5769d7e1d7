"""diffusers' folders, read and written."""

import json

import pytest
import torch

from equishard import FPDT, EquishardError, Mesh, Plan
from equishard.backends import torch as backend
from equishard.research.families.diffusion import batch_of, settings_of, tiny_transformer
from tests.sampling import slow
from tests.torch.support import assert_same

diffusers = pytest.importorskip("diffusers")

WAN = "WanTransformer3DModel"


def read_train_and_write(name, folder):
    model = backend.from_pretrained(
        folder, Plan(mesh=Mesh(sequence=2), zero=3, fpdt=FPDT(chunk=8)), subfolder="transformer"
    )
    plain = getattr(diffusers, name).from_pretrained(folder, subfolder="transformer")
    assert type(model) is type(plain) and not model.training
    optimizers = backend.optimizer(model, torch.optim.SGD, lr=0.1), torch.optim.SGD(plain.parameters(), lr=0.1)
    for one, optimizer in zip((model, plain), optimizers, strict=True):
        one(**batch_of(name), **settings_of(name)).sample.square().mean().backward()
        optimizer.step()
    backend.save(folder / "checkpoint", model, optimizers[0])
    backend.export(folder / "out", model, file_size=10_000)
    assert_same(getattr(diffusers, name).from_pretrained(folder / "out").state_dict(), plain.state_dict(), 1e-5)
    again = backend.shard(tiny_transformer(name), Plan(zero=1))
    backend.load(folder / "checkpoint", again)
    backend.export(folder / "out", again, dtype="bf16")
    assert {file.name for file in (folder / "out").iterdir()} == {"config.json", "diffusion_pytorch_model.safetensors"}
    assert_same(backend.full_state_dict(backend.from_pretrained(folder / "out", Plan())), plain.state_dict(), 1e-2)


@pytest.mark.parametrize(
    ("name", "options"),
    [(WAN, {"max_shard_size": "10KB"}), slow("SD3Transformer2DModel", {}), slow(WAN, {"safe_serialization": False})],
    ids=str,
)
def test_a_folder_is_read_trained_and_written(ranks, tmp_path, name, options):
    tiny_transformer(name).save_pretrained(tmp_path / "transformer", **options)
    ranks.run(2, read_train_and_write, name, tmp_path)


def test_folders_that_are_not_whole(tmp_path):
    folder = tmp_path / "transformer"
    tiny_transformer(WAN).save_pretrained(folder)
    (tmp_path / "model_index.json").write_text("{}")
    with pytest.raises(EquishardError, match='subfolder="transformer"'):
        backend.from_pretrained(tmp_path, Plan())
    with pytest.raises(EquishardError, match=r"unet in .* has no config\.json"):
        backend.from_pretrained(tmp_path, Plan(), subfolder="unet")
    config = json.loads((folder / "config.json").read_text())
    for change, why in (({"_class_name": "Unknown"}, "has no model 'Unknown'"), ({"num_layers": 3}, r"blocks\.2")):
        (folder / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(EquishardError, match=why):
            backend.from_pretrained(folder, Plan())
    (folder / "diffusion_pytorch_model.safetensors").unlink()
    with pytest.warns(UserWarning, match="random weights"):
        assert len(backend.from_pretrained(folder, Plan()).blocks) == 3
