"""Optimizers that read whole tensors: where their state is, what they send, and what a script gave them."""

import copy
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import optim

from equishard import Mesh, Offload, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.optim import owners
from equishard.backends.torch.optim.adopt import adopt
from equishard.backends.torch.optim.coupling import why_coupled
from equishard.backends.torch.runtime.state import sharded
from tests.sampling import slow, slow_except
from tests.torch.support import (
    Net,
    assert_same,
    build,
    compare_net,
    make_batch,
    net,
    net_batches,
    plain_loss,
    square_loss,
    with_lora,
)

PLANS = {
    "zero0": Plan(),
    "zero3": Plan(zero=3, offload=Offload(optimizer="cpu")),
    "tensor": Plan(mesh=Mesh(tensor=2), zero=1),
    "pipeline": Plan(mesh=Mesh(pipeline=2), zero=2),
    "replicas": Plan(mesh=Mesh(replica=2), zero=3),
}


class Lars(optim.Optimizer):
    """It treats tensors alone, counts steps in its groups, and remembers where it started."""

    def __init__(self, params, lr, limit=math.inf):
        super().__init__(params, {"lr": lr, "limit": limit, "count": 0})
        for p in (p for group in self.param_groups for p in group["params"]):
            self.state[p]["start"] = self._start(p)

    def _start(self, p):
        return p.detach().clone()

    def factor(self, p, group):
        return 1

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] += 1
            for p in (p for p in group["params"] if p.grad is not None):
                step = p.norm() / (p.grad.norm() + 1) * p.grad + 0.1 * (p - self.state[p]["start"])
                p -= group["lr"] / group["count"] * self.factor(p, group) * step


class ClipsAboveALimit(Lars):
    def factor(self, p, group):
        return min(1, group["limit"] / math.hypot(*(q.grad.norm() for q in group["params"] if q.grad is not None)))


class ByPlace(Lars):
    def factor(self, p, group):
        return 0.9 ** next(index for index, q in enumerate(group["params"]) if q is p)


class Aliasing(Lars):
    def _start(self, p):
        return p.detach()


class Noisy(Lars):
    def factor(self, p, group):
        return torch.rand(())


def verdicts(plan):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owners, "_SMALL_ROUND", 1)
        with warnings.catch_warnings(action="error", category=UserWarning):
            compare_net(net(), plan, cls=Lars)
        for cls in (ClipsAboveALimit, ByPlace, Aliasing):
            with warnings.catch_warnings(record=True, action="always") as caught:
                compare_net(net(), plan, cls=cls, limit=0.3)
            assert dist.get_rank() or "on rank 0, because in a trial" in str(caught[0].message)
    for cls, spread in ((Lars, True), (ClipsAboveALimit, False), (Noisy, False)):
        with warnings.catch_warnings(action="ignore"):
            optimizer = backend.optimizer(backend.shard(net(), plan), cls, lr=0.0, limit=100)
        assert any(update.tensors for update in optimizer.updates) == (spread or dist.get_rank() == 0)


@pytest.mark.parametrize("plan", slow_except(["zero0", "zero3", "replicas"], "zero3"))
def test_a_trial_finds_the_classes_that_treat_tensors_alone(ranks, plan):
    ranks.run(2, verdicts, PLANS[plan])


class CouplesLate(ClipsAboveALimit):
    """Only from a step that the first trial does not reach, and only tensors that are larger than its own."""

    def factor(self, p, group):
        return super().factor(p, group) if group["count"] > 30 and max(p.shape) > 160 else 1


