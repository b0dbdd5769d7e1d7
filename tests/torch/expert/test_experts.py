"""Expert parallelism and the balancing loss, against the plain model on the whole batch."""

import copy
import dataclasses
import functools

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

from equishard import FPDT, EquishardError, Mesh, Offload, Plan
from equishard.backends import torch as backend
from equishard.checkpoint import lazy
from equishard.research.equivalence.exact import remove_casts
from tests.sampling import slow
from tests.torch.support import assert_same, build, compare, held_elements, make_batch, plain_gradients, randomise

COEFFICIENT = 0.7
TWO = Mesh(data=2, expert=2)


def mixture(family="mixtral", dtype=torch.float64, experts=5, balancing=True, **changes):
    sizes = {"num_local_experts" if family == "mixtral" else "num_experts": experts, "num_experts_per_tok": 2}
    sizes |= {"moe_intermediate_size": 12} if family == "qwen3_moe" else {}
    model = build(family, dtype, output_router_logits=balancing, router_aux_loss_coef=COEFFICIENT, **(sizes | changes))
    if dtype == torch.float64:
        model.set_experts_implementation("eager")
        remove_casts(model, lambda twin: twin(**make_batch(), output_router_logits=True, use_cache=False))
    return model


def own_loss(model, batch):
    return model(**batch, use_cache=False).loss


def three_steps(family, plan, rows=4, **options):
    batches = [make_batch(rows, 13, kind, seed) for seed, kind in enumerate(("left", "plain", "right"))]
    compare(mixture(family), plan, batches, 1e-10, loss_of=own_loss, **options)


PLANS = {
    "data alone": Plan(mesh=Mesh(data=2), zero=3),
    "fpdt alone": Plan(mesh=Mesh(data=1), fpdt=FPDT(chunk=4, recompute=True)),
    "stage 0": Plan(mesh=Mesh(data=4, expert=2)),
    "stage 1, checkpointing": Plan(mesh=Mesh(data=3, expert=3), zero=1, checkpointing=True),
    "stage 2, offload": Plan(mesh=TWO, zero=2, offload=Offload(optimizer="cpu")),
    "stage 3": Plan(mesh=Mesh(data=4, expert=2), zero=3),
    "stage 3, offload": Plan(mesh=TWO, zero=3, offload=Offload(optimizer="disk", parameters="disk")),
    "mics": Plan(mesh=Mesh(replica=2, data=2, expert=2), zero=3),
    "ulysses": Plan(mesh=Mesh(data=1, sequence=2, expert=2), zero=3),
    "fpdt": Plan(mesh=Mesh(data=2, sequence=2, expert=4), zero=3, fpdt=FPDT(chunk=6)),
    "tensor": Plan(mesh=Mesh(data=2, tensor=2, expert=2), zero=1),
    "sequence split": Plan(mesh=Mesh(data=2, tensor=2, expert=2), zero=3, sequence_split=True, checkpointing=True),
}


@pytest.mark.parametrize("family", ["mixtral", pytest.param("qwen3_moe", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PLANS)
@pytest.mark.sample(4)
def test_loss_gradients_norm_and_weights(ranks, family, name):
    ranks.run(PLANS[name].mesh.size(), three_steps, family, PLANS[name])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_every_axis_on_8_ranks(ranks, family):
    plan = Plan(mesh=Mesh(data=2, sequence=2, tensor=2, expert=2), zero=3, fpdt=FPDT(chunk=8), sequence_split=True)
    ranks.run(8, three_steps, family, plan)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.sample(1)
def test_rows_that_do_not_divide_or_leave_a_rank_without_one(ranks, rows):
    ranks.run(2, three_steps, "qwen3_moe", Plan(mesh=TWO, zero=3), rows)


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adafactor])
@pytest.mark.sample(1)
def test_other_optimizers(ranks, optimizer):
    options = {"eps": 1e-3} if optimizer is torch.optim.AdamW else {}
    ranks.run(2, three_steps, "mixtral", Plan(mesh=TWO, zero=1), cls=optimizer, lr=1e-3, **options)


def idle_experts(dtype):
    """A constant feature sends every token to experts 0 and 1, so the second rank gets none."""
    plain = mixture(dtype=dtype, hidden_size=24, intermediate_size=32)
    with torch.no_grad():
        plain.model.embed_tokens.weight[:, 0] = 30
        for layer in plain.model.layers:
            layer.mlp.gate.weight[2:, 0] = -20
    model = compare(
        plain, Plan(mesh=TWO, zero=2), [make_batch()], 1e-10 if dtype == torch.float64 else 1e-4, loss_of=own_loss
    )
    with backend.expert_load(model) as load:
        backend.evaluate(model, make_batch())
    assert [counts.tolist() for counts in load.tokens.values()] == [[34, 34, 0, 0, 0]] * 2 and load.imbalance == 2.5


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["eager", "grouped"])
def test_a_rank_whose_experts_get_no_token(ranks, dtype):
    ranks.run(2, idle_experts, dtype)


