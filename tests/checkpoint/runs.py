"""Small models, and training runs that work alike on a plain model and on a sharded one."""

import torch
import transformers
from torch import nn

import equishard as es
from equishard.backends import torch as backend

OPTIMIZERS = {
    "AdamW": {"lr": 0.02, "amsgrad": True},
    "SGD": {"lr": 0.02, "momentum": 0.9},
    "Adagrad": {"lr": 0.02, "eps": 1e-4},
    "NAdam": {"lr": 0.02, "eps": 1e-4},
    "Adafactor": {"lr": 0.02, "eps": (1e-4, 1e-3)},
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 7), nn.Linear(7, 5)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    """Two tied pairs, one of them frozen; buffers; a scalar; an empty and an unused parameter."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.norm, self.drop = nn.Embedding(11, 5), nn.BatchNorm1d(5), nn.Dropout(dropout)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.left, self.right, self.head = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 11)
        self.head.weight, self.right.weight = self.embed.weight, self.left.weight.requires_grad_(False)
        self.gain, self.empty, self.unused = (nn.Parameter(torch.rand(shape) + 1) for shape in ((), (0, 3), (2,)))

    def forward(self, ids):
        x = self.drop(self.norm(self.embed(ids)))
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.right(self.left(x))) * self.gain
        return nn.functional.cross_entropy(logits, (3 * ids + 1) % 11)


def layout(replica=1, data=1, tensor=1, pipeline=1, **settings):
    rules = {"up": "column", "down": "row"} if tensor > 1 else None
    return es.Plan(
        mesh=es.Mesh(replica=replica, data=data, tensor=tensor, pipeline=pipeline), tensor_rules=rules, **settings
    )


class Run:
    """Without a plan, it is the plain model under torch's own optimizer."""

    def __init__(self, plan=None, kind="AdamW", seed=0, dropout=0.0):
        torch.manual_seed(seed)
        self.plan, self.step, model = plan, 0, Net(dropout)
        self.model = model if plan and plan.precision else model.double()
        if plan:
            backend.shard(model, plan)
        named = [
            (name, p) for name, p in model.named_parameters() if p.requires_grad and (p.numel() or kind != "Adafactor")
        ]
        groups = [{"params": [p for name, p in named if name.endswith("bias") == bias]} for bias in (False, True)]
        groups[1]["lr"], cls = 0.005, getattr(torch.optim, kind)
        make = (lambda groups, **settings: backend.optimizer(model, cls, groups, **settings)) if plan else cls
        self.optimizer = make(groups, **OPTIMIZERS[kind])
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 3, 7], 0.7)

    def train(self, steps):
        for _ in range(steps):
            batch = {"ids": torch.randint(11, (12,), generator=torch.Generator().manual_seed(self.step))}
            self.model(**(backend.local_batch(self.model, batch) if self.plan else batch)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
            self.step += 1
        return self

    def save(self, path, **options):
        extra = {"step": self.step, "scheduler": self.scheduler.state_dict()}
        return backend.save(path, self.model, self.optimizer, extra, **options)

    def load(self, path):
        extra = backend.load(path, self.model, self.optimizer)
        self.step = extra["step"]
        self.scheduler.load_state_dict(extra["scheduler"])
        return self

    def state(self):
        return backend.full_state_dict(self.model) if self.plan else self.model.state_dict()


def assert_same(found, expected, tolerance=0.0):
    torch.testing.assert_close(dict(found), dict(expected), rtol=tolerance, atol=tolerance)


_DECODER = {
    **{"vocab_size": 37, "hidden_size": 24, "intermediate_size": 13, "num_hidden_layers": 1, "head_dim": 4},
    **{"num_attention_heads": 6, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3"), _DECODER),
    "mixtral": _DECODER | {"num_local_experts": 3, "intermediate_size": 48},
    "gpt2": {"vocab_size": 37, "n_embd": 24, "n_layer": 1, "n_head": 6, "bos_token_id": 1, "eos_token_id": 2},
    "opt": _DECODER | {"ffn_dim": 13, "word_embed_proj_dim": 10, "do_layer_norm_before": False},
    "t5": {"vocab_size": 37, "d_model": 10, "d_kv": 4, "d_ff": 13, "num_layers": 1, "num_heads": 6}
    | {"decoder_start_token_id": 0},
    "bert": {k: v for k, v in _DECODER.items() if k not in ("head_dim", "num_key_value_heads")},
}


def tiny(family, **changes):
    """Every parameter is random, biases and norms too."""
    config = transformers.AutoConfig.for_model(family, **FAMILIES.get(family, {}) | changes)
    auto = {"t5": "AutoModelForSeq2SeqLM", "bert": "AutoModelForMaskedLM"}.get(family, "AutoModelForCausalLM")
    torch.manual_seed(0)
    model = getattr(transformers, auto).from_config(config).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model
