"""Tensor parallelism beyond the families' gradients: rules, refusals, traffic, dropout and generation."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

from equishard import FPDT, EquishardError, Mesh, Plan
from equishard.backends import torch as backend
from tests.torch.support import (
    build,
    check_family,
    compare,
    compare_net,
    held_elements,
    make_batch,
    net,
    net_batches,
    piecewise,
    with_lora,
)


def split(degree, **options):
    return Plan(mesh=Mesh(tensor=degree), **options)


@pytest.mark.slow
def test_t5_with_12_heads_on_8_ranks(ranks):
    ranks.run(8, check_family, "t5", split(8), num_heads=12, feed_forward_proj="gated-gelu")


@pytest.mark.parametrize(("heads", "key_value", "degree"), [(4, 2, 4), (9, 3, 2), (6, 1, 4)])
@pytest.mark.parametrize("family", ["qwen3", "phi3"])
@pytest.mark.sample(2)
def test_copied_and_cut_kv_groups(ranks, family, heads, key_value, degree):
    changes = {"num_attention_heads": heads, "num_key_value_heads": key_value, "hidden_size": 4 * heads}
    ranks.run(degree, check_family, family, split(degree), ("plain", "left"), **changes)


def default_experts():
    compare(build("mixtral", torch.float32, intermediate_size=32), split(3), [make_batch()], 1e-5)
    balanced = build("mixtral", torch.float32, intermediate_size=32, output_router_logits=True)
    compare(balanced, split(3), [make_batch()], 1e-5, loss_of=lambda model, batch: model(**batch).loss)


def test_grouped_experts_and_the_balancing_loss(ranks):
    ranks.run(3, default_experts)


class Pairs(nn.Module):
    def forward(self, x):
        return x.unflatten(1, (-1, 2)).flatten(1)


def own_rules():
    rules = {"blocks.*.0": "column", "blocks.*.2": "row"}
    model = compare_net(net(), split(3, zero=1, tensor_rules=rules))
    assert model.blocks[0][0].weight.shape == (11, 7)
    assert held_elements(model.blocks[0][0]) == len(range(dist.get_rank(), 11, 3)) * 8
    mixing = net()
    mixing.blocks[1][1] = nn.Softmax(-1)
    backend.shard(mixing, split(3, tensor_rules=rules))
    for _ in range(2):
        with pytest.raises(EquishardError, match=r"blocks\.1\.2 \(Linear\) gives another result"):
            mixing(**net_batches()[0])
    rigid = net()
    rigid.blocks[0][1] = Pairs()  # fits 4 features, but not 3
    rigid.blocks[0][0], rigid.blocks[0][2] = nn.Linear(7, 10).double(), nn.Linear(10, 7).double()
    with pytest.raises(EquishardError, match=r"\(Pairs\) fails on its slice"):
        backend.shard(rigid, split(3, tensor_rules=rules))(**net_batches()[0])
    gained = net()
    gained.blocks[2][1] = nn.PReLU().double()
    with pytest.raises(EquishardError, match=r"blocks\.2\.1\.weight gets another gradient"):
        backend.shard(copy.deepcopy(gained), split(3, tensor_rules=rules))(**net_batches()[0])
    compare_net(gained, split(3, tensor_rules=rules | {"blocks.2.1": "partial"}))


def test_rules_for_a_users_modules_are_checked_on_the_first_call(ranks):
    ranks.run(3, own_rules)


def refusals():
    for model, rules, why in (
        (with_lora(build("qwen3"), use_dora=True), None, "magnitude"),
        (net(), None, "tensor_rules"),
        (net(), {"blocs.*": "row"}, "matches no module"),
    ):
        with pytest.raises(EquishardError, match=why):
            backend.shard(model, split(2, tensor_rules=rules))
    for model, rules, why in (
        (build("qwen3", num_attention_heads=1, num_key_value_heads=1), None, "only 1 heads"),
        (build("qwen3"), {"k_norm": "replicate"}, "k_norm.weight gets another gradient"),
    ):
        described = backend.describe(compare(model, split(2, tensor_rules=rules), [make_batch()], 1e-5))
        assert "Qwen3Attention whole" in described and why in described


def test_what_cannot_be_split_is_named_on_every_rank(ranks):
    ranks.run(4, refusals)


def collectives_per_layer(family, **options):
    counts = []
    for layers in (1, 3):
        model = backend.shard(
            build(family, **{"n_layer" if family == "gpt2" else "num_hidden_layers": layers}), split(2, **options)
        )
        traffic = backend.traffic(model)
        loss = model(**make_batch(tokens=16)).loss
        forward = traffic.calls.copy()
        loss.backward()
        counts.append((forward, traffic.calls - forward))
    return [{name: n / 2 for (name, _), n in (deep - shallow).items()} for shallow, deep in zip(*counts, strict=True)]


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt", "phi3", "bert"])
@pytest.mark.sample(2)
def test_two_all_reduces_forward_and_two_backward(ranks, family):
    assert ranks.run(2, collectives_per_layer, family)[0] == [{"all_reduce": 2}] * 2


def test_the_sequence_split_gathers_and_scatters_instead(ranks):
    forward, backward = ranks.run(2, collectives_per_layer, "llama", sequence_split=True)[0]
    assert forward == {"all_gather": 2, "reduce_scatter": 2}
    assert backward == forward | {"all_reduce": 4}  # the small gradients of two norms and two row biases


def dropout_masks():
    torch.manual_seed(dist.get_rank())
    model = backend.shard(build("t5", dropout_rate=0.5, d_ff=64, feed_forward_proj="gated-gelu"), split(2))
    layer, masks = model.encoder.block[1].layer[1], []
    for dropout in (layer.DenseReluDense.dropout, layer.dropout):
        dropout.register_forward_hook(piecewise(lambda _, given, kept: masks.append(kept == 0)))
    model(**make_batch())
    return masks


def test_replicated_activations_share_a_mask_and_split_ones_do_not(ranks):
    (inner, outer), (other_inner, other_outer) = ranks.run(2, dropout_masks)
    assert torch.equal(outer, other_outer) and 0.4 < outer.float().mean() < 0.6
    assert 0.4 < (inner == other_inner).float().mean() < 0.6


def generate(family, plan):
    plain = build(family, **({"num_key_value_heads": 3} if family == "llama" else {})).eval()
    model, prompt = backend.shard(copy.deepcopy(plain), plan), make_batch(tokens=6)["input_ids"].clamp(min=3)
    for beams in (1, 2):
        options = {"max_new_tokens": 5, "do_sample": False, "num_beams": beams}
        assert torch.equal(model.generate(prompt, **options), plain.generate(prompt, **options))
    sampled = [(torch.manual_seed(3), m.generate(prompt, max_new_tokens=8, do_sample=True))[1] for m in (model, plain)]
    assert torch.equal(*sampled)
    torch.manual_seed(dist.get_rank())
    return [model.generate(prompt, max_new_tokens=8, do_sample=True).tolist() for _ in range(2)]


@pytest.mark.parametrize(
    ("family", "plan"),
    [
        *((family, split(2, zero=3)) for family in ("llama", "gpt2", "t5", "gemma3_text")),
        ("phi3", split(2, sequence_split=True, fpdt=FPDT(chunk=4))),
        ("opt", Plan(mesh=Mesh(sequence=2), zero=3)),
    ],
)
@pytest.mark.sample(2)
def test_generation(ranks, family, plan):
    first, second = ranks.run(2, generate, family, plan)
    assert first == second and first[0] != first[1]


def real_tokens(name, degree):
    kind = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(name, dtype=torch.float32)
    whole = sum(p.nbytes for p in model.parameters())
    if degree > 1:
        backend.shard(model, split(degree))
    prompt = transformers.AutoTokenizer.from_pretrained(name)(
        "translate English to German: The house is", return_tensors="pt"
    )
    tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False)
    return tokens.tolist(), backend.memory(model).parameters / whole if degree > 1 else 1


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2", "google-t5/t5-small"])
def test_real_models_generate_the_same_tokens(ranks, name):
    ((alone, _),) = ranks.run(1, real_tokens, name, 1)
    for degree in (2, 3):
        for tokens, share in ranks.run(degree, real_tokens, name, degree):
            assert tokens == alone
            assert "Smol" not in name or share < {2: 0.53, 3: 0.36}[degree]
