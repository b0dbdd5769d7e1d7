"""Train a torch Llama under ZeRO-3 with a loss written in JAX, and check it against the same loss in torch.

torchrun --nproc-per-node 2 examples/jax_loss.py
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

import equishard as es
from equishard import interop
from equishard.backends import torch as backend


@interop.torch_function
@jax.jit
def focal_loss_in_jax(logits: jax.Array, labels: jax.Array) -> jax.Array:
    log_p = jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)
    return -((1 - jnp.exp(log_p)) ** 2 * log_p).mean()


def focal_loss_in_torch(logits: Tensor, labels: Tensor) -> Tensor:
    log_p = logits.log_softmax(-1).gather(-1, labels[..., None])
    return -((1 - log_p.exp()) ** 2 * log_p).mean()


def train(loss_fn: Callable[[Tensor, Tensor], Tensor]) -> tuple[list[float], dict[str, Tensor]]:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
    )
    model = backend.shard(LlamaForCausalLM(config), es.Plan(zero=3))
    optimizer = backend.optimizer(model, torch.optim.SGD, lr=0.3, momentum=0.9)
    rows, losses = (torch.arange(17) + 5 * torch.arange(4)[:, None]) % 64, []
    for _ in range(4):
        ids = backend.local_batch(model, rows)
        loss = loss_fn(model(ids[:, :-1]).logits, ids[:, 1:])  # of all ranks' rows
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, backend.full_state_dict(model)


losses, weights = train(focal_loss_in_jax)
torch.testing.assert_close((losses, weights), train(focal_loss_in_torch), rtol=1e-5, atol=1e-6)
print("losses, the same in JAX and in torch:", losses)
