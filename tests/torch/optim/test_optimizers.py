"""Any optimizer gives the plain result; precision; models that are not language models."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

from equishard import FPDT, EquishardError, Mesh, Offload, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.optim.adamw import KernelUpdate
from equishard.backends.torch.optim.updates import ELEMENT_WISE
from tests.sampling import diagonal
from tests.torch.support import (
    Net,
    assert_same,
    build,
    compare_net,
    make_batch,
    net,
    net_batches,
    plain_gradients,
    plain_loss,
    randomise,
    square_loss,
)


class Lamb(optim.Optimizer):
    """Reads each tensor's norm, and (as NVIDIA's does) the norm over all tensors."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        live = [(p, group) for group in self.param_groups for p in group["params"] if p.grad is not None]
        total = torch.stack([p.grad.norm() for p, _ in live]).norm()
        for p, group in live:
            moment = self.state[p].setdefault("moment", torch.zeros_like(p)).lerp_(p.grad / total, 0.1)
            p -= group["lr"] * p.norm() / moment.norm() * moment + 0.01 * moment


def every_optimizer(plan):
    for cls in (*ELEMENT_WISE, *([] if plan.offload.optimizer == "disk" else [optim.Adafactor, Lamb])):
        extra = {optim.Adagrad: {"initial_accumulator_value": 0.3}, optim.SGD: {"momentum": 0.9, "nesterov": True}}
        compare_net(net(), plan, cls=cls, lr=0.01, **extra.get(cls, {}))


@pytest.mark.parametrize(("zero", "offload"), diagonal([0, 1, 2, 3], [None, "cpu", "disk"]))
@pytest.mark.sample(1)
def test_every_optimizer(ranks, zero, offload):
    ranks.run(
        2,
        every_optimizer,
        Plan(zero=zero, offload=Offload(optimizer=offload, parameters=offload if zero == 3 else None)),
    )


def muon_and_adamw(plan):
    plain = build("gpt2")
    model = backend.shard(copy.deepcopy(plain), plan)

    def split(target):
        return [
            [p for name, p in target.named_parameters() if (p.ndim == 2 and ".h." in name) == side] for side in (1, 0)
        ]

    kinds = (optim.Muon, optim.AdamW)
    ours = [
        backend.optimizer(model, cls, params, lr=0.01, eps=1e-4)
        for cls, params in zip(kinds, split(model), strict=True)
    ]
    theirs = [cls(params, lr=0.01, eps=1e-4) for cls, params in zip(kinds, split(plain), strict=True)]
    for seed in range(3):
        model(**backend.local_batch(model, make_batch(seed=seed))).loss.backward()
        plain_loss(plain, make_batch(seed=seed)).backward()
        for optimizer in (*ours, *theirs):
            optimizer.step(), optimizer.zero_grad()
    assert_same(backend.full_state_dict(model), plain.state_dict(), 1e-10)


@pytest.mark.parametrize("zero", [1, 3])
@pytest.mark.sample(1)
def test_muon_beside_adamw_under_tensor_parallelism(ranks, zero):
    ranks.run(4, muon_and_adamw, Plan(mesh=Mesh(tensor=2), zero=zero))


def groups_and_schedulers(cls):
    plain = net()
    model = backend.shard(copy.deepcopy(plain), Plan(zero=3))

    def groups(target):
        return [{"params": [], "lr": 1.0}, {"params": list(target.blocks.parameters()), "lr": 0.02}, {"params": []}]

    pair = backend.optimizer(model, cls, groups(model), lr=0.5), cls(groups(plain), lr=0.5)
    schedulers = [optim.lr_scheduler.LambdaLR(o, [lambda s: 1, lambda s: 1 / (1 + s), lambda s: 2]) for o in pair]
    for batch in net_batches():
        square_loss(model, backend.local_batch(model, batch)).backward(), square_loss(plain, batch).backward()
        for optimizer, scheduler in zip(pair, schedulers, strict=True):
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
    assert [(g["lr"], len(g["params"])) for g in pair[0].param_groups] == [(1.0, 0), (0.005, 12), (1.0, 0)]
    assert_same(backend.full_state_dict(model), plain.state_dict(), 1e-10)


@pytest.mark.parametrize("cls", [optim.AdamW, optim.Adagrad, optim.Adafactor])
def test_groups_keep_their_number_order_and_settings(ranks, cls):
    ranks.run(2, groups_and_schedulers, cls)


class Skipping(Net):
    def forward(self, x, skip):
        x = self.blocks[0](self.first(x))
        return self.last(x if skip else self.blocks[1](x))


