import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from equishard.errors import EquishardError
from equishard.kernels.loss import linear_cross_entropy, tile_tokens
from tests.kernels.support import Target, close

EXACT = Target("cpu", torch.float64)
HEADS = [{}, {"scale": 0.3}, {"scale": 1.7, "softcap": 2.5}]


def problem(target, tokens, vocab):
    torch.manual_seed(0)
    labels = torch.randint(vocab, (tokens,))
    labels[:1], labels[2::3] = vocab - 1, -100
    tensors = target.randn(tokens, 12), target.randn(vocab, 12) / 3, target.randn(vocab)
    return *tensors, labels.to(target.device), target.randn(tokens)


def ours(hidden, weight, bias, labels, token_weights, **settings):
    """Losses and the three gradients. The accumulators start at 1, so overwriting them shows."""
    wide = torch.promote_types(weight.dtype, torch.float32)
    grad_weight, grad_bias = torch.ones_like(weight, dtype=wide), torch.ones_like(bias, dtype=wide)
    sums = {"token_weights": token_weights, "grad_weight": grad_weight, "grad_bias": grad_bias}
    return *linear_cross_entropy(hidden, weight, bias, labels, **sums, **settings), grad_weight, grad_bias


def reference(hidden, weight, bias, labels, token_weights, scale=1.0, softcap=None):
    inputs = [x.detach().requires_grad_() for x in (hidden, weight, bias)]
    logits = F.linear(*inputs) * scale
    losses = F.cross_entropy(softcap * torch.tanh(logits / softcap) if softcap else logits, labels, reduction="none")
    grad_hidden, grad_weight, grad_bias = torch.autograd.grad(losses, inputs, token_weights)
    return losses, grad_hidden, grad_weight + 1, grad_bias + 1


@pytest.mark.parametrize("tokens", [0, 1, 37])
@pytest.mark.parametrize("head", HEADS)
def test_reference_equals_autograd(tokens, head):
    inputs = problem(EXACT, tokens, 101)
    close(ours(*inputs, **head), reference(*inputs, **head))


def test_without_token_weights_or_bias_there_are_only_losses():
    hidden, weight, _, labels, _ = problem(EXACT, 20, 11)
    with torch.autocast("cpu"):
        result = linear_cross_entropy(hidden.float(), weight.float(), None, labels)
    close(result, (F.cross_entropy(hidden @ weight.T, labels, reduction="none").float(), None), 1e-6)


@pytest.mark.parametrize(("vocab", "shards"), [(101, 3), (2, 3)])
def test_vocabulary_shards_add_up(vocab, shards):
    hidden, weight, bias, labels, token_weights = inputs = problem(EXACT, 37, vocab)
    barrier, slots = threading.Barrier(shards, timeout=30), [None] * shards

    def shard(rank):
        def gather(stats):
            slots[rank] = stats
            barrier.wait()
            stacked = torch.stack(slots)
            barrier.wait()
            return stacked

        rows = slice(vocab * rank // shards, vocab * (rank + 1) // shards)
        settings = {"vocab_start": rows.start, "vocab_size": vocab, "gather": gather, **HEADS[2]}
        return ours(hidden, weight[rows], bias[rows], labels, token_weights, **settings)

    with ThreadPoolExecutor(shards) as pool:
        losses, grad_hidden, grad_weight, grad_bias = zip(*pool.map(shard, range(shards)), strict=True)
    assert all(torch.equal(each, losses[0]) for each in losses)
    close((losses[0], sum(grad_hidden), torch.cat(grad_weight), torch.cat(grad_bias)), reference(*inputs, **HEADS[2]))


def test_no_tensor_holds_over_a_quarter_of_the_logits():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    inputs = problem(EXACT, 200, 101)
    with Watch():
        ours(*inputs, **HEADS[2])
    assert max(sizes) == 50 * 101
    assert tile_tokens(2**20, 128256, torch.bfloat16, torch.device("cuda")) == 1024


def test_a_label_past_the_vocabulary_is_named():
    hidden, weight, bias, labels, _ = problem(EXACT, 5, 11)
    with pytest.raises(EquishardError, match=r"Label 11 .* vocabulary of 11"):
        linear_cross_entropy(hidden, weight, bias, labels + 1)


@pytest.mark.parametrize(("tokens", "vocab", "head"), [(18, 101, HEADS[2]), (4, 8300, HEADS[1]), (1, 1, HEADS[0])])
def test_kernels_equal_reference(target, tokens, vocab, head):
    inputs = problem(target, tokens, vocab)
    target.close(ours(*inputs, **head), ours(*inputs, **head, fused=False))


def test_kernels_equal_reference_on_a_shard(target):
    hidden, weight, bias, labels, token_weights = problem(target, 9, 90)
    labels[:2], labels[3:5] = labels.new_tensor([29, 30]), labels.new_tensor([59, 60])
    other = target.randn(2, 9).float()
    other[1, (labels >= 30) & (labels < 60)] = -torch.inf
    inputs = hidden, weight[30:60], bias[30:60], labels, token_weights
    settings = {"vocab_start": 30, "vocab_size": 90, "gather": lambda stats: torch.stack([other, stats])}
    target.close(ours(*inputs, **settings), ours(*inputs, **settings, fused=False))


def with_summary(hidden, weight, bias, labels, token_weights, **settings):
    """The summary, and the gradients of the losses and entropies, both weighted."""
    summary = hidden.new_empty(4, len(hidden), dtype=torch.promote_types(hidden.dtype, torch.float32))
    linear_cross_entropy(hidden, weight, bias, labels, summary=summary, **settings)
    terms = torch.stack([token_weights.flip(0).to(summary.dtype), summary[0]], 1)
    return *summary[:, labels >= 0], *ours(hidden, weight, bias, labels, token_weights, entropy_terms=terms, **settings)


def test_the_summary_and_the_entropys_gradient_equal_autograd():
    hidden, weight, bias, labels, token_weights = inputs = problem(EXACT, 37, 11)
    weight[3], bias[3], labels[:2] = weight[5], bias[5], torch.tensor([3, 5])  # a tie goes to the first
    leaves = [x.detach().requires_grad_() for x in (hidden, weight, bias)]
    logits, real = 2.5 * torch.tanh(F.linear(*leaves) * 1.7 / 2.5), labels >= 0
    entropy = torch.distributions.Categorical(logits=logits).entropy()
    losses = F.cross_entropy(logits, labels, reduction="none")
    grads = torch.autograd.grad(losses @ token_weights + (entropy * real) @ token_weights.flip(0), leaves)
    place = (logits.argsort(dim=1, descending=True, stable=True) == labels[:, None]).double().argmax(1).double()
    summary = (column[real] for column in (entropy, logits.sum(1), logits.softmax(1).square().sum(1), place))
    close(with_summary(*inputs, **HEADS[2]), (*summary, losses, grads[0], grads[1] + 1, grads[2] + 1), 1e-13)


@pytest.mark.parametrize(("tokens", "vocab", "head"), [(7, 101, HEADS[2]), (4, 8300, HEADS[1])])
def test_summary_kernels_equal_reference(target, tokens, vocab, head):
    inputs = problem(target, tokens, vocab)
    got, expected = (list(with_summary(*inputs, **head, fused=fused)) for fused in (True, False))
    assert (got.pop(3) - expected.pop(3)).abs().max() <= vocab // 50  # 16-bit logits tie, or not, by their rounding
    target.close(got, expected)
