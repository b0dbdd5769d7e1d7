"""Ordinary torch code gives the plain result under every plan."""

import copy
import dataclasses
import io
import typing

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from equishard import FPDT, EquishardError, Mesh, Offload, Plan
from equishard.backends import torch as backend
from tests.sampling import slow
from tests.torch.support import (
    assert_same,
    build,
    make_batch,
    net,
    net_batches,
    plain_loss,
    randomise,
    square_loss,
    with_lora,
)

PLANS = pytest.mark.parametrize(
    ("size", "plan"),
    [
        (2, Plan(zero=1)),
        (2, Plan(mesh=Mesh(sequence=2), zero=3, fpdt=FPDT(chunk=9))),
        (2, Plan(mesh=Mesh(tensor=2))),
        slow(1, Plan()),
        slow(2, Plan()),
        slow(3, Plan(zero=2, offload=Offload(optimizer="disk"))),
        slow(4, Plan(mesh=Mesh(replica=2), zero=3, checkpointing=True)),
        slow(4, Plan(mesh=Mesh(tensor=2), zero=3)),
    ],
)


class Side:
    """The same calls for the plain model, whose plan is None, and the sharded one."""

    def __init__(self, model, plan):
        self.plan, self.model = plan, backend.shard(copy.deepcopy(model), plan) if plan else copy.deepcopy(model)

    def optimizer(self, cls=torch.optim.AdamW, params=None, **settings):
        settings = {"lr": 0.01} | settings
        if self.plan:
            return backend.optimizer(self.model, cls, params, **settings)
        return cls(params or self.model.parameters(), **settings)

    def backward(self, seed):
        batch = make_batch(3, seed=seed)
        (
            self.model(**backend.local_batch(self.model, batch)).loss if self.plan else plain_loss(self.model, batch)
        ).backward()

    def step(self, optimizer, seed):
        self.backward(seed)
        optimizer.step(), optimizer.zero_grad()

    def weights(self):
        return backend.full_state_dict(self.model) if self.plan else copy.deepcopy(self.model.state_dict())


def agree(script, plan, model=None):
    model = model or build("opt")
    expected, got = (script(Side(model, each)) for each in (None, plan))
    torch.testing.assert_close(got, expected, rtol=1e-7, atol=1e-8)


def gradients(side):
    optimizer, params, notes = side.optimizer(torch.optim.SGD, lr=0.3), list(side.model.parameters()), []
    changes = [
        lambda: nn.utils.clip_grad_norm_(params, 0.1),
        lambda: nn.utils.clip_grad_norm_(params, 0.01, torch.inf, foreach=True),
        lambda: nn.utils.clip_grad_value_(params, 0.005),
        lambda: [p.grad.data.div_(3).add_(p.grad.sign(), alpha=0.01) is None for p in params[:3]],
        lambda: setattr(params[0], "grad", params[0].grad.flip(0)),
        lambda: params[0].grad.__setitem__(3, 0.5),
    ]
    for seed, change in enumerate(changes):
        side.backward(seed)
        notes += [torch.stack([p.grad.detach().norm() for p in params]), params[2].grad.clone(), change()]
        notes += [params[-1].grad.abs().max(), nn.utils.get_total_norm([p.grad for p in params])]
        side.backward(seed + 1)
        optimizer.step()
        notes.append(params[1].grad.norm(2))
        side.model.zero_grad()
        assert all(p.grad is None for p in params)
    return notes, side.weights()


@PLANS
@pytest.mark.sample(2)
def test_clipping_logging_and_editing_gradients(ranks, size, plan):
    ranks.run(size, agree, gradients, plan)


def on_one_rank_alone():
    plain, sides = build("opt"), []
    for plan in (None, Plan(zero=3)):
        side = Side(plain, plan)
        optimizer, weight = side.optimizer(), side.model.lm_head.weight
        side.step(optimizer, 0), side.backward(1)
        if dist.get_rank() == 0:
            sides.append(
                (weight.grad.norm(), weight.grad.mean(), weight.norm(), reloaded(optimizer.state_dict())["state"])
            )
        optimizer.step()
    if dist.get_rank() == 0:
        torch.testing.assert_close(*sides)
        with pytest.raises(EquishardError, match="has cleared it"):
            weight.grad.sum()
    optimizer.zero_grad(), optimizer.step()