def unused_once(zero, kernel):
    with pytest.MonkeyPatch.context() as patch:
        if kernel:  # on a CPU the kernel's reference runs
            patch.setattr(KernelUpdate, "suits", staticmethod(lambda *_: True))
        batches = [batch | {"skip": step == 1} for step, batch in enumerate(net_batches(steps=4))]
        compare_net(net(Skipping), Plan(zero=zero), batches, cls=optim.AdamW)


@pytest.mark.parametrize("kernel", [False, True])
@pytest.mark.parametrize("zero", [0, 2, 3])
def test_a_parameter_unused_at_one_step_is_untouched(ranks, zero, kernel):
    ranks.run(2, unused_once, zero, kernel)


def test_refusals():
    model = backend.shard(net(), Plan())
    for arguments, why in (
        ((optim.LBFGS,), "closure"),
        ((optim.SparseAdam,), "dense"),
        ((optim.SGD, list(net().parameters())), "not this sharded model's"),
        ((optim.SGD, None, 0), "max_grad_norm"),
    ):
        with pytest.raises(EquishardError, match=why):
            backend.optimizer(model, *arguments, lr=0.1)


def test_buffers_keep_their_dtype():
    plain = build("llama", torch.float32)
    model = backend.shard(copy.deepcopy(plain), Plan(precision="bf16"))
    x, far = torch.ones(1), torch.tensor([[30_000]])
    assert model.lm_head.weight.dtype == torch.bfloat16
    assert torch.equal(model.model.rotary_emb(x, far)[0], plain.model.rotary_emb(x, far)[0])


@pytest.mark.parametrize(("reduce_dtype", "expected"), [(None, 512), ("bf16", 256)])
def test_small_gradients_add_up_in_fp32(reduce_dtype, expected):
    model = backend.shard(nn.Linear(1, 1, bias=False), Plan(precision="bf16", reduce_dtype=reduce_dtype))
    for _ in range(512):
        model(torch.ones(1, 1)).sum().backward()
    assert backend.full_gradients(model)["weight"].item() == expected


def overflow(precision, kernel):
    with pytest.MonkeyPatch.context() as patch:
        if kernel:
            patch.setattr(KernelUpdate, "suits", staticmethod(lambda *_: True))
        model = backend.shard(net(dtype=torch.float32), Plan(zero=2, precision=precision))
        optimizer = backend.optimizer(model, optim.AdamW)
    before, batch = backend.full_state_dict(model), net_batches(dtype=torch.float32)[0]

    def step(factor):
        (square_loss(model, batch) * factor).backward()
        optimizer.step(), optimizer.zero_grad()
        return optimizer.skipped

    with pytest.warns(UserWarning, match="Skipped a step"):
        assert step(torch.inf if dist.get_rank() else 0.01)
    assert_same(backend.full_state_dict(model), before, 0)
    assert not step(0.01)
    moved = (backend.full_state_dict(model)["last.bias"] - before["last.bias"] * (1 - 1e-5)).abs()
    torch.testing.assert_close(moved, torch.full((3,), 1e-3), rtol=1e-3, atol=0)  # Adam's first step
    with warnings.catch_warnings(action="ignore"), pytest.raises(EquishardError, match="in a row"):
        for _ in range(40):
            step(torch.nan)


@pytest.mark.parametrize(("precision", "kernel"), [("fp16", False), ("bf16", False), ("bf16", True)])
def test_an_inf_on_one_rank_skips_the_step_on_all(ranks, precision, kernel):
    ranks.run(2, overflow, precision, kernel)


def near_fp32(plan):
    plain, batch = build("llama", torch.float32), make_batch()
    model = backend.shard(copy.deepcopy(plain), plan)
    for target, loss in ((plain, plain_loss(plain, batch)), (model, model(**backend.local_batch(model, batch)).loss)):
        (1e-5 * (loss + target.model.norm.weight.square().sum())).backward()  # far below fp16's range, unscaled
    got, expected = backend.full_gradients(model), plain_gradients(plain)
    return float(
        torch.cat([(got[k] - expected[k]).flatten() for k in got]).norm()
        / torch.cat([g.flatten() for g in expected.values()]).norm()
    )


@pytest.mark.parametrize(
    "plan", [{"zero": 3}, {"mesh": Mesh(sequence=2), "fpdt": FPDT(chunk=6)}, {"mesh": Mesh(tensor=2)}]
)
@pytest.mark.parametrize(("precision", "rounding"), [("fp16", 2**-10), ("bf16", 2**-7)])
def test_16_bit_gradients_are_within_rounding_of_fp32(ranks, plan, precision, rounding):
    assert ranks.run(2, near_fp32, Plan(precision=precision, **plan))[0] < 2 * rounding


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.adapter, self.none = nn.Linear(5, 2).bfloat16(), nn.Linear(5, 2), nn.Linear(8, 0)
        self.base.weight.requires_grad_(False)
        self.gain, self.steps = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.arange(3), requires_grad=False)

    def forward(self, x):
        return (self.base(x.bfloat16()) + self.adapter(x)) * self.gain + self.none(x.new_ones(8)).sum()


