"""Scripts written for Accelerate give, under a plan, what they give in one process with the global batch."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import equishard as es
from equishard.backends import torch as backend
from tests.integrations import support
from tests.integrations.support import PLANS, data_ranks, examples, model_of, tokenizer
from tests.sampling import slow


def accelerator_of(plan, **options):
    from accelerate import Accelerator

    from equishard.integrations.accelerate import with_plan

    return (Accelerator if plan is None else with_plan(Accelerator, plan))(**options)


def rows_for(plan):
    return 4 // (data_ranks(plan) if plan else 1)


def language_model(folder, plan, resume=False, **options):
    """In the manner of transformers' examples without a Trainer."""
    from accelerate.utils import gather_object, set_seed

    accelerator = accelerator_of(
        plan, gradient_accumulation_steps=2, log_with="tensorboard", project_dir=folder, **options
    )
    model, rows, collate = model_of(), rows_for(plan), transformers.DataCollatorForSeq2Seq(tokenizer())
    set_seed(1, device_specific=True)
    train = DataLoader(examples(15), rows, shuffle=True, collate_fn=collate)
    held_out = DataLoader(examples(7, 1), rows, collate_fn=collate)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    updates = 2 * math.ceil(len(train) / 2)
    scheduler = transformers.get_scheduler("linear", optimizer, 1 * accelerator.num_processes, updates)
    model, optimizer, train, held_out, scheduler = accelerator.prepare(model, optimizer, train, held_out, scheduler)
    accelerator.init_trackers("run")
    if resume:
        accelerator.load_state(resume)
    logs = []
    for epoch in range(bool(resume), 2):
        model.train()
        for batch in train:
            with accelerator.accumulate(model):
                loss = model(**batch).loss
                accelerator.backward(loss)
                logs.append({"loss": loss.item(), "rate": scheduler.get_last_lr()[0]})
                if accelerator.sync_gradients:
                    logs[-1]["norm"] = accelerator.clip_grad_norm_(model.parameters(), 0.5).item()
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        model.eval()
        losses, tokens = [], []
        for batch in held_out:
            with torch.no_grad():
                outputs = model(**batch)
            losses.append(accelerator.gather_for_metrics(outputs.loss.repeat(rows)))
            tokens += accelerator.gather_for_metrics(outputs.logits.argmax(-1)[:, 0]).tolist()
        logs.append({"held out": torch.cat(losses).mean().item(), "tokens": sum(gather_object(tokens))})
        accelerator.log(logs[-1], step=epoch)
        if not epoch:
            accelerator.save_state(folder / "state")
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained(folder / "model")
    accelerator.end_training()
    accelerator.wait_for_everyone()
    assert len(list((folder / "run").iterdir())) == 1
    return logs, load_file(folder / "model/model.safetensors"), model_of().state_dict()


