"""Tiny models, awkward batches, and the comparison of a sharded run with the plain one."""

import copy

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from equishard.backends import torch as backend
from equishard.backends.torch.hf.causal_lm import splits_tokens
from equishard.backends.torch.zero.parameter import sharded_param

_LLAMA = {
    "vocab_size": 101,
    "hidden_size": 20,
    "intermediate_size": 23,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ALTERNATING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_GPT = {"vocab_size": 101, "bos_token_id": 1, "eos_token_id": 2}
DECODERS = {
    "llama": _LLAMA | {"hidden_size": 18, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": _LLAMA | {"sliding_window": 5},
    "qwen2": _LLAMA | _ALTERNATING | {"use_sliding_window": True},
    "qwen3": _LLAMA,
    "gemma2": _LLAMA
    | _ALTERNATING
    | {"hidden_size": 18, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 3},
    "gemma3_text": _LLAMA | _ALTERNATING | {"hidden_size": 18, "query_pre_attn_scalar": 3},
    "phi3": _LLAMA | {"hidden_size": 24, "sliding_window": 7},
    "gpt2": _GPT
    | {
        "n_embd": 20,
        "n_head": 5,
        "n_layer": 2,
        "n_inner": 23,
        "n_positions": 64,
        "attn_pdrop": 0.0,
        "resid_pdrop": 0.0,
        "embd_pdrop": 0.0,
    },
    "opt": _GPT
    | {
        "hidden_size": 20,
        "num_attention_heads": 5,
        "num_hidden_layers": 2,
        "ffn_dim": 23,
        "word_embed_proj_dim": 12,
        "max_position_embeddings": 64,
        "dropout": 0.0,
    },
    "mixtral": _LLAMA | {"num_local_experts": 3, "num_experts_per_tok": 2},
}
OTHERS = {
    "t5": {
        "vocab_size": 101,
        "d_model": 20,
        "d_kv": 4,
        "d_ff": 23,
        "num_layers": 2,
        "num_heads": 6,
        "dropout_rate": 0.0,
        "decoder_start_token_id": 0,
    },
    "bert": {
        "vocab_size": 101,
        "hidden_size": 20,
        "num_attention_heads": 5,
        "num_hidden_layers": 2,
        "intermediate_size": 23,
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
    },
}


def randomise(model, seed=0):
    """No zero biases and no unit norms: they hide faults."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for p in model.parameters():
            noise = torch.randn(p.shape, generator=generator)
            p.copy_(0.25 * noise if p.ndim > 1 else 0.5 + 0.2 * noise)
    return model


def dense_attention(q, k, v, allowed, scale=None, softcap=None):
    """[batch, tokens, heads, dim], by the definition. A query that sees no key gives zeros."""
    k, v = (t.repeat_interleave(q.shape[2] // k.shape[2], 2) for t in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    weights = scores.masked_fill(~allowed, torch.finfo(q.dtype).min).softmax(-1) * allowed
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


def _capped_attention(module, q, k, v, mask, scaling, softcap, **_):
    """sdpa has no soft cap, and in float64 transformers' eager attention gives NaN for a fully masked row."""
    allowed = (
        torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril(k.shape[2] - q.shape[2])
        if mask is None
        else mask
    )
    return dense_attention(*(t.transpose(1, 2) for t in (q, k, v)), allowed, scaling, softcap), None


class Net(nn.Module):
    """No transformers in it: odd sizes, three blocks, and parameters outside them."""

    def __init__(self, width=7, depth=3):
        super().__init__()
        self.first = nn.Linear(5, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width + 4), nn.Tanh(), nn.Linear(width + 4, width)) for _ in range(depth)
        )
        self.last = nn.Linear(width, 3)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        return self.last(x)


def net(kind=Net, *args, dtype=torch.float64):
    return randomise(kind(*args).to(dtype))


def net_batches(rows=6, steps=3, shape=(5,), dtype=torch.float64):
    generator = torch.Generator().manual_seed(1)
    return [{"x": torch.randn(rows, *shape, generator=generator, dtype=dtype)} for _ in range(steps)]


def square_loss(model, batch):
    return model(**batch).square().mean()


def compare_net(plain, plan, batches=None, loss=square_loss, tolerance=1e-10, **options):
    return compare(plain, plan, batches or net_batches(), tolerance, loss_of=loss, sharded_loss=loss, **options)


def build(family, dtype=torch.float64, **changes):
    config = transformers.AutoConfig.for_model(family, **((DECODERS | OTHERS).get(family, _LLAMA) | changes))
    auto = {"t5": transformers.AutoModelForSeq2SeqLM, "bert": transformers.AutoModelForMaskedLM}
    options = {"experts_implementation": "eager"} if family == "mixtral" and dtype == torch.float64 else {}
    if family == "gemma2":
        transformers.AttentionInterface.register("capped", _capped_attention)
        transformers.AttentionMaskInterface.register("capped", transformers.masking_utils.sdpa_mask)
        options["attn_implementation"] = "capped"
    model = auto.get(family, transformers.AutoModelForCausalLM).from_config(config, **options)
    return randomise(model.to(dtype)).train()


