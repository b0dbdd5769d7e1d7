import copy
import functools
import weakref
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama import modeling_llama

from equishard.backends.torch.hf import kernels as fused
from equishard.backends.torch.hf import rotation
from equishard.backends.torch.hf.kernels import apply_kernels
from equishard.backends.torch.utils.patches import Patches
from tests.kernels.support import close

CPU = torch.device("cpu")
FAMILIES = {
    "llama": ({"mlp_bias": True}, {"RMSNorm": 5, "SwiGLU": 2, "RoPE": 2, "residual add": 2}),
    "qwen3": ({}, {"RMSNorm": 9, "SwiGLU": 2, "RoPE": 2, "residual add": 2}),
    "gemma2": ({}, {"RMSNorm": 9, "GeGLU": 2, "RoPE": 2, "residual add": 2}),
    "gemma3_text": ({}, {"RMSNorm": 13, "GeGLU": 2, "RoPE": 2, "residual add": 2}),
    "phi3": ({"partial_rotary_factor": 0.5}, {"RMSNorm": 5, "SwiGLU": 2, "RoPE": 2, "residual add": 2}),
    "cohere": ({}, {"SwiGLU": 2}),  # Its norm subtracts the mean, and its rotation pairs neighbours.
    "gpt2": ({}, {}),
}


def build(family):
    sizes = {"hidden_size": 32, "intermediate_size": 44, "head_dim": 8, "num_hidden_layers": 2, "vocab_size": 50}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(family, **sizes, **tokens, **heads, **FAMILIES[family][0])
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model


def results(model):
    ids = torch.randint(50, (2, 13), generator=torch.Generator().manual_seed(0)).to(model.device)
    output = model(input_ids=ids, labels=ids)
    return output.logits, *torch.autograd.grad(output.loss, list(model.parameters()))


@pytest.fixture
def calls(monkeypatch):
    counts = Counter()

    def counted(function, *args, **kwargs):
        counts[function.__name__] += 1
        return function(*args, **kwargs)

    for home, name in ((fused, "rms_norm"), (fused, "add_and_rms_norm"), (fused, "glu"), (rotation, "rope")):
        monkeypatch.setattr(home, name, functools.partial(counted, getattr(home, name)))
    return counts


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_keeps_its_logits_and_gradients(family, calls):
    model, patches, kinds = build(family).double(), Patches(), Counter(FAMILIES[family][1])
    expected, state = results(model), torch.get_rng_state()
    assert apply_kernels(model, patches, CPU) == kinds
    assert torch.equal(state, torch.get_rng_state())
    calls.clear()
    close(results(model), expected, 1e-5)
    with_add = 2 * kinds["residual add"]
    activations = 2 * (kinds["SwiGLU"] + kinds["GeGLU"])  # backward computes each again
    norms = {"rms_norm": kinds["RMSNorm"] - with_add, "add_and_rms_norm": with_add}
    assert calls == Counter(**norms, glu=activations, rope=2 * kinds["RoPE"])
    calls.clear()
    patches.undo()
    close(results(model), expected, 0)
    assert not calls


def test_other_instances_are_untouched(calls):
    model, other, stock = build("llama"), build("llama"), modeling_llama.apply_rotary_pos_emb
    apply_kernels(model, Patches(), CPU)
    calls.clear()
    results(other)
    assert not calls
    assert modeling_llama.apply_rotary_pos_emb is stock
    assert "forward" not in vars(other.model.layers[0].self_attn)


def test_weights_and_linears_are_read_at_the_call():
    with torch.device("meta"), torch.no_grad():
        model = build("llama")
        assert apply_kernels(model, Patches(), CPU) == FAMILIES["llama"][1]
    model, plain = copy.deepcopy(model).to_empty(device="cpu"), build("llama")
    model.load_state_dict(plain.state_dict(), assign=True)
    model.model.rotary_emb = plain.model.rotary_emb
    for name, shape in (("gate_proj", (32, 5)), ("up_proj", (32, 5)), ("down_proj", (5, 32))):
        narrow = nn.Linear(*shape)
        for each in (model, plain):
            setattr(each.model.layers[0].mlp, name, narrow)
    close(results(model), results(plain), 1e-5)


def test_learned_tables_go_to_the_stock_rotation(calls):
    attention = build("llama").model.layers[0].self_attn
    x, tables = torch.randn(1, 5, 32), torch.randn(2, 1, 5, 8, requires_grad=True)
    expected = torch.autograd.grad(attention(x, position_embeddings=tuple(tables))[0].sum(), tables)
    assert apply_kernels(attention, Patches(), CPU) == {"RoPE": 1}
    calls.clear()
    close(torch.autograd.grad(attention(x, position_embeddings=tuple(tables))[0].sum(), tables), expected, 0)
    assert not calls


