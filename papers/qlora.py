"""python -m equishard.papers.qlora"""

import copy
import math
import sys
from typing import NamedTuple

import numpy as np
import torch

from equishard import Plan
from equishard.backends import torch as backend
from equishard.checkpoint.quantized import code_values
from equishard.papers.claims import Study, listed, near, run
from equishard.papers.measure import llama
from equishard.quantization import BITSANDBYTES_BLOCK
from equishard.research.equivalence import quantized

RANKS = (1, 2, 4)


class Result(NamedTuple):
    """The bits that a rank holds for each quantised weight, and the relative error of the adapters' gradients."""

    bits: float
    error: float


def one_backward(hidden: int) -> Result:
    """Under ZeRO-3, beside a plain model that holds the decoded weights."""
    import peft
    import transformers

    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**llama(hidden)))
    plain = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    stored = quantized.draw(plain, "nf4", seed=0)
    model = backend.shard(quantized.pack(copy.deepcopy(plain), stored), Plan(zero=3))
    ids = torch.randint(256, (4, 32))
    backend.forward_backward(model, {"input_ids": ids, "labels": ids})
    plain(input_ids=ids, labels=ids).loss.backward()
    ours, theirs = backend.full_gradients(model), {n: p.grad for n, p in plain.named_parameters() if p.grad is not None}
    error = max(((ours[name].cpu() - grad).norm() / grad.norm()).item() for name, grad in theirs.items())
    weights = sum(math.prod(one.packing.shape) for one in stored.values())
    others = 4 * (sum(p.numel() for p in plain.parameters()) - weights) / torch.distributed.get_world_size()
    return Result(8 * (backend.memory(model).parameters - others) / weights, error)


def rounding_error(values: np.ndarray) -> float:
    """Of normal weights, scaled in blocks and rounded to the nearest of `values`."""
    blocks = np.random.default_rng(0).normal(size=(2048, BITSANDBYTES_BLOCK, 1))
    decoded = abs(blocks).max(1, keepdims=True) * values / abs(values).max()
    return float(np.sqrt(np.mean(abs(blocks - decoded).min(-1) ** 2)))


def reproduce(study: Study) -> None:
    """QLoRA (arXiv 2305.14314)"""
    memory, rounding = study.panels(2)
    results = [study.ranks.run(ranks, one_backward, 1024 if study.large else 128)[0] for ranks in RANKS]
    bits = [result.bits for result in results]
    study.measured("Bits for each NF4 weight, in blocks of 64", "4.5", f"{bits[0]:.3f}", near(bits[:1], [4.5]))
    study.not_reproduced(
        "The same with double quantisation", "4.127", "we read such weights, and keep their scales decoded"
    )
    error = max(result.error for result in results)
    text = "The adapters' gradients, against those through the decoded weights"
    study.measured(text, "equal", f"differ by {error:.0e}", error < 1e-4)
    text = f"Our own check: bits on a rank under ZeRO-3, N = {listed(RANKS, 0)}"
    study.measured(text, "-", listed(bits), near(bits, [4.5 / ranks for ranks in RANKS], 0.02))

    tables = {name.upper(): np.unique(code_values(name)) for name in ("nf4", "fp4")} | {"Int4": np.arange(-7.0, 8)}
    errors = [rounding_error(values) for values in tables.values()]
    text = "Rounding error of normal weights: NF4 / FP4 / Int4"
    study.measured(text, "least for NF4", listed(errors, 3), errors[0] < min(errors[1:]))
    study.not_reproduced("A 65B model is fine-tuned on one GPU", "48 GB", "needs that GPU")

    memory.bar([str(ranks) for ranks in RANKS], bits, width=0.6)
    memory.set(title="NF4 under ZeRO-3 (measured)", xlabel="ranks", ylabel="bits for each weight on a rank")
    rounding.bar(list(tables), errors, width=0.6)
    rounding.set(title="Rounding of normal weights (measured)", ylabel="root mean square error")


if __name__ == "__main__":
    sys.exit(run("qlora", reproduce))
