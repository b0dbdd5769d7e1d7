"""Tiny decoders, their batches, and what transformers makes of them in float64."""

import copy

import numpy as np
import torch
import transformers

import equishard as es
from equishard.backends import jax as backend
from equishard.backends.jax.decoder.config import read_config


def config(model_type="llama", **changes):
    return {
        "model_type": model_type,
        "vocab_size": 23,
        "hidden_size": 12,
        "intermediate_size": 11,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 4,
    } | changes


def gpt2(**changes):
    sizes = {"vocab_size": 23, "n_embd": 20, "n_head": 5, "n_layer": 2, "n_inner": 11, "n_positions": 17}
    return {"model_type": "gpt2", "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0} | sizes | changes


def plan(replica=1, data=1, sequence=1, tensor=1, chunk=None, *, pipeline=1, expert=1, **settings):
    mesh = es.Mesh(replica=replica, data=data, sequence=sequence, tensor=tensor, pipeline=pipeline, expert=expert)
    return es.Plan(mesh=mesh, **({"fpdt": es.FPDT(chunk=chunk)} if chunk else {}) | settings)


def weights(source, seed=0, dtype=np.float64):
    rng, shapes = np.random.default_rng(seed), read_config(source).shapes()
    return {
        name: rng.normal("norm" in name or ".ln_" in name, 0.3, shape).astype(dtype) for name, shape in shapes.items()
    }


def sharded(source, layout, seed=0, dtype=np.float64, **options):
    return backend.shard(backend.Decoder(source, weights(source, seed, dtype)), layout, **options)


def batch(kind="plain", rows=4, tokens=17, seed=0):
    """Row 0 has no labels, and row 1 ends on the last word of the vocabulary."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(0, 23, (rows, tokens))
    labels = np.where(rng.random(ids.shape) < 0.2, -100, ids)
    labels[0], labels[1, -1] = -100, 22
    found = {"input_ids": ids, "labels": labels}
    if kind in ("packed", "both"):
        starts = np.where(rng.random(ids.shape) < 0.2, np.arange(tokens), 0)
        found["position_ids"] = np.arange(tokens) - np.maximum.accumulate(starts, 1)
    if kind in ("padded", "both"):
        found["attention_mask"] = mask = (rng.random(ids.shape) < 0.9).astype(np.int64)
        mask[1, :7], mask[-1, -5:] = 0, 0
    return found


class Float64(torch.overrides.TorchFunctionMode):
    """Turns transformers' casts to float32 into casts to float64."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widen(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(widen, args), **{key: widen(value) for key, value in (kwargs or {}).items()})


class Reference:
    def __init__(self, source, values):
        with Float64():
            settings = transformers.AutoConfig.for_model(**copy.deepcopy(source))
            # Only transformers' eager attention applies a soft cap.
            options = {"attn_implementation": "eager"} if source["model_type"] == "gemma2" else {}
            if "num_experts_per_tok" in source:  # the default, grouped products, takes no float64
                options["experts_implementation"] = "eager"
            self.model = transformers.AutoModelForCausalLM.from_config(
                settings, dtype=torch.float64, **options
            ).double()
        assert set(values) == set(dict(self.model.named_parameters()))
        self.model.load_state_dict({name: torch.tensor(value) for name, value in values.items()}, strict=False)

    def __call__(self, **inputs):
        with Float64():
            return self.model(**{key: torch.tensor(value) for key, value in inputs.items()}, use_cache=False)

    def backward(self, inputs):
        loss = self(**inputs).loss
        loss.backward()
        return loss.item()

    def gradients(self):
        return {name: p.grad.numpy().copy() for name, p in self.model.named_parameters() if p.requires_grad}

    def weights(self):
        return {name: value.numpy() for name, value in self.model.state_dict().items()}


def assert_close(got, expected, tolerance=1e-10):
    if not isinstance(expected, dict):
        got, expected = {"": got}, {"": expected}
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        assert np.shape(got[name]) == np.shape(value), name
        np.testing.assert_allclose(got[name], value, rtol=0, atol=tolerance, equal_nan=False, err_msg=name)