def late_coupling():
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(3, 170), torch.nn.Linear(170, 3)).double()
    model = backend.shard(copy.deepcopy(plain), Plan(zero=3))
    ours, theirs = backend.optimizer(model, CouplesLate, lr=0.5, limit=0.01), CouplesLate(plain.parameters(), 0.5, 0.01)
    holds_state = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(33):
            x = torch.randn(4, 3).double()
            for module, optimizer, rows in ((model, ours, backend.local_batch(model, x)), (plain, theirs, x)):
                module(rows).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            holds_state.append(any(update.tensors for update in ours.updates))
    assert_same(backend.full_state_dict(model), plain.state_dict(), 1e-12)
    assert holds_state == [True] * 30 + [dist.get_rank() == 0] * 3
    assert dist.get_rank() or "in a trial of its next step" in str(caught[0].message)


def test_a_class_that_begins_to_couple_during_training_moves_to_one_rank(ranks):
    ranks.run(2, late_coupling)


def lean(name):
    if name.startswith("torchao"):
        import torchao.optim

        return getattr(torchao.optim, name.partition(".")[2])
    import bitsandbytes

    return getattr(bitsandbytes.optim, name)


def lean_optimizer(name, plan, folder):
    """The plain optimizer gets the sharded model's gradients: a last bit could move a quantised moment by a step."""
    plain = build("llama", torch.float32, hidden_size=48, intermediate_size=128, head_dim=8)
    model = backend.shard(copy.deepcopy(plain), plan)
    ours, theirs = backend.optimizer(model, lean(name), lr=0.01), lean(name)(plain.parameters(), lr=0.01)
    for seed in range(4):
        backend.forward_backward(model, make_batch(4, seed=seed))
        for key, gradient in backend.full_gradients(model).items():
            plain.get_parameter(key).grad = gradient
        with torch.compiler.set_stance("force_eager"):
            for optimizer in (ours, theirs):
                optimizer.step()
                optimizer.zero_grad()
        assert_same(backend.full_state_dict(model), plain.state_dict(), 0)
        state = ours.state_dict() if seed else theirs.state_dict()
        backend.save(folder / "checkpoint", model, ours)
        model = backend.shard(copy.deepcopy(plain), Plan(zero=seed))
        ours = backend.optimizer(model, lean(name), lr=0.01)
        backend.load(folder / "checkpoint", model, ours) if seed == 1 else ours.load_state_dict(state)


@pytest.mark.parametrize(
    ("name", "plan"),
    [
        ("AdamW8bit", "tensor"),
        ("torchao.AdamW8bit", "zero3"),
        slow("PagedAdamW8bit", "pipeline"),
        slow("Lion8bit", "replicas"),
        slow("torchao.AdamW4bit", "tensor"),
        slow("torchao.AdamWFp8", "zero0"),
    ],
)
def test_quantised_state_is_the_plain_optimizers_and_resumes_on_other_meshes(ranks, tmp_path, name, plan):
    pytest.importorskip("torchao" if name.startswith("torchao") else "bitsandbytes")
    ranks.run(2, lean_optimizer, name, PLANS[plan], tmp_path)


def state_of_8_bit_adam():
    sizes = {"hidden_size": 96, "intermediate_size": 256, "head_dim": 16, "num_hidden_layers": 16, "vocab_size": 2000}
    model = backend.shard(build("llama", torch.float32, **sizes), Plan(zero=3))
    optimizer = backend.optimizer(model, lean("AdamW8bit"))
    backend.forward_backward(model, make_batch(4))
    optimizer.step()
    return backend.memory(model, optimizer).optimizer, sum(p.numel() for p in model.parameters())


@pytest.mark.slow
def test_8_bit_adams_state_is_spread_evenly(ranks):
    pytest.importorskip("bitsandbytes")
    held, parameters = zip(*ranks.run(4, state_of_8_bit_adam), strict=True)
    assert max(held) <= 1.2 * sum(held) / 4 and sum(held) < 2.5 * parameters[0]


