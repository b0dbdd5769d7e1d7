"""FPDT on a decoder that is none of transformers', with nothing but `sequence/` and the layers under it."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from equishard.backends.torch.comm.world import World
from equishard.backends.torch.sequence.batch import Batch, Reach
from equishard.backends.torch.sequence.chunked import Options
from equishard.backends.torch.sequence.stack import Stack
from equishard.backends.torch.sequence.stack_parts import Settings, Tail
from equishard.backends.torch.sequence.store import Store, Tiers
from equishard.keeping import Keeping


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(6, 18), nn.Linear(6, 6)

    def forward(self, x, attend):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 3)).unbind(2)
        return x + self.out(attend(q, k, v, Reach(), Options(scale=0.5)).flatten(2))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(9, 6), nn.ModuleList(Block() for _ in range(3))

    @property
    def model(self):
        return self

    def before(self, inputs, last_position):
        return self.embedding(inputs["input_ids"]), [None] * len(self.blocks)

    def run_block(self, block, hidden, arguments, step):
        return block(hidden, step.attend)


def whole_attention(q, k, v, window, options):
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=options.scale).transpose(1, 2)


@pytest.mark.parametrize("kept", [Keeping(2), Keeping(2, input_only=2), Keeping(2, input_only=1, everything=1)])
def test_any_chain_of_blocks_runs_in_chunks(kept):
    torch.manual_seed(0)
    decoder, ids, world = Decoder().double(), torch.randint(9, (2, 11)), World.alone()
    hidden = decoder.embedding(ids)
    for block in decoder.blocks:
        hidden = block(hidden, whole_attention)
    expected = torch.autograd.grad(hidden.sin().sum(), list(decoder.parameters()))
    batch, store = Batch({"input_ids": ids}, world, 4, 1, False, True), Store(Tiers(world.device), offload=True)
    pieces, _ = Stack(decoder, batch, Tail(lambda hidden, _: hidden.sin()), store, Settings(kept=kept)).run()
    batch.join(pieces).sum().backward()
    torch.testing.assert_close([p.grad for p in decoder.parameters()], list(expected))
    assert not store.entries


def test_it_imports_no_other_technique():
    code = "import sys; from equishard.backends.torch.sequence import attention, stack; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    layers = {name.split(".")[3] for name in modules if name.startswith("equishard.backends.torch.")}
    assert layers == {"sequence", "checks", "parts", "comm", "utils"} and "transformers" not in modules