def exact_in_parts(plan):
    plain, batch = mixture(), make_batch(5, 13, "right")
    model = backend.shard(copy.deepcopy(plain), plan)
    expected = plain(**batch, use_cache=False)
    expected.loss.backward()
    with backend.expert_load(model) as load:
        loss = backend.forward_backward(model, batch)
    torch.testing.assert_close(backend.evaluate(model, batch), loss, rtol=1e-10, atol=0)
    with torch.no_grad():
        aux_loss = model(**backend.local_batch(model, {k: v for k, v in batch.items() if k != "labels"})).aux_loss
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-10)
    torch.testing.assert_close([loss, aux_loss], [expected.loss, expected.aux_loss], rtol=1e-10, atol=0)
    assert load.balancing_loss == pytest.approx(expected.aux_loss.item(), rel=1e-10)
    real = batch["attention_mask"].flatten().bool()
    counts = [logits[real].topk(2).indices.flatten().bincount(minlength=5) for logits in expected.router_logits]
    assert_same(load.tokens, {f"model.layers.{i}.mlp.experts": n for i, n in enumerate(counts)}, 0)


@pytest.mark.parametrize("name", ["stage 1, checkpointing", "fpdt alone", "fpdt", "tensor", "sequence split"])
@pytest.mark.sample(1)
def test_each_token_counts_once_in_unequal_micro_batches(ranks, name):
    ranks.run(PLANS[name].mesh.size(), exact_in_parts, dataclasses.replace(PLANS[name], microbatches=2))


def only_the_balancing_loss(plan):
    def loss(model, batch):
        return model(input_ids=batch["input_ids"], use_cache=False, output_router_logits=True).aux_loss

    plain, batch = mixture(balancing=False), make_batch()
    model = backend.shard(copy.deepcopy(plain), plan)
    loss(plain, batch).backward(), loss(model, backend.local_batch(model, batch)).backward()
    expected = plain_gradients(plain)
    assert_same({name: backend.full_gradients(model)[name] for name in expected}, expected, 1e-10)


@pytest.mark.parametrize("fpdt", [None, FPDT(chunk=6)])
@pytest.mark.sample(1)
def test_a_backward_from_aux_loss_alone(ranks, fpdt):
    ranks.run(2, only_the_balancing_loss, Plan(mesh=TWO, zero=3, fpdt=fpdt))


def hooked_router(plan, rows):
    plain, batch, means = mixture(), make_batch(rows), []
    model = backend.shard(copy.deepcopy(plain), plan)
    for side, given in ((plain, batch), (model, backend.local_batch(model, batch))):
        for layer in side.model.layers:
            layer.mlp.gate.register_forward_hook(lambda _, __, result: means.append(result[0].mean(0)))
        side(**given).aux_loss.backward()
    expected = plain_gradients(plain)
    assert_same({name: backend.full_gradients(model)[name] for name in expected}, expected, 1e-10)


@pytest.mark.parametrize("rows", [3, 1])
@pytest.mark.parametrize("mesh", [Mesh(data=2), slow(Mesh(data=2, pipeline=2))])
def test_a_hook_on_the_routers_leaves_the_balancing_loss_alone(ranks, mesh, rows):
    ranks.run(mesh.size(), hooked_router, Plan(mesh=mesh), rows)


def lengths_by_rank():
    plain, batch, length = mixture(), make_batch(2, 15), (15, 5)[dist.get_rank()]
    model = backend.shard(copy.deepcopy(plain), Plan(mesh=TWO, zero=3, fpdt=FPDT(chunk=4)))
    own = {key: value[dist.get_rank(), None, :length] for key, value in batch.items()}
    loss = model(**own).loss
    loss.backward()
    batch["attention_mask"] = torch.ones_like(batch["labels"])
    batch["attention_mask"][1, 5:], batch["labels"][1, 5:] = 0, -100
    expected = plain(**batch, use_cache=False)
    expected.loss.backward()
    assert_same(backend.full_gradients(model) | {"": loss}, plain_gradients(plain) | {"": expected.loss}, 1e-10)
    with torch.no_grad():
        logits = model(input_ids=own["input_ids"]).logits
    assert_same({"": logits[0]}, {"": expected.logits[dist.get_rank(), :length]}, 1e-10)


def test_ranks_with_different_numbers_of_chunks(ranks):
    ranks.run(2, lengths_by_rank)


