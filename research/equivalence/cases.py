"""A test case: a few settings that determine the model, the data and the plan of a check."""

import fnmatch
import functools
from dataclasses import dataclass, field

import torch
from torch import nn

from equishard.errors import EquishardError
from equishard.plan import Plan
from equishard.quantization import FORMATS
from equishard.records import check_choice, check_integer
from equishard.research.equivalence import oracle, quantized
from equishard.research.equivalence.exact import remove_casts
from equishard.research.equivalence.head_inputs import batch_for
from equishard.research.equivalence.head_models import Head
from equishard.research.equivalence.models import Decoder, Network, randomise, squared_error
from equishard.research.equivalence.optimizers import OPTIMIZERS
from equishard.research.equivalence.trial import ENTRIES, Batch, Loss, Trial, own_loss
from equishard.research.equivalence.users_code import LOSSES, UsersCode, loss_of_output

MASKS = ("none", "documents", "left", "right", "holes")


@dataclass(frozen=True, kw_only=True)
class Data:
    """Random batches of token ids.

    Args:
        steps: optimizer steps.
        micro_batches: micro-batches per step.
        rows: rows per micro-batch on one rank.
        tokens: tokens per row.
        ignored: the fraction of labels that are −100. It varies from row to row around this value.
        mask: "documents" for packing; "left", "right" or "holes" for padding; or "none".
        missing_rows: how many rows each global micro-batch is short of `rows` for every rank. One row always stays.
    """

    steps: int = 3
    micro_batches: int = 1
    rows: int = 1
    tokens: int = 17
    ignored: float = 0.2
    mask: str = "none"
    missing_rows: int = 0

    def __post_init__(self) -> None:
        for name in ("steps", "micro_batches", "rows", "tokens"):
            check_integer(f"Data.{name}", getattr(self, name), 1)
        check_integer("Data.missing_rows", self.missing_rows, 0)
        check_choice("Data.mask", self.mask, MASKS)

    def global_rows(self, ranks: int) -> int:
        """The rows of a micro-batch over `ranks` ranks."""
        return max(self.rows * ranks - self.missing_rows, 1)

    def draw(
        self, model: nn.Module, vocabulary: int, ranks: int, seed: int, head: str = "causal-lm"
    ) -> list[list[Batch]]:
        """Each step's global micro-batches, for `ranks` ranks that split the rows, and for the model's `head`."""
        generator = torch.Generator().manual_seed(seed)
        eager = getattr(getattr(model, "config", None), "_attn_implementation", None) == "eager"

        def batch() -> Batch:
            text = self._batch(vocabulary, self.global_rows(ranks), eager, generator)
            return text if head == "causal-lm" else batch_for(head, model, text, generator)

        return [[batch() for _ in range(self.micro_batches)] for _ in range(self.steps)]

    def _batch(self, vocabulary: int, rows: int, eager: bool, generator: torch.Generator) -> Batch:
        def uniform(*shape: int) -> torch.Tensor:
            return torch.rand(shape or (rows, self.tokens), generator=generator)

        ids, index = (uniform() * vocabulary).long(), torch.arange(self.tokens).expand(rows, -1)
        ids[-1, -1] = vocabulary - 1
        ignored = uniform() < self.ignored ** (0.25 + 1.5 * uniform(rows, 1))
        batch = {"input_ids": ids}
        if self.mask == "documents":
            batch["position_ids"] = index - torch.where(uniform() < 0.2, index, 0).cummax(1).values
        elif self.mask != "none":
            cut = (uniform(rows, 1) * self.tokens).long()
            mask = {"left": index >= cut, "right": index <= cut, "holes": uniform() < 0.8}[self.mask]
            batch["attention_mask"] = mask.long()
            ignored |= ~mask
            if eager:  # there, a query that sees no key averages all values, even later ones; elsewhere it gives 0
                ignored |= ~mask.roll(1, 1)
        return batch | {"labels": ids.masked_fill(ignored, -100)}


