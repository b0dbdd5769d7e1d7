"""Sharded parameters as user code sees them."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn

from equishard import EquishardError, Mesh, Plan
from equishard.backends import torch as backend
from tests.torch.support import (
    DECODERS,
    Net,
    assert_same,
    build,
    compare,
    make_batch,
    net,
    net_batches,
    plain_gradients,
    plain_loss,
    square_loss,
    with_lora,
)


def no_shards_escape(plan, lora, folder):
    model = backend.shard(with_lora(build("llama")) if lora else build("llama"), plan)
    for action in (model.state_dict, lambda: model.save_pretrained(folder)):
        with pytest.raises(EquishardError, match="export"):
            action()


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("plan", [Plan(zero=3), Plan(mesh=Mesh(tensor=2))])
def test_state_dict_names_export(ranks, plan, lora, tmp_path):
    ranks.run(2, no_shards_escape, plan, lora, tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


def reads():
    plain = net()
    model = backend.shard(copy.deepcopy(plain), Plan(zero=3))
    weight = model.blocks[1][0].weight
    assert weight.shape == (11, 7) and torch.equal(weight.detach(), plain.blocks[1][0].weight)
    assert model.to("cpu") is model and "blocks.1.0.weight" in repr(weight)
    with pytest.raises(EquishardError, match="precision"):
        model.float()
    assert_same(copy.deepcopy(model).state_dict(), plain.state_dict(), 0)
    with pytest.raises(EquishardError, match="already sharded"):
        backend.shard(model, Plan())
    split = backend.shard(build("gpt2"), Plan(mesh=Mesh(tensor=2)))
    ones = torch.ones(20, dtype=torch.float64)
    assert torch.equal(F.linear(ones, split.lm_head.weight), build("gpt2").lm_head(ones))


def test_reads_work_and_conversions_name_the_remedy(ranks):
    ranks.run(2, reads)


def resident_edits():
    plain = net(dtype=torch.float32)
    model = backend.shard(copy.deepcopy(plain), Plan(zero=1, precision="bf16"))
    optimizer = backend.optimizer(model, torch.optim.SGD, lr=0.0)
    for target in (plain, model):
        target.first.weight.data[2] = 3
        nn.init.zeros_(target.last.bias)
        target.last.bias.data += 1
        target.last.bias.data = target.last.bias.data * 2
    square_loss(model, net_batches()[0]).backward()
    optimizer.step()
    assert_same(backend.full_state_dict(model), plain.state_dict(), 0)


def test_edits_of_resident_16_bit_weights_reach_the_master(ranks):
    ranks.run(2, resident_edits)


def gathered_edits(plan):
    plain = build("gpt2", torch.float32)
    model = backend.shard(copy.deepcopy(plain), plan)
    with backend.gathered(model):
        assert_same(model.state_dict(), copy.deepcopy(plain).bfloat16().state_dict(), 0)
        model.lm_head.weight[99] = 2 + dist.get_rank()
    plain.lm_head.weight.data[99] = 2
    assert_same(backend.full_state_dict(model), plain.state_dict(), 0)


@pytest.mark.parametrize(("tensor", "zero"), [(1, 1), (1, 3), (2, 3)])
def test_gathered_writes_edits_back_and_keeps_the_master(ranks, tensor, zero):
    ranks.run(4, gathered_edits, Plan(mesh=Mesh(tensor=tensor), zero=zero, precision="bf16"))


def train_generate_train(plan):
    plain = with_lora(build("llama"))
    model = compare(plain, plan, [make_batch()], 1e-5)
    before, prompt = backend.full_state_dict(model), torch.tensor([[3, 4, 5 + dist.get_rank()]])
    options = {"input_ids": prompt, "max_new_tokens": 3 + dist.get_rank(), "do_sample": False}
    traffic, adapter_calls = backend.traffic(model), []
    layer = next(m for m in model.modules() if isinstance(m, peft.tuners.lora.Linear))
    with layer.lora_A["default"].register_forward_hook(lambda *_: adapter_calls.append(1)), backend.gathered(model):
        traffic.reset()
        assert torch.equal(model.generate(**options), plain.generate(**options))
        assert not traffic.calls and not adapter_calls
    assert_same(backend.full_state_dict(model), before, 0)
    batch = make_batch(seed=5)
    model(**backend.local_batch(model, batch)).loss.backward()
    plain_loss(plain, batch).backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-5)


@pytest.mark.parametrize("mesh", [Mesh(), Mesh(tensor=2), Mesh(sequence=2)])
@pytest.mark.sample(1)
def test_train_generate_train_with_lora_fused(ranks, mesh):
    ranks.run(2, train_generate_train, Plan(mesh=mesh, zero=3))


def from_meta(family, plan):
    torch.manual_seed(dist.get_rank())
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(family, **DECODERS[family])
        model = transformers.AutoModelForCausalLM.from_config(config)
    backend.shard(model, plan)
    return backend.full_state_dict(model), model(**backend.local_batch(model, make_batch(4))).loss.item()


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
@pytest.mark.sample(1)
def test_meta_initialisation_does_not_depend_on_the_mesh(ranks, family):
    alone, loss = ranks.run(1, from_meta, family, Plan())[0]
    weights, other_loss = ranks.run(4, from_meta, family, Plan(mesh=Mesh(tensor=2), zero=3))[3]
    assert_same(weights, alone, 0)
    plain = build(family, torch.float32)
    plain.load_state_dict(alone)
    assert loss == pytest.approx(other_loss, rel=1e-5) == plain_loss(plain, make_batch(4)).item()
    assert all(0.005 < w.std() < 0.03 for w in alone.values() if w.ndim == 2)


def test_a_meta_parameter_that_nothing_initialises_is_named():
    with torch.device("meta"):
        model = Net()
        model.gain = nn.Parameter(torch.ones(3))
    with pytest.raises(EquishardError, match=r"gain.*reset_parameters"):
        backend.shard(model, Plan())


def test_changes_after_sharding_are_refused():
    model = net()
    model.last.requires_grad_(False)
    backend.shard(model, Plan())
    model.first.register_forward_hook(lambda *_: model.last.weight.requires_grad_() is None or None)
    with pytest.raises(EquishardError, match=r"last\.weight got a gradient before"):
        square_loss(model, net_batches()[0]).backward()
    model.extra = nn.Linear(2, 2)
    with pytest.raises(EquishardError, match=r"extra\.weight was added after"):
        backend.optimizer(model, torch.optim.SGD, lr=1)
