"""The optimizers of a check.

Each divides by a gradient's size plus `eps`. A gradient that is zero in theory, as a key bias's is, comes out as
rounding noise, and the usual `eps` would blow that up into a step. So `eps` is large here, on every side alike.
"""

from typing import Any

from torch import nn, optim

OPTIMIZERS: dict[str, tuple[type[optim.Optimizer], dict[str, Any]]] = {
    "sgd": (optim.SGD, {"lr": 0.03, "momentum": 0.9, "weight_decay": 0.01}),
    "adamw": (optim.AdamW, {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}),
    "adagrad": (optim.Adagrad, {"lr": 0.01, "eps": 0.0, "initial_accumulator_value": 1e-4}),
    "adafactor": (optim.Adafactor, {"lr": 0.01, "eps": (1e-3, 1e-3), "weight_decay": 0.1}),
    "muon": (optim.Muon, {"lr": 0.01, "eps": 0.1}),
}
WHOLE_TENSOR = ("adafactor", "muon")
IN_JAX = ("sgd", "adamw", "adagrad")


def assign(model: nn.Module, name: str) -> list[tuple[type[optim.Optimizer], list[nn.Parameter], dict[str, Any]]]:
    """Each optimizer's class, parameters and settings. Muon takes only matrices, and leaves the rest to AdamW."""
    shares: dict[str, list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            shares.setdefault("adamw" if name == "muon" and parameter.ndim != 2 else name, []).append(parameter)
    return [(OPTIMIZERS[key][0], parameters, OPTIMIZERS[key][1]) for key, parameters in shares.items()]
