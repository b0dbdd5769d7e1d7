"""Models of every kind that is no stock causal decoder, each with batches of an odd length and a loss."""

import math

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from tests.torch.heads import build_head, shrunk
from tests.torch.support import randomise

WIDTH, HEADS, VOCABULARY = 12, 4, 29


class SelfAttention(nn.Module):
    """As small GPTs write it: one projection, split by the model's width."""

    def __init__(self, by_hand=False):
        super().__init__()
        self.c_attn, self.c_proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.n_head, self.n_embd, self.by_hand = HEADS, WIDTH, by_hand
        self.register_buffer("bias", torch.ones(128, 128).tril()[None, None], persistent=False)

    def forward(self, x):
        rows, tokens, width = x.size()
        q, k, v = self.c_attn(x).split(self.n_embd, dim=2)
        q, k, v = (t.view(rows, tokens, self.n_head, width // self.n_head).transpose(1, 2) for t in (q, k, v))
        if self.by_hand:
            scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
            y = F.softmax(scores.masked_fill(self.bias[:, :, :tokens, :tokens] == 0, -math.inf), dim=-1) @ v
        else:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.c_proj(y.transpose(1, 2).contiguous().view(rows, tokens, width))


class Block(nn.Module):
    def __init__(self, attention=None, mlp=None):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attn = attention or SelfAttention()
        self.mlp = mlp or nn.Sequential(nn.Linear(WIDTH, 25), nn.GELU(), nn.Linear(25, WIDTH))

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    """Learned positions, a tied head, and the loss inside."""

    def __init__(self, block=Block):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(128, WIDTH)
        self.h = nn.ModuleList(block() for _ in range(2))
        self.ln_f, self.lm_head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.lm_head.weight = self.wte.weight

    def forward(self, input_ids, targets=None):
        _, tokens = input_ids.size()
        x = self.wte(input_ids) + self.wpe(torch.arange(tokens, device=input_ids.device))
        for block in self.h:
            x = block(x)
        logits = self.lm_head(self.ln_f(x))
        if targets is None:
            return logits
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * self.weight


class RotaryBlock(nn.Module):
    """As torchtitan writes it: complex rotations, and repeated KV heads."""

    def __init__(self):
        super().__init__()
        self.attention_norm, self.ffn_norm, self.head_dim = Norm(), Norm(), 4
        self.wq, self.wo = nn.Linear(WIDTH, 24, bias=False), nn.Linear(24, WIDTH, bias=False)
        self.wk, self.wv = nn.Linear(WIDTH, 8, bias=False), nn.Linear(WIDTH, 8, bias=False)
        self.w1, self.w3, self.w2 = nn.Linear(WIDTH, 17), nn.Linear(WIDTH, 17), nn.Linear(17, WIDTH)

    def forward(self, x, freqs_cis):
        rows, tokens, _ = x.shape
        h = self.attention_norm(x)
        q, k, v = (layer(h).view(rows, tokens, -1, 4) for layer in (self.wq, self.wk, self.wv))
        turns = freqs_cis[:tokens].view(1, tokens, 1, 2)
        q, k = (
            torch.view_as_real(torch.view_as_complex(t.reshape(*t.shape[:-1], -1, 2)) * turns).flatten(3)
            for t in (q, k)
        )
        k = k[:, :, :, None].expand(-1, -1, -1, 3, -1).reshape(rows, tokens, -1, 4)
        v = v.repeat_interleave(3, 2)
        y = F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), is_causal=True)
        x = x + self.wo(y.transpose(1, 2).reshape(rows, tokens, -1))
        h = self.ffn_norm(x)
        return x + self.w2(F.silu(self.w1(h)) * self.w3(h))


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.tok_embeddings = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(RotaryBlock() for _ in range(2))
        self.norm, self.output = Norm(), nn.Linear(WIDTH, VOCABULARY)
        angles = torch.arange(128.0).double()[:, None] * torch.tensor([1.0, 0.1])
        self.freqs_cis = torch.polar(torch.ones_like(angles), angles)

    def forward(self, input_ids):
        h = self.tok_embeddings(input_ids)
        for layer in self.layers:
            h = layer(h, self.freqs_cis.to(h.device))
        return self.output(self.norm(h))