def odd_tensors(zero):
    with warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        plain = Odd()
    model, batch = backend.shard(copy.deepcopy(plain), Plan(zero=zero)), net_batches(dtype=torch.float32)[0]
    assert [(p.shape, p.dtype) for p in model.parameters()] == [(p.shape, p.dtype) for p in plain.parameters()]
    assert_same(backend.full_state_dict(model), plain.state_dict(), 0)
    square_loss(model, batch).backward(), square_loss(plain, batch).backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-6)
    backend.optimizer(model, optim.AdamW).step()
    assert [(p.shape, p.dtype) for p in model.parameters()] == [(p.shape, p.dtype) for p in plain.parameters()]


@pytest.mark.parametrize("zero", [0, 1, 3])
def test_mixed_dtypes_empty_tensors_and_scalars(ranks, zero):
    ranks.run(4, odd_tensors, zero)


def convolutional(plan):
    layers = [
        nn.Conv2d(2, 5, 3),
        nn.BatchNorm2d(5),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(45, 4),
        nn.BatchNorm1d(4, momentum=None),
    ]
    plain = randomise(nn.Sequential(*layers).double())
    compare_net(plain, plan, net_batches(shape=(2, 5, 5)), lambda m, b: m(b["x"]).sin().mean())


@pytest.mark.parametrize("plan", [Plan(), Plan(zero=3, checkpointing=True)])
def test_batch_norm_sees_the_whole_batch(ranks, plan):
    ranks.run(3, convolutional, plan)


def encoder_decoder():
    batch = make_batch(4)
    batch["labels"] = batch["input_ids"][:, :9].flip(1)  # equal counts, so the mean over ranks is the batch's mean
    for plan in (Plan(zero=3), Plan(zero=2, checkpointing=True)):
        compare_net(build("t5"), plan, [batch] * 2, lambda m, b: m(**b).loss, 1e-5)
    plain = randomise(nn.Transformer(6, 2, 2, 2, 7, dropout=0.0, batch_first=True).double())
    compare_net(plain, Plan(zero=3), net_batches(shape=(4, 6)), lambda m, b: m(b["x"], b["x"][:, :3]).sin().mean())


def test_encoder_decoders(ranks):
    ranks.run(2, encoder_decoder)


def unet():
    from diffusers import UNet2DModel

    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    plain = UNet2DModel(8, 1, 1, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=2, **blocks).double()
    batches = [batch | {"t": torch.arange(6) * 100} for batch in net_batches(shape=(1, 8, 8))]
    compare_net(plain, Plan(zero=3), batches, lambda m, b: m(b["x"], b["t"]).sample.square().mean())


@pytest.mark.slow
def test_a_diffusers_unet(ranks):
    ranks.run(2, unet)


def neighbours(kernel):
    """Each step leaves out other parameters of one bucket, so AdamW's runs split, and are joined anew by a load."""
    torch.manual_seed(0)
    plain = nn.ParameterList(torch.randn(size, dtype=torch.float64) for size in (3, 17, 8, 5, 21))
    with pytest.MonkeyPatch.context() as patch:
        if kernel:
            patch.setattr(KernelUpdate, "suits", staticmethod(lambda *_: True))
        model = backend.shard(copy.deepcopy(plain), Plan(zero=1))

        def groups(module):
            return [{"params": list(module)[:4]}, {"params": list(module)[4:], "weight_decay": 0.5}]

        ours = backend.optimizer(model, optim.AdamW, groups(model), lr=0.1)
    theirs = optim.AdamW(groups(plain), lr=0.1)
    for step, used in enumerate([(0, 1, 2, 4), (0, 1, 2, 3, 4), (0, 2, 3), (1, 3, 4), (0, 1, 2, 3, 4), (0, 1)]):
        for module, optimizer in ((model, ours), (plain, theirs)):
            sum(module[index].sin().sum() for index in used).backward()
            optimizer.step()
            optimizer.zero_grad()
        if step == 3:
            ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    assert_same(backend.full_state_dict(model), plain.state_dict(), 1e-12)
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


@pytest.mark.parametrize("kernel", [False, True])
def test_neighbours_in_a_bucket_keep_their_own_step_counts(ranks, kernel):
    ranks.run(2, neighbours, kernel)
