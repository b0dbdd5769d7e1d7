"""Mixtures of experts in JAX: what the three-way equivalence cases do not reach."""

import numpy as np
import pytest
import torch
import transformers

from equishard import EquishardError, Mesh, Plan
from equishard.backends import jax as backend
from equishard.research.equivalence import Decoder
from equishard.research.equivalence.models import randomise


@pytest.mark.slow
@pytest.mark.parametrize(("family", "zero"), [("mixtral", 0), ("qwen3_moe", 3)])
def test_a_folder_loads_gives_the_plain_loss_and_exports(tmp_path, family, zero):
    plain = Decoder(family=family, experts=5, balancing=0.5).build().float()
    randomise(plain, 0)  # the padding token's zero embedding would tie the experts
    plain.save_pretrained(tmp_path / "model")
    model = backend.from_pretrained(tmp_path / "model", Plan(mesh=Mesh(data=4, expert=2), zero=zero))
    ids = torch.randint(29, (4, 9), generator=torch.Generator().manual_seed(0))
    loss = model(input_ids=ids.numpy(), labels=ids.numpy()).loss
    np.testing.assert_allclose(loss, plain(ids, labels=ids).loss.item(), rtol=1e-5)
    stack = model.weights["model.layers.0.mlp.experts.down_proj"]
    assert {len(shard.data) for shard in stack.addressable_shards} == {2}
    backend.export(tmp_path / "export", model)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    torch.testing.assert_close(exported.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("family", "degree"), [("llama", 1), ("mixtral", 2)])
def test_too_few_experts(family, degree):
    with pytest.raises(EquishardError, match=rf"expert=4 needs.*expert={degree}, pipeline"):
        backend.shard(backend.Decoder(Decoder(family=family).config()), Plan(mesh=Mesh(data=4, expert=4)))