def traffic_of_muon(zero):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owners, "_SMALL_ROUND", 1)
        model = backend.shard(net(Net, 64, 16, dtype=torch.float32), Plan(zero=zero))
        matrices = [p for p in model.blocks.parameters() if p.ndim == 2]
        optimizer = backend.optimizer(model, optim.Muon, matrices)
    square_loss(model, backend.local_batch(model, net_batches(dtype=torch.float32)[0])).backward()
    backend.full_gradients(model)
    traffic = sharded(model).world.traffic
    traffic.reset()
    optimizer.step()
    assert traffic.calls["all_to_all", "world"] == 2 * len(optimizer.updates) <= 2 * 16
    return sum(traffic.bytes.values()) / sum(p.numel() for p in matrices)


@pytest.mark.parametrize("size", [slow(2), 3, slow(4)])
def test_muon_sends_each_matrix_to_its_owner_and_back(ranks, size):
    """On two ranks, each shard is one whole matrix, so that next to nothing moves."""
    assert max(ranks.run(size, traffic_of_muon, 3)) <= 10 / size


def adopted(make_model, make_optimizer, plan, tolerance):
    plain, model = make_model(), make_model()
    theirs, given = make_optimizer(plain), make_optimizer(model)
    with warnings.catch_warnings(action="ignore"):
        ours = adopt(sharded(backend.shard(model, plan)).module_hooks, given)
    for seed in range(3):
        backend.forward_backward(model, make_batch(seed=seed))
        plain_loss(plain, make_batch(seed=seed)).backward()
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
    assert_same(backend.full_state_dict(model), plain.state_dict(), tolerance)
    return ours


def lora_fa(plan):
    from peft.optimizers import create_lorafa_optimizer

    def make(model):
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # only peft 0.18 needs these two
            return create_lorafa_optimizer(model, r=3, lora_alpha=8, lr=0.01)

    adopted(lambda: with_lora(build("opt")), make, plan, 1e-8)


@pytest.mark.parametrize("plan", slow_except(["zero0", "zero3", "tensor", "pipeline"], "zero3"))
def test_lora_fa_has_its_names_and_reads_its_frozen_matrices(ranks, plan):
    ranks.run(2, lora_fa, PLANS[plan])


class Told(Lars):
    def factor(self, p, group):
        name = next(name for name, q in zip(group["param_names"], group["params"], strict=True) if q is p)
        return getattr(self, "warmth", 1) * getattr(p, "pace", 1) * (2 if "mlp" in name else 1)


def with_all_that_a_script_gave():
    calls = []

    def make(model):
        model.transformer.wte.weight.pace = 3
        optimizer = Told(model.named_parameters(), lr=0.1)
        optimizer.warmth = 0.5
        optimizer.register_step_post_hook(lambda *_: calls.append(model))
        return optimizer

    ours = adopted(lambda: build("gpt2"), make, Plan(zero=3), 1e-10)
    assert len(calls) == 6 and len(set(calls)) == 2 and not ours.updates[0].coupled


def test_names_attributes_and_hooks_are_kept(ranks):
    ranks.run(2, with_all_that_a_script_gave)


def with_32_bit_embeddings():
    from bitsandbytes.optim import AdamW8bit, GlobalOptimManager

    def make(model):
        manager.register_module_override(model.model.embed_tokens, "weight", {"optim_bits": 32})
        manager.override_config(model.model.layers[1].mlp.up_proj.weight, "optim_bits", 32)
        return AdamW8bit(model.parameters(), lr=1e-6)

    manager, sizes = GlobalOptimManager.get_instance(), {"hidden_size": 48, "intermediate_size": 128}
    try:
        ours = adopted(lambda: build("llama", torch.float32, **sizes), make, Plan(zero=2), 1e-5)
    finally:
        manager.initialize()
    model, states = ours.module_hooks.model, ours.state_dict()["state"]
    large = {
        name: states[at]["state1"].dtype for at, (name, p) in enumerate(model.named_parameters()) if p.numel() > 4096
    }
    in_32_bits = [name for name, dtype in large.items() if dtype == torch.float32]
    assert in_32_bits == ["model.embed_tokens.weight", "model.layers.1.mlp.up_proj.weight"] and len(large) == 7


