"""A plan that chooses itself."""

from unittest import mock

import pytest
import torch

from equishard import EquishardError, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.sequence import host_memory
from equishard.cost import Architecture, Hardware, Workload, predict
from equishard.research.bench.scaling import LLAMA_8B
from equishard.research.planning import choose_plan
from equishard.research.simulated_gpu.profiles import GIB
from tests.torch.support import assert_same, build, make_batch, plain_gradients, plain_loss


def trains_with_its_choice():
    plain, model = build("qwen3"), build("qwen3")
    plan = choose_plan(model, 17, 3)
    backend.forward_backward(backend.shard(model, plan), make_batch(3))
    plain_loss(plain, make_batch(3)).backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-5)
    return plan


def test_all_ranks_get_one_plan_and_it_trains(ranks):
    first, second = ranks.run(2, trains_with_its_choice)
    assert first == second and first.mesh.size() == 2


def for_the_8b(folder, tokens):
    return choose_plan(folder, tokens, 1, Plan(precision="bf16"))


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "needs_chunks"), [(2048, False), (2**19, True)])
def test_the_choice_fits_a_gpu(simulated, tmp_path, tokens, needs_chunks):
    import transformers

    config = LLAMA_8B | {"num_hidden_layers": 8, "max_position_embeddings": 2**20}
    transformers.AutoConfig.for_model(**config).save_pretrained(tmp_path)
    (plan,) = simulated("h100", values=False).run(1, for_the_8b, tmp_path, tokens)
    cost = predict(Architecture.from_config(config), plan, Workload(seq_len=tokens), Hardware(memory=80 * GIB))
    assert cost.peak <= 80 * GIB and (plan.fpdt is not None) == needs_chunks


def test_it_says_when_nothing_fits():
    with mock.patch.object(host_memory, "available", lambda: 100), pytest.raises(EquishardError, match="No plan"):
        choose_plan(build("qwen3"), 17, 3)


def test_a_model_without_a_config_is_refused():
    with pytest.raises(EquishardError, match="Linear has none"):
        choose_plan(torch.nn.Linear(2, 2), 8, 1)