def test_one_rank_alone_can_log(ranks):
    ranks.run(2, on_one_rank_alone)


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def optimizer_state(side):
    notes = []
    # The keys' bias has the gradient 0, whose rounding Adafactor's default epsilon would scale up to a whole step.
    for cls, eps in ((torch.optim.AdamW, 1e-8), (torch.optim.NAdam, 1e-8), (torch.optim.Adafactor, (1e-6, 1e-3))):
        first = side.optimizer(cls, eps=eps)
        assert first.state_dict()["state"] == {} and not first.state
        side.step(first, 0), side.step(first, 1)
        first.param_groups[0]["lr"] = 0.02
        saved, second = reloaded(first.state_dict()), side.optimizer(cls)
        second.load_state_dict(copy.deepcopy(saved))
        side.step(second, 2)
        notes += [
            saved["state"],
            {key: value.clone() for key, value in second.state[side.model.lm_head.weight].items()},
        ]
    return notes, side.weights()


@PLANS
@pytest.mark.sample(1)
def test_an_optimizers_state_dict_is_the_plain_one(ranks, size, plan):
    ranks.run(size, agree, optimizer_state, dataclasses.replace(plan, offload=Offload()))


def test_a_state_dict_that_does_not_fit_is_refused():
    side = Side(build("opt"), Plan(zero=1))
    params = list(side.model.parameters())
    side.step(optimizer := side.optimizer(), 0)
    for other, why in ((params[1:], "groups of"), (params[::-1], "in the order")):
        with pytest.raises(EquishardError, match=why):
            side.optimizer(params=other).load_state_dict(optimizer.state_dict())
    with pytest.raises(EquishardError, match="cannot change it"):
        optimizer.state[params[0]]["exp_avg"].zero_()


def moving_averages(side):
    optimizer, params = side.optimizer(), list(side.model.parameters())
    averaged = AveragedModel(side.model, multi_avg_fn=get_ema_multi_avg_fn(0.7))
    by_hand, from_zero = [p.detach().clone() for p in params], [torch.zeros_like(p) for p in params]
    for seed in range(2):
        side.step(optimizer, seed)
        averaged.update_parameters(side.model)
        with torch.no_grad():
            for one, other, p in zip(by_hand, from_zero, params, strict=True):
                one.lerp_(p, 0.3), other.mul_(0.7).add_(p.data, alpha=0.3)
    sum(p.square().sum() for p in params).backward()  # a penalty on whole weights
    optimizer.step()
    return averaged.state_dict(), by_hand, from_zero, plain_loss(averaged.module, make_batch()), side.weights()


@PLANS
@pytest.mark.sample(2)
def test_moving_averages_of_the_weights(ranks, size, plan):
    ranks.run(size, agree, moving_averages, plan)


def unfreezing(side):
    layers = side.model.model.decoder.layers
    optimizer = side.optimizer()
    side.step(optimizer, 0)
    layers[1].fc2.requires_grad_(True)
    side.step(optimizer, 1)
    side.model.requires_grad_(True)
    side.step(optimizer, 2)
    layers[1].requires_grad_(False)
    side.step(optimizer, 3)
    return side.weights()


def partly_frozen(plan):
    model = build("opt")
    model.model.decoder.layers.requires_grad_(False)
    agree(unfreezing, plan, model)


@PLANS
def test_unfreezing_in_mid_run(ranks, size, plan):
    ranks.run(size, partly_frozen, plan)


def switching(side):
    optimizer = side.optimizer(params=[p for name, p in side.model.named_parameters() if "lora_" in name])
    for seed, (reference, trained) in enumerate([("other", "default"), ("default", "other"), ("other", "default")]):
        side.model.set_adapter(reference)
        with torch.no_grad():
            side.model(input_ids=make_batch()["input_ids"])
        side.model.set_adapter(trained)
        side.step(optimizer, seed)
    return side.weights()