def test_bitsandbytes_overrides_reach_the_owners(ranks):
    pytest.importorskip("bitsandbytes")
    ranks.run(2, with_32_bit_embeddings)


def muon_on_as_many_as_its_coefficients():
    def three(model):
        return [block[0].weight for block in model.blocks]

    plain = net()
    for parameter in set(plain.parameters()) - set(three(plain)):
        parameter.requires_grad_(False)
    with warnings.catch_warnings(action="error", category=UserWarning):
        compare_net(plain, Plan(zero=3), cls=optim.Muon, groups=three)


def test_a_settings_tuple_is_no_list_of_parameters(ranks):
    ranks.run(2, muon_on_as_many_as_its_coefficients)


class Projector:
    def __init__(self, gradient):
        self.sign = gradient.sign()


class Projecting(optim.Optimizer):
    """It has an object in its state, and an argument to its step."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def rate(self, group):
        return group["lr"]

    def step(self, closure=None, gain=1):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.requires_grad and p.grad is not None):
                projector = self.state[p].setdefault("projector", Projector(p.grad))
                p.data -= gain * self.rate(group) * projector.sign * p.grad.abs()


class Counting(Projecting):
    """It counts in an attribute, which its own state dict saves."""

    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.count = 0

    def step(self, closure=None, gain=1):
        self.count += 1
        for p in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            p.data -= gain * self.defaults["lr"] / self.count * p.grad

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.count = state_dict["count"]


def resumes(cls, folder):
    def start(plan):
        model = backend.shard(copy.deepcopy(plain), plan)
        with warnings.catch_warnings(action="ignore"):
            return model, backend.optimizer(model, cls, model.parameters(), lr=0.1)

    plain = net()
    plain.first.bias.requires_grad_(False)
    theirs, (model, ours) = cls(plain.parameters(), lr=0.1), start(Plan(zero=3))
    assert ours.updates[0].coupled == (cls is Counting)
    for step, batch in enumerate(net_batches(steps=4)):
        square_loss(model, backend.local_batch(model, batch)).backward()
        square_loss(plain, batch).backward()
        for optimizer in (ours, theirs):
            if cls is Counting and step == 2:
                optimizer.count += 5
            optimizer.step(gain=2)
            optimizer.zero_grad()
        assert_same(backend.full_state_dict(model), plain.state_dict(), 1e-10)
        state = ours.state_dict()
        assert state["param_groups"] == theirs.state_dict()["param_groups"]
        backend.save(folder / "checkpoint", model, ours)
        model, ours = start(Plan(zero=step))
        backend.load(folder / "checkpoint", model, ours) if step % 2 else ours.load_state_dict(state)
    start(Plan())[1].load_state_dict({key: state[key] for key in ("state", "param_groups")})  # as version 0.1 saved it


@pytest.mark.parametrize("cls", [Projecting, Counting])
def test_objects_attributes_and_a_state_dict_of_its_own_resume(ranks, tmp_path, cls):
    ranks.run(2, resumes, cls, tmp_path)


class WithAMethod(Lars):
    def first_step(self):
        raise NotImplementedError


class WithAGenerator(Lars):
    def __init__(self, params, lr, limit=math.inf):
        super().__init__(params, lr)
        self.generator = torch.Generator()


class WithACounter(Lars):
    def step(self, closure=None):
        self.steps = getattr(self, "steps", 0) + 1
        super().step()


@pytest.mark.parametrize(
    ("cls", "why"), [(WithAMethod, "first_step"), (WithAGenerator, "generator"), (WithACounter, "attributes")]
)
def test_what_a_trial_cannot_check_stays_on_one_rank(cls, why):
    groups = [{"params": list(backend.shard(net(), Plan()).parameters()), "lr": 0.1}]
    assert why in why_coupled(cls, lambda groups: cls(groups, lr=0.1), groups, torch.device("cpu"), ranks=2)