@dataclass(frozen=True, kw_only=True)
class Case:
    """Everything that determines a check. Its `repr` is code that recreates it.

    Args:
        plan: the plan to check. `Mesh.data=None` counts as 1.
        model: the tiny model to train.
        data: the batches to train on.
        code: a loss and a hook of the script's own.
        entry: how the ranks train: "call" for a plain call, "forward_backward", "trainer" for transformers' `Trainer`,
            or "command" for the steps of `equishard train`. None is "forward_backward" where the plan has
            micro-batches, and else "call".
        frozen: `fnmatch` patterns of the parameters that are not trained.
        quantized: "nf4", "fp4", "mxfp4" or "fp8", for the weights of a `Decoder` that this format takes.
        optimizer: "sgd", "adamw", "adagrad", "adafactor", or "muon", which uses AdamW for all but matrices.
        max_grad_norm: the threshold for gradient clipping. None does not clip.
        seed: the seed for the weights and the batches.
    """

    plan: Plan
    model: Decoder | Head | Network = field(default_factory=Decoder)
    data: Data = Data()
    code: UsersCode = field(default_factory=UsersCode)
    entry: str | None = None
    frozen: tuple[str, ...] = ()
    quantized: str | None = None
    optimizer: str = "sgd"
    max_grad_norm: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("Case.optimizer", self.optimizer, tuple(OPTIMIZERS))
        check_choice("Case.quantized", self.quantized, (None, *FORMATS) if isinstance(self.model, Decoder) else (None,))
        if self.plan.precision or self.plan.reduce_dtype:
            raise EquishardError("A case runs in float64. Leave its plan's precision and reduce_dtype at None.")
        if self.code.loss is not None and isinstance(self.model, Head):
            raise EquishardError("A Head trains on its own loss. Leave UsersCode.loss at None.")
        if self.entry is None and self.plan.microbatches and self.data.micro_batches > 1:
            raise EquishardError("Plan.microbatches cuts a step's one batch. Leave Data.micro_batches at 1.")
        check_choice("For this model, data, code and optimizer, Case.entry", self.entry, (None, *self.entries()))

    def entries(self) -> tuple[str, ...]:
        """Those that can train this case."""
        one_batch = self.data.micro_batches == 1
        one_optimizer = self.optimizer != "muon"
        packed_text = isinstance(self.model, Decoder) and self.data.mask in ("none", "documents")
        possible = {
            "forward_backward": one_batch,
            "trainer": one_optimizer,
            "command": one_batch and one_optimizer and packed_text and self.code.loss is None,
        }
        return tuple(entry for entry in ENTRIES if possible.get(entry, True))

    def trial(self) -> Trial:
        with torch.random.fork_rng([]):
            model = self.model.build()
        randomise(model, self.seed)
        for name, parameter in model.named_parameters():
            if any(fnmatch.fnmatchcase(name, pattern) for pattern in self.frozen):
                parameter.requires_grad_(False)
        stored = quantized.draw(model, self.quantized, self.seed) if self.quantized else {}
        head = self.model.kind if isinstance(self.model, Head) else "causal-lm"
        steps = self.data.draw(model, self.model.vocabulary, self.plan.mesh.size("replica", "data"), self.seed, head)
        self.code.add_hook(model)
        loss: Loss | None = own_loss if isinstance(self.model, Head) else None
        default = squared_error if isinstance(self.model, Network) else None
        loss_fn = LOSSES[self.code.loss] if self.code.loss else default
        if loss_fn is not None:
            loss = functools.partial(loss_of_output, loss_fn)
        return exact(Trial(model, steps, loss, self.optimizer, self.max_grad_norm, loss_fn, self.entry, stored))


def exact(trial: Trial) -> Trial:
    """`trial`, with the casts to float32 taken out of its model."""
    remove_casts(trial.model, lambda model: oracle.loss_of(trial, model, trial.steps[0][0], trial.steps[0]))
    return trial