def adapters_on_experts(zero):
    import peft

    targets = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "target_modules": ["q_proj"]}
    plain = randomise(peft.get_peft_model(mixture(experts=3), peft.LoraConfig(r=2, task_type="CAUSAL_LM", **targets)))
    model = backend.shard(copy.deepcopy(plain), Plan(mesh=TWO, zero=zero))
    backend.forward_backward(model, batch := make_batch(3))
    own_loss(plain, batch).backward()
    assert_same(*(dict(sorted(g.items())) for g in (backend.full_gradients(model), plain_gradients(plain))), 1e-10)


@pytest.mark.parametrize("zero", [0, 3])
@pytest.mark.sample(1)
def test_lora_on_the_experts(ranks, zero):
    ranks.run(2, adapters_on_experts, zero)


def penalty_outside():
    def loss(model, batch):
        rows = batch["input_ids"].double().mean(1).mean()  # so that it differs by rank
        return (
            model.model.layers[1].mlp.experts.down_proj.square().sum() * rows / 1e3
            + model(batch["input_ids"]).logits.mean()
        )

    compare(mixture(balancing=False), Plan(mesh=TWO, zero=1), [make_batch(3)], 1e-10, loss_of=loss, sharded_loss=loss)


def test_a_loss_that_reads_the_experts_weights(ranks):
    ranks.run(2, penalty_outside)


def generation():
    plain = mixture(balancing=False).eval()
    model, ids = backend.shard(copy.deepcopy(plain), Plan(mesh=TWO, zero=3)), make_batch()["input_ids"]
    options = {"max_new_tokens": 2 + 3 * dist.get_rank(), "do_sample": False}
    prompt = ids[dist.get_rank(), None, 2 : 6 + dist.get_rank()]
    expected = plain.generate(prompt, **options)
    assert torch.equal(model.generate(prompt, **options), expected)
    with backend.gathered(model):
        assert torch.equal(model.generate(prompt, **options), expected)


def test_generate_with_answers_of_different_lengths(ranks):
    ranks.run(2, generation)


def files(folder):
    """From a model's folder on 4 expert ranks, through a checkpoint on 2, to an exported folder."""
    plain, batches = (
        mixture(dtype=torch.float32, intermediate_size=32, hidden_size=24),
        [make_batch(4, seed=s) for s in (0, 1)],
    )
    if dist.get_rank() == 0:
        plain.save_pretrained(folder / "model")
    dist.barrier()
    reference = torch.optim.AdamW(plain.parameters(), eps=1e-3)
    for step, (mesh, zero) in enumerate([(Mesh(expert=4), 3), (Mesh(tensor=2, expert=2), 1)]):
        model = backend.from_pretrained(folder / "model", Plan(mesh=mesh, zero=zero)).train()
        optimizer = backend.optimizer(model, torch.optim.AdamW, eps=1e-3)
        if step:
            backend.load(folder / "checkpoint", model, optimizer)
        backend.forward_backward(model, batches[step]), own_loss(plain, batches[step]).backward()
        for one in (optimizer, reference):
            one.step(), one.zero_grad()
        if not step:
            backend.save(folder / "checkpoint", model, optimizer)
    backend.export(folder / "export", model)
    exported = transformers.AutoModelForCausalLM.from_pretrained(folder / "export")
    assert_same(exported.state_dict(), plain.state_dict(), 1e-5)


def test_checkpoints_resume_at_another_expert_degree_and_export_whole(ranks, tmp_path):
    ranks.run(4, files, tmp_path)


class Mixing(nn.Module):
    """Its experts' results are multiplied, so they cannot be computed apart."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 6, 6))

    def forward(self, hidden, top_k_index, top_k_weights):
        return (torch.einsum("tkoi,ti->tko", self.weight[top_k_index], hidden) * top_k_weights[..., None]).prod(1)


def refusals():
    with pytest.raises(EquishardError, match=r"must divide data × sequence, which is 4.*data=4.*expert=2,"):
        backend.shard(mixture(), Plan(mesh=Mesh(expert=3)))
    with pytest.raises(EquishardError, match=r"layers.0.mlp.experts has 3.*expert=2,"):
        backend.shard(mixture(experts=3), Plan(mesh=Mesh(expert=4)))
    with pytest.raises(EquishardError, match=r"needs a mixture of experts.*expert=1,"):
        backend.shard(build("llama"), Plan(mesh=Mesh(expert=2)))
    with pytest.raises(EquishardError, match=r"not the weighted sum.*expert=1,"):
        backend.shard(nn.Sequential(Mixing()), Plan(mesh=Mesh(expert=2)))
    model = backend.shard(mixture(balancing=False), Plan(mesh=Mesh(expert=2)))
    with pytest.raises(EquishardError, match=r"out of step.*the experts of model.layers.0"):
        model(make_batch()["input_ids"]) if dist.get_rank() else backend.full_state_dict(model)


def test_meshes_and_models_that_do_not_fit(ranks):
    ranks.run(4, refusals)


class LayerByLayer(transformers.MixtralForCausalLM):
    """It averages the layers' balancing losses, where transformers pools their sums."""

    def forward(self, labels=None, attention_mask=None, **kwargs):
        result = super().forward(labels=labels, attention_mask=attention_mask, **kwargs)
        if result.aux_loss is not None and labels is not None:
            function = transformers.models.mixtral.modeling_mixtral.load_balancing_loss_func
            own = torch.stack([function((one,), 5, 2, attention_mask) for one in result.router_logits]).mean()
            result.loss, result.aux_loss = result.loss + self.router_aux_loss_coef * (own - result.aux_loss), own
        return result