class Norm(modeling_llama.LlamaRMSNorm):
    def __init__(self, formula):
        super().__init__(16)
        self.formula = formula

    def forward(self, x):
        return self.formula(self, x, super().forward)


class MLP(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.c, self.b, self.a, self.formula = nn.Linear(4, 6), nn.Linear(6, 4), nn.Linear(4, 6), formula

    def forward(self, x):
        return self.b(self.formula(self, self.a(x), self.c(x)))


def test_the_same_function_is_found_under_any_names():
    norm, mlp = Norm(lambda self, x, norm: norm(x)), MLP(lambda self, gate, up: up * gate * gate.sigmoid())
    x = torch.randn(3, 4)
    expected = mlp(x)
    assert apply_kernels(nn.ModuleList([norm, mlp]), Patches(), CPU) == {"RMSNorm": 1, "SwiGLU": 1}
    close(mlp(x=x), expected, 1e-6)


LOOK_ALIKES = {
    "centred": Norm(lambda self, x, norm: norm(x - x.mean(-1, keepdim=True))),
    "another epsilon": Norm(lambda self, x, norm: norm(x * 2)),
    "another gradient": Norm(lambda self, x, norm: norm(x.detach()) + (x - x.detach())),
    "another dtype": Norm(lambda self, x, norm: norm(x).float()),
    "exact GELU": MLP(lambda self, gate, up: F.gelu(gate) * up),
    "clamped": MLP(lambda self, gate, up: F.silu(gate.clamp(max=100)) * up),
    "rare dropout": MLP(lambda self, gate, up: F.silu(gate) * up * (torch.rand(()) > 1e-9)),
    "scaled in evaluation": MLP(lambda self, gate, up: F.silu(gate) * up * (1 if self.training else 0.9)),
    "reads a weight": MLP(lambda self, gate, up: F.silu(gate) * up.to(self.b.weight.dtype)),
    "a tuple": Norm(lambda self, x, norm: (norm(x),)),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_left_alone(name):
    real = Norm(lambda self, x, norm: norm(x)), MLP(lambda self, gate, up: F.silu(gate) * up)
    state = torch.get_rng_state()
    assert apply_kernels(nn.ModuleList([*real, LOOK_ALIKES[name]]), Patches(), CPU) == {"RMSNorm": 1, "SwiGLU": 1}
    assert "forward" not in vars(LOOK_ALIKES[name])
    assert torch.equal(state, torch.get_rng_state())


def test_a_hook_or_a_forward_of_the_users_is_kept():
    model, seen = build("llama"), []
    model.model.layers[1].mlp.act_fn.register_forward_hook(lambda *args: seen.append("hook"))
    model.model.norm.forward = lambda x: seen.append("forward") or x * model.model.norm.weight
    assert apply_kernels(model, Patches(), CPU) == {"RMSNorm": 4, "SwiGLU": 1, "RoPE": 2, "residual add": 2}
    results(model)
    assert seen == ["hook", "forward"]


@pytest.mark.parametrize("way", ["hook", "wrapper", "new module"])
def test_code_added_to_a_norm_later_sees_a_tensor(way):
    plain, model, seen = build("llama"), build("llama"), []
    apply_kernels(model, Patches(), CPU)
    for one in (plain, model):
        block = one.model.layers[0]
        norm = block.post_attention_layernorm
        if way == "hook":
            norm.register_forward_pre_hook(lambda _, args: seen.append(args[0].detach().clone()))
        elif way == "wrapper":
            norm.forward = lambda x, inner=norm.forward: seen.append(x.detach().clone()) or inner(x * 2)
        else:
            block.post_attention_layernorm = nn.Sequential(nn.Tanh(), norm)
    close(results(model), results(plain), 1e-5)
    assert len(seen) == 2 * (way != "new module")


def test_the_half_rotation_is_not_computed_and_the_activation_not_saved():
    model, saved = build("llama"), []
    apply_kernels(model, Patches(), CPU)
    down = model.model.layers[0].mlp.down_proj
    down.register_forward_pre_hook(lambda _, args: saved.append(weakref.ref(args[0].untyped_storage())))
    with torch.profiler.profile() as profile:
        loss = model(input_ids=torch.arange(9)[None]).logits.sum()
    assert "aten::neg" not in {event.name for event in profile.events()}
    assert saved[0]() is None
    with torch.no_grad():
        down.weight.mul_(2)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_is_as_close_to_fp32_as_the_stock_model(family):
    model = build(family).cuda().bfloat16()
    exact = torch.cat([x.flatten() for x in results(copy.deepcopy(model).float())[1:]])

    def error():
        return (torch.cat([x.flatten() for x in results(model)[1:]]) - exact).norm()

    stock = error()
    assert apply_kernels(model, Patches(), torch.device("cuda")) == FAMILIES[family][1]
    assert error() <= 1.5 * stock