def diffusion(folder, plan, resume=False):
    """In the manner of diffusers' examples: a VAE that is not prepared, LoRA, EMA, hooks, and saves by rank 0."""
    import diffusers
    import peft
    from diffusers.training_utils import EMAModel

    accelerator = accelerator_of(plan)
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), latent_channels=2, norm_num_groups=2).requires_grad_(False)
    blocks = {
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    }
    sizes = {"block_out_channels": (8, 8), "layers_per_block": 1, "cross_attention_dim": 6, "attention_head_dim": 2}
    unet = diffusers.UNet2DConditionModel(4, 2, 2, norm_num_groups=2, **blocks, **sizes).requires_grad_(False)
    unet.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v", "to_out.0"], init_lora_weights=False))
    trained = {name: p for name, p in unet.named_parameters() if p.requires_grad}
    start = {name: p.detach().clone() for name, p in trained.items()}
    ema, noises = EMAModel(trained.values(), decay=0.5), diffusers.DDPMScheduler()
    data = [{"pixels": torch.randn(3, 4, 4), "text": torch.randn(3, 6)} for _ in range(7)]
    loader, optimizer = DataLoader(data, rows_for(plan), shuffle=True), torch.optim.SGD(trained.values(), 1.0, 0.5)
    scheduler = diffusers.get_scheduler(
        "cosine", optimizer, num_warmup_steps=0, num_training_steps=5 * accelerator.num_processes
    )

    def save(models, weights, output):
        if accelerator.is_main_process:
            torch.save(peft.get_peft_model_state_dict(models[0]), f"{output}/lora.pt")
            weights.pop()

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(
        lambda models, path: peft.set_peft_model_state_dict(models.pop(), torch.load(f"{path}/lora.pt"))
    )
    accelerator.register_for_checkpointing(ema)
    unet, optimizer, loader, scheduler = accelerator.prepare(unet, optimizer, loader, scheduler)
    if resume:
        accelerator.load_state(resume)
    logs, seen = [], []
    vae.quant_conv.register_forward_hook(lambda _, inputs, output: seen.append(len(backend.local(output))))
    for epoch in range(bool(resume), 2):
        for batch in loader:
            with accelerator.accumulate(unet):
                latents = vae.encode(batch["pixels"]).latent_dist.sample()
                noise, times = torch.randn_like(latents), torch.randint(0, 1000, (latents.shape[0],))
                loss = F.mse_loss(unet(noises.add_noise(latents, noise, times), times, batch["text"]).sample, noise)
                accelerator.backward(loss)
                norm = accelerator.clip_grad_norm_(trained.values(), 0.1)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            ema.step(trained.values())
            logs.append({"loss": accelerator.gather(loss.repeat(2)).mean().item(), "norm": norm.item()})
        if accelerator.is_main_process and not epoch:
            accelerator.save_state(folder / "state")
    assert max(seen) == rows_for(plan)
    ema.copy_to(trained.values())
    return logs, {name: p.detach().clone() for name, p in trained.items()}, start


def two_models(folder, plan, resume=False):
    """One optimizer has two models and a parameter of its own. Another has a third model."""
    accelerator = accelerator_of(plan)
    torch.manual_seed(0)
    left, right, critic = (nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3)) for _ in range(3))
    scale = nn.Parameter(torch.ones(()))
    named = {"scale": scale} | dict(nn.ModuleList([left, right, critic]).named_parameters())
    start = {name: p.detach().clone() for name, p in named.items()}
    first = torch.optim.SGD([*left.parameters(), *right.parameters(), scale], 0.1, 0.5)
    second = torch.optim.SGD(critic.parameters(), 0.1, 0.5)
    loader = DataLoader(TensorDataset(torch.randn(11, 3), torch.randn(11, 3)), rows_for(plan), shuffle=True)
    scheduler = torch.optim.lr_scheduler.StepLR(first, 2, 0.5)
    left, right, critic, first, second, loader, scheduler = accelerator.prepare(
        left, right, critic, first, second, loader, scheduler
    )
    if resume:
        accelerator.load_state(resume)
    logs = []
    for epoch in range(bool(resume), 2):
        for x, y in loader:
            loss = F.cross_entropy(scale * left(x) @ right(y).T, torch.arange(len(x))) + critic(left(x)).square().mean()
            accelerator.backward(loss)
            logs.append({"loss": loss.item(), "norm": accelerator.clip_grad_norm_(critic.parameters(), 0.1).item()})
            for optimizer in (first, second):
                optimizer.step()
                optimizer.zero_grad()
            scheduler.step()
            for p in critic.parameters():
                p.data.clamp_(-0.4, 0.4)
        if not epoch:
            accelerator.save_state(folder / "state")
    return logs, {name: p.detach().clone() for name, p in named.items()}, start


def alone(script, folder, **options):
    from accelerate.state import AcceleratorState

    with support.alone():
        result = script(folder / f"alone-{dist.get_rank()}", None, **options)
    AcceleratorState._reset_state(reset_partial_state=True)
    return result