def two_adapters(plan):
    model = with_lora(build("opt"), ["q_proj", "fc2"])
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj", "fc1"]))
    agree(switching, plan, randomise(model.double()))


@PLANS
@pytest.mark.sample(1)
def test_switching_adapters(ranks, size, plan):
    ranks.run(size, two_adapters, plan)


def resumed_after_unfreezing(folder):
    plain = build("opt")
    plain.model.decoder.layers[0].requires_grad_(False)
    first, second = Side(plain, Plan(zero=2)), Side(plain, Plan(zero=3))
    ours, theirs = first.optimizer(), second.optimizer()
    first.step(ours, 0)
    first.model.requires_grad_(True), second.model.requires_grad_(True)
    first.step(ours, 1)
    backend.save(folder, first.model, ours)
    backend.load(folder, second.model, theirs)
    first.step(ours, 2), second.step(theirs, 2)
    assert_same(second.weights(), first.weights(), 1e-10)


def test_a_checkpoint_after_unfreezing_resumes(ranks, tmp_path):
    ranks.run(2, resumed_after_unfreezing, tmp_path)


def merging(side):
    side.step(old := side.optimizer(params=[p for p in side.model.parameters() if p.requires_grad]), 0)
    with backend.gathered(side.model) if side.plan else torch.no_grad():
        side.model = side.model.merge_and_unload()
    side.model.requires_grad_(True)
    if side.plan:
        with pytest.raises(EquishardError, match="Make a new optimizer"):
            old.step()
    side.step(side.optimizer(), 1)
    return side.weights()


def merged(plan):
    agree(merging, plan, with_lora(build("opt"), ["q_proj", "fc2"]).double())


@PLANS
@pytest.mark.sample(1)
def test_changing_the_modules_inside_gathered(ranks, size, plan):
    ranks.run(size, merged, plan)


def resized():
    plain = build("gpt2", torch.float32)
    model = backend.shard(copy.deepcopy(plain), Plan(zero=3, precision="bf16"))
    with backend.gathered(model):
        model.resize_token_embeddings(105, mean_resizing=False)
    weights = backend.full_state_dict(model)
    assert len(weights["lm_head.weight"]) == 105
    assert torch.equal(weights["transformer.wpe.weight"], plain.transformer.wpe.weight)  # not rounded
    split = backend.shard(build("opt"), Plan(mesh=Mesh(tensor=2)))
    split.model.decoder.layers[0].fc1 = nn.Identity()
    with pytest.raises(EquishardError, match=r"layers\.0\.fc1 was removed.*gathered"):
        split(**make_batch())
    return backend.describe(split), sum(p.numel() for p in build("opt").parameters())


def test_resizing_keeps_the_master_and_a_removal_outside_is_refused(ranks):
    described, whole = ranks.run(2, resized)[0]
    assert f"parameters: {whole:,}, of which" in described