class Encoder(nn.Module):
    """torch's own layers, with the tokens first, a padding mask, and a mean over the tokens."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, 3)
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 19, dropout=0.0)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, input_ids, attention_mask):
        h = self.encoder(self.embed(input_ids).transpose(0, 1), src_key_padding_mask=attention_mask == 0)
        return self.head(h.mean(0))


def _generator(seed):
    return torch.Generator().manual_seed(seed)


def _ids(rows, tokens, seed):
    return torch.randint(3, VOCABULARY, (rows, tokens), generator=_generator(seed))


def _noise(seed, *shape):
    return torch.randn(*shape, generator=_generator(seed), dtype=torch.float64)


def _padding(rows, tokens):
    return (torch.arange(tokens) < tokens - 3 * torch.arange(rows)[:, None]).long()


def gpt_batch(rows, tokens, seed):
    targets = _ids(rows, tokens, seed + 1).masked_fill(_padding(rows, tokens) == 0, -1)
    return {"input_ids": _ids(rows, tokens, seed), "targets": targets}


def gpt_loss(model, batch):
    return model(**batch)[1]


def shifted_loss(model, batch):
    ids = batch["input_ids"]
    return F.cross_entropy(model(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def own_loss(model, batch):
    return model(**batch).loss


def _text(rows, tokens, seed):
    return {"input_ids": _ids(rows, tokens, seed), "attention_mask": _padding(rows, tokens)}


def _masked(rows, tokens, seed):
    return _text(rows, tokens, seed) | {"labels": _ids(rows, tokens, 9).masked_fill(_ids(rows, tokens, 8) > 12, -100)}


def _classes(rows, tokens, seed):
    return _text(rows, tokens, seed) | {"labels": torch.arange(rows) % 2}


def _translation(rows, tokens, seed):
    labels = _ids(rows, tokens - 6, 9).masked_fill(_padding(rows, tokens - 6) == 0, -100)
    return _text(rows, tokens, seed) | {"labels": labels}


def _side(tokens):
    return math.isqrt(tokens - 1) + 1 | 1


def _vit():
    return hf.ViTForImageClassification(shrunk("vit", image_size=6, patch_size=1))


def _dit():
    import diffusers

    model = diffusers.DiTTransformer2DModel(
        num_attention_heads=3, attention_head_dim=4, in_channels=2, num_layers=2, sample_size=7, patch_size=1
    )
    for module in model.modules():
        if hasattr(module, "dropout_prob"):
            module.dropout_prob = 0
    return model


def _images(rows, tokens, seed):
    steps = torch.arange(rows) * 7 + 1
    return {"hidden_states": _noise(seed, rows, 2, 7, 7), "timestep": steps, "class_labels": steps % 3}


def _wan():
    import diffusers

    sizes = {"num_attention_heads": 3, "attention_head_dim": 12, "in_channels": 2, "out_channels": 2, "text_dim": 5}
    return diffusers.WanTransformer3DModel(
        (1, 1, 1), **sizes, freq_dim=8, ffn_dim=21, num_layers=2, rope_max_seq_len=16
    )


def _videos(rows, tokens, seed):
    video = _noise(seed, rows, 2, tokens // 9 | 1, 3, 3)
    return {"hidden_states": video, "timestep": torch.arange(rows) + 1, "encoder_hidden_states": _noise(1, rows, 3, 5)}


def _flux():
    import diffusers

    sizes = {"attention_head_dim": 8, "num_attention_heads": 3, "joint_attention_dim": 5, "pooled_projection_dim": 4}
    return diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=2, num_single_layers=2, axes_dims_rope=(2, 2, 4), **sizes
    )


def _latents(rows, tokens, seed):
    return {
        "hidden_states": _noise(seed, rows, tokens, 4),
        "encoder_hidden_states": _noise(1, rows, 3, 5),
        "pooled_projections": _noise(2, rows, 4),
        "timestep": torch.arange(rows).double() / 7,
    }


def _flux_loss(model, batch):
    tokens = batch["hidden_states"].shape[1]
    places = torch.arange(3.0 * tokens).view(-1, 3) % 5
    return model(**batch, img_ids=places, txt_ids=torch.zeros(3, 3)).sample.sin().mean()


def _sample_loss(model, batch):
    return model(**batch).sample.sin().mean()


KINDS = {
    "gpt": (GPT, gpt_batch, gpt_loss),
    "by_hand": (lambda: GPT(lambda: Block(SelfAttention(by_hand=True))), gpt_batch, gpt_loss),
    "llama": (Llama, _text, shifted_loss),
    "encoder": (Encoder, _text, lambda model, batch: model(**batch).square().mean()),
    "bert": (lambda: build_head("MaskedLM", "bert"), _masked, own_loss),
    "reward": (lambda: build_head("SequenceClassification", "llama"), _classes, own_loss),
    "bart": (lambda: build_head("Seq2SeqLM", "bart"), _translation, own_loss),
    "t5": (lambda: build_head("Seq2SeqLM", "t5"), _translation, own_loss),
    "vit": (
        _vit,
        lambda rows, _, seed: {"pixel_values": _noise(seed, rows, 3, 6, 6), "labels": torch.arange(rows) % 2},
        own_loss,
    ),
    "dit": (_dit, _images, _sample_loss),
    "wan": (_wan, _videos, _sample_loss),
    "flux": (_flux, _latents, _flux_loss),
}
DIFFUSERS = ("dit", "wan", "flux")
IN_FLOAT32 = ("reward", "t5", *DIFFUSERS)  # somewhere, whatever the model's dtype


def make(kind):
    """The model, `batch(rows, tokens, seed)`, `loss(model, batch)`, and the tolerance."""
    build, batch, loss = KINDS[kind]
    return randomise(build().double()).train(), batch, loss, 2e-5 if kind in IN_FLOAT32 else 1e-9