def copy_for(plain, plan):
    """A registered attention runs whole. Where tokens are split, Gemma 2 gets transformers' own of the same formula."""
    twin = copy.deepcopy(plain)
    if getattr(getattr(twin, "config", None), "_attn_implementation", None) == "capped" and splits_tokens(plan):
        twin.config._attn_implementation = "eager"
    return twin


def with_lora(model, targets="all-linear", **options):
    import peft

    config = peft.LoraConfig(r=3, target_modules=targets, task_type="CAUSAL_LM", **options)
    return randomise(peft.get_peft_model(model, config))


def make_batch(rows=2, tokens=17, kind="plain", seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(0, 101, (rows, tokens), generator=generator)
    ids[0, 1] = 100
    labels = ids.masked_fill(torch.rand(ids.shape, generator=generator) < 0.2, -100)
    batch, index = {"input_ids": ids, "labels": labels}, torch.arange(tokens).expand(rows, -1)
    cut = torch.randint(2, tokens - 2, (rows, 1), generator=generator)
    if kind == "packed":
        batch["position_ids"] = torch.where(index >= cut, index - cut, index)
    elif kind != "plain":
        mask = {"left": index >= cut, "right": index < cut, "holes": (index != cut) & (index != cut + 1)}[kind]
        batch["attention_mask"] = mask.long()
        labels[~(mask & mask.roll(1, 1))] = -100
    return batch


def plain_loss(model, batch, count=None):
    """transformers' own loss is fp32, so take it from the logits."""
    if model.config.model_type in OTHERS:
        return model(**batch).loss
    logits = model(**{k: v for k, v in batch.items() if k != "labels"}, use_cache=False).logits
    targets = batch["labels"][:, 1:]
    total = F.cross_entropy(logits[:, :-1].flatten(0, 1), targets.flatten(), reduction="sum")
    return total / (count or (targets != -100).sum())


def plain_gradients(model):
    return {name: p.grad.to_dense().clone() for name, p in model.named_parameters() if p.grad is not None}


def assert_same(got, expected, tolerance):
    assert list(got) == list(expected)
    for name in expected:
        torch.testing.assert_close(
            got[name],
            expected[name],
            rtol=tolerance,
            atol=tolerance,
            check_dtype=False,
            msg=lambda m, name=name: f"{name}: {m}",
        )


def compare(
    plain,
    plan,
    batches,
    tolerance,
    cls=torch.optim.SGD,
    clip=0.5,
    loss_of=plain_loss,
    sharded_loss=None,
    groups=None,
    **settings,
):
    """On this rank: a step for each batch, plain and sharded. Loss, gradients, norm and weights must agree."""
    settings = {"lr": 0.1} | settings
    groups = groups or (lambda model: [p for p in model.parameters() if p.requires_grad])
    model = backend.shard(copy_for(plain, plan), plan)
    ours, theirs = backend.optimizer(model, cls, groups(model), clip, **settings), cls(groups(plain), **settings)
    for batch in batches:
        expected = loss_of(plain, batch)
        expected.backward()
        local = backend.local_batch(model, batch)
        loss = sharded_loss(model, local) if sharded_loss else model(**local).loss
        loss.backward()
        if sharded_loss is None:
            torch.testing.assert_close(loss, expected, rtol=tolerance, atol=tolerance)
        assert_same(backend.full_gradients(model), plain_gradients(plain), tolerance)
        for p in plain.parameters():
            if p.grad is not None:
                p.grad = p.grad.to_dense()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), clip or torch.inf)
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(ours.grad_norm, norm, rtol=tolerance, atol=tolerance)
    assert_same(backend.full_state_dict(model), plain.state_dict(), tolerance)
    return model


def tolerance_of(family):
    """GPT-2, OPT and BERT have no float32 casts; the others compute norms and RoPE in float32."""
    return 1e-10 if family in ("gpt2", "opt", "bert") else 1e-5


def check_family(family, plan, kinds=("plain",), rows=2, tokens=17, **changes):
    batches = [make_batch(rows, tokens, kind, seed) for seed, kind in enumerate(kinds)]
    compare(build(family, **changes), plan, batches, tolerance_of(family))


def held_elements(module):
    """The size of this rank's slices of its parameters, before ZeRO shards them."""
    return sum(p.numel() if sharded_param(p) is None else sharded_param(p).size for p in module.parameters())


def piecewise(hook):
    hook.piecewise = True
    return hook