def _compare(script, folder, first, second):
    logs, weights, start = alone(script, folder)
    start = {name: start[name] for name in weights}
    for name, plan, resume in ("first", first, False), ("second", second, folder / "first/state"):
        with support.as_under_torchrun():
            got_logs, got, _ = script(folder / name, plan, resume)
        support.assert_same_logs(got_logs, logs[len(logs) // 2 * bool(resume) :])
        support.assert_same_update(got, weights, start)


@pytest.mark.parametrize(
    ("script", "first", "second"),
    [
        (language_model, "zero3", "tensor"),
        (two_models, "zero3", "zero3"),
        slow(language_model, "tensor", "zero3"),
        slow(language_model, "pipeline", "fpdt"),
        slow(diffusion, "zero3", "tensor"),
        slow(diffusion, "tensor", "zero3"),
    ],
)
def test_weights_and_logs_are_the_lone_scripts_also_after_a_resume(ranks, tmp_path, script, first, second):
    ranks.run(2, _compare, script, tmp_path, PLANS[first], PLANS[second])


def _from_plain(folder):
    alone(two_models, folder)
    with support.as_under_torchrun():
        accelerator = accelerator_of(PLANS["zero3"])
        model = accelerator.prepare(nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3)))
        dist.barrier()
        accelerator.load_state(folder / "alone-0/state")
    torch.testing.assert_close(backend.full_state_dict(model), load_file(folder / "alone-0/state/model.safetensors"))


def test_a_plain_accelerators_folder_loads(ranks, tmp_path):
    ranks.run(2, _from_plain, tmp_path)


def _mixed(folder):
    logs, *_ = alone(language_model, folder)
    with support.as_under_torchrun():
        got, weights, _ = language_model(
            folder / "bf16", es.Plan(zero=1), mixed_precision="bf16", dynamo_backend="eager"
        )
    assert 1e-6 < abs(got[0]["loss"] - logs[0]["loss"]) < 0.05
    assert {weight.dtype for weight in weights.values()} == {torch.float32}


@pytest.mark.slow
def test_mixed_precision_saves_master_weights(ranks, tmp_path):
    ranks.run(2, _mixed, tmp_path)


def _refusals():
    with support.as_under_torchrun():
        with pytest.raises(es.EquishardError, match="fsdp_plugin"):
            accelerator_of(PLANS["zero3"], fsdp_plugin="set")
        accelerator, data = accelerator_of(PLANS["zero3"]), torch.arange(8.0)
        with pytest.raises(es.EquishardError, match="DistributedSampler"):
            accelerator.prepare(DataLoader(data, sampler=torch.utils.data.DistributedSampler(data)))
        with pytest.raises(es.EquishardError, match="different batches"):
            list(accelerator.prepare(DataLoader(data + dist.get_rank(), 2)))
        with pytest.raises(es.EquishardError, match="already stands for the whole batch"):
            dist.all_reduce(next(iter(accelerator.prepare(DataLoader(data, 2)))))


def test_refusals(ranks):
    ranks.run(2, _refusals)


def _load_within_an_update(folder, plan):
    accelerator = accelerator_of(plan, gradient_accumulation_steps=2)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
    start = {name: p.detach().clone() for name, p in model.named_parameters()}
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.5)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(torch.randn(23, 3), rows_for(plan)))
    for number, x in enumerate(loader):
        if number == 1:
            accelerator.save_state(folder)
        if number == 3:
            accelerator.load_state(folder)
        with accelerator.accumulate(model):
            accelerator.backward(model(x).square().mean())
            optimizer.step()
            optimizer.zero_grad()
    return {name: p.detach().clone() for name, p in model.named_parameters()}, start


def _compare_a_load_within_an_update(folder, zero):
    weights, start = alone(_load_within_an_update, folder)
    with support.as_under_torchrun():
        got, _ = _load_within_an_update(folder / "ours", es.Plan(zero=zero))
    support.assert_same_update(got, weights, start)


@pytest.mark.parametrize("zero", [1, 3])
def test_a_load_within_an_update_keeps_its_gradients(ranks, tmp_path, zero):
    ranks.run(2, _compare_a_load_within_an_update, tmp_path, zero)