def another_formula():
    plain = mixture(num_hidden_layers=1)
    plain.__class__ = LayerByLayer
    with pytest.raises(EquishardError, match="not the Switch Transformer's"):
        backend.shard(copy.deepcopy(plain), Plan(mesh=TWO))
    compare(plain, Plan(mesh=Mesh(tensor=2)), [make_batch()], 1e-10, loss_of=own_loss)


def test_another_balancing_formula_is_refused_where_it_would_change(ranks):
    ranks.run(2, another_formula)


def bytes_read(folder):
    plain, read = mixture(dtype=torch.float32, experts=4), []
    if dist.get_rank() == 0:
        plain.save_pretrained(folder)
    dist.barrier()

    def counted(array, inner=lazy.as_bytes):
        read.append(array.size)
        return inner(array)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazy, "as_bytes", counted)  # every buffer that a file is read into
        model = backend.from_pretrained(folder, Plan(mesh=TWO))
    assert_same(backend.full_state_dict(model), plain.state_dict(), 0)
    assert sum(read) == held_elements(model) < 0.75 * plain.num_parameters()


def test_from_pretrained_reads_only_a_ranks_experts(ranks, tmp_path):
    ranks.run(2, bytes_read, tmp_path)


class Wrapper(nn.Module):
    def __init__(self, lm):
        super().__init__()
        self.lm = lm

    def forward(self, input_ids, attention_mask, labels):
        result = self.lm(input_ids=input_ids, attention_mask=attention_mask, labels=labels, use_cache=False)
        return 2 * result.loss + 0.25 * result.aux_loss


def wrapped(plan):
    plain, batch = Wrapper(mixture()), make_batch(5, 13, "right")
    model, expected = backend.shard(copy.deepcopy(plain), plan), plain(**batch)
    expected.backward()
    loss = backend.forward_backward(model, batch)
    assert_same(backend.full_gradients(model) | {"": loss}, plain_gradients(plain) | {"": expected}, 1e-10)


@pytest.mark.parametrize("options", [{"microbatches": 2}, {"zero": 3, "fpdt": FPDT(chunk=6)}])
@pytest.mark.sample(1)
def test_a_mixture_inside_a_users_module(ranks, options):
    ranks.run(2, wrapped, Plan(mesh=TWO, **options))


def own_balancing():
    def loss(model, batch, gather=lambda logits, _: logits):
        layers = tuple(gather(logits, 0) for logits in model(batch["input_ids"], use_cache=False).router_logits)
        return transformers.models.mixtral.modeling_mixtral.load_balancing_loss_func(layers, 5, 2)

    gathering = functools.partial(loss, gather=backend.collectives.all_gather)
    compare(mixture().model, Plan(mesh=TWO, zero=3), [make_batch()], 1e-6, loss_of=loss, sharded_loss=gathering)


def test_a_balancing_loss_of_ones_own_from_gathered_logits(ranks):
    ranks.run(2, own_balancing)


def after_a_plain_forward(mesh):
    plain, batch = mixture(), make_batch()
    model = copy.deepcopy(plain)
    earlier = own_loss(model, batch)
    loss = backend.forward_backward(backend.shard(model, Plan(mesh=mesh)), batch)
    own_loss(plain, batch).backward()
    assert_same(backend.full_gradients(model) | {"": loss}, plain_gradients(plain) | {"": earlier}, 1e-10)


@pytest.mark.parametrize("mesh", [TWO, Mesh(tensor=2)])
@pytest.mark.sample(1)
def test_a_graph_from_before_shard_is_still_alive(ranks, mesh):
    ranks.run(2, after_a_plain_forward, mesh)
