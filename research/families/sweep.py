"""Compares each family under each plan with its plain model, and writes the outcomes as a table."""

import copy
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from equishard.backends import torch as backend
from equishard.backends.torch.runtime.state import sharded
from equishard.errors import EquishardError
from equishard.mesh import Mesh
from equishard.plan import FPDT, Plan
from equishard.research.families import diffusion
from equishard.research.families.models import VOCABULARY, causal_families, encoder_families, tiny_model
from equishard.research.ranks import RankFailure, Ranks
from equishard.tables import format_table

PLANS = {
    "Tokens": Plan(mesh=Mesh(sequence=2), zero=3, fpdt=FPDT(chunk=8)),
    "Tensors": Plan(mesh=Mesh(tensor=2)),
    "Experts": Plan(mesh=Mesh(data=2, expert=2), zero=3),
    "Stages": Plan(mesh=Mesh(pipeline=2), zero=1),
}
ENCODER, DIFFUSERS = "encoder/", "diffusers/"
TOLERANCE = 1e-3  # of a gradient's norm; many families compute in float32 whatever their dtype


class Outcome(NamedTuple):
    """`verdict` is "split", "partly whole", "refused", "wrong" or "crashed"; for a model without experts, "dense"."""

    verdict: str
    why: str = ""


def all_families() -> list[str]:
    """The causal ones by their `model_type`, and the others behind their kind."""
    encoders = (f"{ENCODER}{family}" for family in encoder_families())
    return [*causal_families(), *encoders, *(f"{DIFFUSERS}{name}" for name in diffusion.MODELS)]


def awkward_batch() -> dict[str, Tensor]:
    """Padding on either side, a prompt without labels, and a length that leaves one token for the last chunk."""
    ids = torch.randint(3, VOCABULARY, (3, 17), generator=torch.Generator().manual_seed(1))
    mask, labels = torch.ones_like(ids), ids.clone()
    mask[1, :3] = mask[2, 13:] = 0
    labels[0, :9] = labels[1, :4] = labels[2, 13:] = -100
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": labels}


def judge_family(family: str, plans: Mapping[str, Plan]) -> dict[str, Outcome] | None:
    """On each rank. None if the shrunk plain model does not run, or does not repeat its own loss."""
    import transformers

    transformers.logging.set_verbosity_error()
    batch = diffusion.batch_of(family.removeprefix(DIFFUSERS)) if family.startswith(DIFFUSERS) else awkward_batch()
    outcomes = dict[str, Outcome]()
    with warnings.catch_warnings(action="ignore"):
        if (reference := _reference(family, batch, balancing=False)) is None:
            return None
        for name, plan in plans.items():
            if plan.mesh.expert == 1:
                outcomes[name] = _judge(plan, batch, *reference)
            elif any("expert" in key or "moe" in key for key, _ in reference[0].named_parameters()):
                outcomes[name] = _judge(plan, batch, *(_reference(family, batch, balancing=True) or reference))
            else:
                outcomes[name] = Outcome("dense")
    return outcomes


def _reference(family: str, batch: dict[str, Tensor], balancing: bool) -> tuple[nn.Module, nn.Module, Tensor] | None:
    """The model as it was built, a copy with its gradients, and its loss."""
    try:
        plain: Any
        if family.startswith(DIFFUSERS):
            plain = diffusion.tiny_transformer(family.removeprefix(DIFFUSERS))
        else:
            plain = tiny_model(family.removeprefix(ENCODER), masked=family.startswith(ENCODER))
        if balancing and hasattr(config := plain.config.get_text_config(), "output_router_logits"):
            config.output_router_logits = True
            for owner in (plain, config):
                vars(owner).update({name: 0.5 for name in vars(owner) if "aux_loss_coef" in name})
        untouched, loss = copy.deepcopy(plain), _loss(plain, batch)
        loss.backward()
        finite = all(p.grad.isfinite().all() for p in plain.parameters() if p.grad is not None)
        return (untouched, plain, loss) if finite and torch.allclose(loss, _loss(plain, batch)) else None
    except Exception:  # configs and models check themselves, each with errors of its own
        return None


def _loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    if "labels" in batch:
        return model(**batch).loss
    return model(**batch, **diffusion.settings_of(type(model).__name__)).sample.square().mean()


def sweep(families: Sequence[str], plans: Mapping[str, Plan] = PLANS) -> Iterator[tuple[str, dict[str, Outcome]]]:
    with Ranks(timeout=300) as ranks:
        for family in families:
            try:
                outcomes = ranks.run(2, judge_family, family, plans)[0]
            except RankFailure as failure:
                outcomes = dict.fromkeys(plans, Outcome("crashed", str(failure).strip().rpartition("\n")[2]))
            if outcomes is not None:
                yield family, outcomes


def markdown(outcomes: Mapping[str, Mapping[str, Outcome]]) -> str:
    def cell(outcome: Outcome) -> str:
        return f"{outcome.verdict}: {outcome.why}".replace("|", "/") if outcome.why else outcome.verdict

    rows = [[f"`{family}`", *map(cell, found.values())] for family, found in outcomes.items()]
    table = format_table(rows, ["`model_type`", *next(iter(outcomes.values()))], markdown=True)
    return re.sub("-{4,}", "---", re.sub(" {2,}", " ", table))


def _judge(plan: Plan, batch: dict[str, Tensor], untouched: nn.Module, plain: nn.Module, expected: Tensor) -> Outcome:
    try:
        model = backend.shard(copy.deepcopy(untouched), plan)
        loss = _loss(model, backend.local_batch(model, batch))
        loss.backward()
    except EquishardError as refusal:
        return Outcome("refused", _reason(str(refusal)))
    got = backend.full_gradients(model)
    wanted = {name: p.grad for name, p in plain.named_parameters() if p.grad is not None}
    floor = 0.01 * max(grad.norm() for grad in wanted.values())
    errors: dict[str, Any] = {"the loss": (loss / expected - 1).abs()}
    errors |= {name: (got.get(name, 0) - grad).norm() / grad.norm().clamp(min=floor) for name, grad in wanted.items()}
    if wrong := [name for name, error in errors.items() if not error < TOLERANCE]:
        return Outcome("wrong", f"{wrong[0]} is off by {errors[wrong[0]]:.1e}")
    state = sharded(model)
    fallbacks = [*state.fallbacks, *(state.calls.tokens.describe() if state.calls.tokens else ())]
    return Outcome("partly whole", "; ".join(map(_reason, fallbacks))) if fallbacks else Outcome("split")


def _reason(message: str) -> str:
    """The first sentence, without the paths of modules, the errors that they raised, and the remedy."""
    sentence = re.split(r"\.(?: [A-Z]|$)", message)[0]
    sentence = re.sub(r"[\w.]+ \((\w+)\)", r"\1", re.sub(r"(?<=chunk|slice|alone) \(.*", "", sentence))
    for noise in (
        r"^\w+'s tokens cannot be split: ",
        r"^This model cannot be split over \d+ tensor ranks: ",
        r"^\w+ cannot be cut into the stages of a pipeline, because its blocks form no chain: ",
        r"^expert=\d+ needs a mixture of experts, and ",
        ", on every sequence rank",
        r"(?<=cannot be checked) \(.*",
        r", \d+% of the parameters",
    ):
        sentence = re.sub(noise, "", sentence)
    return (
        sentence.replace("Every tensor rank holds and runs ", "")
        .replace(" on all tokens at once", " whole")
        .replace(" on all of a rank's tokens at once", " unchunked")
    )