class Averaging(torch.optim.Optimizer):
    """Like the schedule-free optimizers, with a group key of its own that it insists on."""

    def __init__(self, groups, lr):
        assert all("rate" in group for group in groups)
        super().__init__(groups, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                self.state[p].setdefault("average", p.clone()).lerp_(p.sub_(group["lr"] * p.grad), group["rate"])

    @torch.no_grad()
    def swap(self):
        for p, state in self.state.items():
            state["average"], _ = p.clone(), p.copy_(state["average"])


def own_methods(side):
    optimizer, notes = side.optimizer(Averaging, [{"params": list(side.model.parameters()), "rate": 0.4}]), []
    for seed in range(2):
        side.step(optimizer, seed), optimizer.swap()
        notes.append(side.weights())
        optimizer.swap()
    return notes


def test_an_optimizers_own_methods_and_groups(ranks):
    ranks.run(2, agree, own_methods, Plan(zero=3))
    with pytest.raises(EquishardError, match=r"Averaging\(groups, \*\*settings\) failed"):
        backend.optimizer(backend.shard(net(), Plan()), Averaging, lr=0.1)


@typing.runtime_checkable
class Stateful(typing.Protocol):
    state: dict

    def state_dict(self): ...


def looking(plan):
    side = Side(build("opt"), plan)
    optimizer = side.optimizer()
    side.backward(0)
    assert isinstance(optimizer, Stateful) and not hasattr(optimizer, "train")
    for thing in (optimizer, side.model):
        assert all(hasattr(thing, name) for name in dir(thing))
    weight = side.model.lm_head.weight
    assert all(hasattr(thing, name) for thing in (weight, weight.grad) for name in ("data", "T", "shape", "grad"))
    assert repr(optimizer) and repr(weight) and repr(weight.grad)


@PLANS
def test_looking_never_raises(ranks, size, plan):
    ranks.run(size, looking, plan)


def test_autocast_after_a_pass_without_gradients():
    plain, grads = build("llama", torch.float32), []
    for plan in (Plan(), Plan(zero=3, checkpointing=True)):
        side = Side(plain, plan)
        with torch.autocast("cpu", torch.bfloat16):
            with torch.no_grad():
                side.model(**make_batch())
            loss = side.model(**make_batch()).loss
        loss.backward()
        grads.append(backend.full_gradients(side.model))
    assert_same(*grads, 1e-6)


def test_post_accumulate_hooks_are_refused():
    model = backend.shard(net(), Plan())
    square_loss(model, net_batches()[0])
    model.last.bias.register_post_accumulate_grad_hook(print)
    with pytest.raises(EquishardError, match=r"last\.bias has a post-accumulate"):
        square_loss(model, net_batches()[0])


def transformed():
    plain, x = net(), net_batches()[0]["x"]

    def input_gradient(model):
        return torch.func.grad(lambda x: model(x).sum())(x)

    torch.testing.assert_close(input_gradient(backend.shard(copy.deepcopy(plain), Plan(zero=2))), input_gradient(plain))
    model = backend.shard(copy.deepcopy(plain), Plan(zero=3))
    with pytest.raises(EquishardError, match=r"torch\.func.*gathered"):
        input_gradient(model)
    with backend.gathered(model):
        torch.testing.assert_close(input_gradient(model), input_gradient(plain))


def test_torch_func_works_or_names_a_remedy_that_does(ranks):
    ranks.run(2, transformed)


def _hub_kernels():
    """`from_pretrained` turns them on, and `train()` would then delete the `forward`s that sharding wraps."""
    import transformers

    from tests.torch.support import build, make_batch

    plain = build("qwen3", torch.float32)
    model = transformers.AutoModelForCausalLM.from_config(plain.config)
    model.load_state_dict(plain.state_dict())
    model.use_kernels = True
    model = backend.shard(model.eval(), Plan(zero=3)).train()
    assert "forward" in vars(model.model.norm) and not model.use_kernels
    del model.model.norm.forward
    torch.testing.assert_close(model(**make_batch()).loss, plain(**make_batch()).loss)
    assert "forward" in vars(model.model.norm)
    model.use_kernels = True
    with pytest.raises(EquishardError, match="use_kernels"):
        model(**make_batch())


def test_hub_kernels_cannot_undo_the_sharding(ranks):
    from transformers.utils import is_kernels_available

    if not is_kernels_available():
        pytest.skip("The kernels package is not installed.")
    ranks.run(2, _hub_kernels)


def test_a_forward_of_the_users_own_outlives_the_hubs_kernels(tmp_path):
    from transformers import AutoModelForCausalLM

    build("llama").save_pretrained(tmp_path)
    plain, model = (AutoModelForCausalLM.from_pretrained(tmp_path) for _ in range(2))
    for norm in (plain.model.norm, model.model.norm):
        norm.forward = lambda x, inner=norm.forward: 2 * inner(x)
    ids = make_batch()["input_ids"]
    torch.testing.assert_close(backend.shard(model, Plan(zero=3))(ids).logits, plain(ids).logits)
