"""A whole training step of a random Llama: forward, backward, clipping and fp32 AdamW, always on the same batch."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from equishard.backends import torch as backend
from equishard.backends.torch.utils.devices import to_device
from equishard.backends.torch.utils.torch_compat import ATTENTION_OPERATORS
from equishard.mesh import Mesh
from equishard.plan import FPDT, Offload, Plan
from equishard.research.bench.peers import start_deepspeed
from equishard.research.bench.records import Size, Trial, Unavailable

ADAMW: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
CLIP = 1.0

Step = Callable[[dict[str, Any]], tuple[Tensor, Any]]
"""A batch → the loss, and the gradients' norm before clipping."""


def ours(
    size: Size,
    device: torch.device,
    fpdt: bool = False,
    offload: bool = False,
    fp32_gradients: bool = True,
    divide_experts: bool = False,
    whole_logits: bool = False,
    device_budget: int | None = None,
    **settings: Any,
) -> Trial:
    """Without `fp32_gradients`, gradients add up in the compute precision, as FSDP2's do on one rank.

    With `whole_logits` the loss is not tiled. `settings` are further fields of the plan.
    """
    plan = Plan(
        mesh=Mesh(expert=size.ranks if divide_experts else 1),
        zero=3,
        precision=size.precision,
        reduce_dtype=None if fp32_gradients else size.precision,
        fpdt=FPDT(chunk=size.chunk, device_budget=device_budget) if fpdt else None,
        offload=Offload(optimizer="cpu" if offload else None),
        **settings,
    )
    model = backend.shard(llama(size, device), plan)
    optimizer = backend.optimizer(model, torch.optim.AdamW, max_grad_norm=CLIP, **ADAMW)

    def step(batch: dict[str, Any]) -> tuple[Tensor, Any]:
        loss = model(**batch, **{"return_logits": True} if whole_logits else {}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss, optimizer.grad_norm

    return training_trial(
        step, size, device, "this size computes and adds in fp32" if plan.reduce_dtype == "fp32" else ""
    )


def plain(size: Size, device: torch.device) -> Trial:
    """The model as it is, on one rank."""
    return training_trial(_plain_step(llama(size, device)), size, device)


def ddp(size: Size, device: torch.device) -> Trial:
    model = torch.nn.parallel.DistributedDataParallel(llama(size, device), gradient_as_bucket_view=True)
    return training_trial(_plain_step(model), size, device)


def fsdp2(
    size: Size, device: torch.device, liger: bool = False, recompute: str | None = None, chunked_loss: bool = False
) -> Trial:
    """`recompute` checkpoints each block: "all" of it, or all "but attention".

    `chunked_loss` takes the place of Liger's loss with torch alone: the logits of 128K tokens would not fit 80 GB.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = llama(size, device)
    note = _apply_liger(model, device) if liger else ""
    if chunked_loss:
        model.forward = functools.partial(_forward_with_chunked_loss, model, size.chunk // 4)
        note = "the loss is computed in chunks, and again in backward"
    options: dict[str, Any] = {"use_reentrant": False}
    if recompute == "but attention":
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, list(ATTENTION_OPERATORS))
    for block in model.model.layers if recompute else ():
        block.forward = functools.partial(checkpoint, block.forward, **options)
    mesh = init_device_mesh(device.type, (size.ranks,))
    # One rank adds nothing up, so it needs no fp32 copy of the gradients for the reduction.
    policy = MixedPrecisionPolicy(size.dtype, torch.float32 if size.ranks > 1 else None, cast_forward_inputs=False)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return training_trial(_plain_step(model), size, device, note)


def transformers_experts(size: Size, device: torch.device) -> Trial:
    """transformers' own expert parallelism, with FSDP2 for the other weights. It loads only from a folder."""
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    if not hasattr(DistributedConfig, "ep_size"):
        raise Unavailable("this transformers has no DistributedConfig.ep_size")
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        llama(size, device).save_pretrained(folder[0])
        dist.barrier()
        split = DistributedConfig(fsdp_size=size.ranks, ep_size=size.ranks)
        model = AutoModelForCausalLM.from_pretrained(folder[0], distributed_config=split).train()
        dist.barrier()
    # Its experts and its other weights are on different device meshes, which one fused call cannot mix.
    meshes: dict[Any, list[Tensor]] = {}
    for parameter in model.parameters():
        meshes.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    optimizer = torch.optim.AdamW([{"params": group} for group in meshes.values()], fused=True, **ADAMW)

    def step(batch: dict[str, Any]) -> tuple[Tensor, Any]:
        loss = model(**batch).loss
        loss.backward()
        norms = [torch.nn.utils.get_total_norm([p.grad for p in group]) for group in meshes.values()]  # type: ignore[misc]
        norm = torch.stack([getattr(one, "full_tensor", one.clone)() for one in norms]).norm()
        for group in meshes.values():
            torch.nn.utils.clip_grads_with_norm_(group, CLIP, norm)
        optimizer.step()
        optimizer.zero_grad()
        return loss, norm

    return training_trial(step, size, device)


def deepspeed(
    size: Size, device: torch.device, stage: int = 3, liger: bool = False, long: bool = False, offload: bool = False
) -> Trial:
    """`long` adds the rest of ALST's recipe (arXiv 2506.13996): a tiled MLP, and checkpoints on the host."""
    library = start_deepspeed(device)
    model = llama(size, device)
    note = _apply_liger(model, device) if liger else ""
    if long:
        for block in model.model.layers:
            block.mlp.forward = functools.partial(_tiled, block.mlp, block.mlp.forward, size.chunk)
            block.forward = functools.partial(_checkpoint_on_host, block.forward)
    zero: dict[str, Any] = {"stage": stage, "overlap_comm": device.type == "cuda"}
    config = {
        "train_micro_batch_size_per_gpu": size.rows,
        "gradient_clipping": CLIP,
        "bf16": {"enabled": size.precision == "bf16"},
        "zero_optimization": zero,
    }
    optimizer = None
    if offload:  # DeepSpeed then builds its own CPU Adam
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": device.type == "cuda"}
        config["optimizer"] = {"type": "AdamW", "params": ADAMW}
    else:
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)
    engine, *_ = library.initialize(
        model=model, model_parameters=list(model.parameters()), optimizer=optimizer, config=config
    )

    def step(batch: dict[str, Any]) -> tuple[Tensor, Any]:
        loss = engine(**batch).loss
        engine.backward(loss)
        engine.step()
        return loss, engine.get_global_grad_norm()

    return training_trial(step, size, device, note)


def llama_config(size: Size) -> Any:
    from transformers import LlamaConfig, MixtralConfig

    config = functools.partial(MixtralConfig, num_local_experts=size.experts) if size.experts else LlamaConfig
    return config(
        hidden_size=size.hidden,
        intermediate_size=size.mlp,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.kv_heads,
        vocab_size=size.vocabulary,
        tie_word_embeddings=size.tied,
        max_position_embeddings=size.tokens,
        use_cache=False,
        attn_implementation="sdpa",
    )


def llama(size: Size, device: torch.device) -> Any:
    """In fp32, with weights that `size.dtype` holds exactly, so that every contender starts from the same."""
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(llama_config(size))
    for parameter in model.parameters():
        parameter.data.copy_(parameter.data.to(size.dtype))
    return model.train()


def _plain_step(model: Any) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)

    def step(batch: dict[str, Any]) -> tuple[Tensor, Any]:
        loss = model(**batch).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return loss, getattr(norm, "full_tensor", lambda: norm)()

    return step


def _apply_liger(model: Any, device: torch.device) -> str:
    if device.type != "cuda":
        return "without Liger, which needs a GPU"
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(model=model)
    return ""


def _forward_with_chunked_loss(model: Any, chunk: int, input_ids: Tensor, labels: Tensor) -> Any:
    from transformers.modeling_outputs import CausalLMOutput

    def summed_loss(hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(model.lm_head(hidden).float(), targets, reduction="sum")

    hidden = model.model(input_ids).last_hidden_state[:, :-1].flatten(0, 1)
    targets = labels[:, 1:].flatten()
    chunks = zip(hidden.split(chunk), targets.split(chunk), strict=True)
    losses = [checkpoint(summed_loss, *pair, use_reentrant=False) for pair in chunks]
    return CausalLMOutput(loss=torch.stack(losses).sum() / len(targets))


def _tiled(mlp: Any, forward: Callable[[Tensor], Tensor], chunk: int, hidden: Tensor) -> Tensor:
    from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledMLP

    return TiledMLP.apply(lambda _, x: forward(x), mlp, hidden, -(-hidden.shape[1] // chunk), list(mlp.parameters()))


def _checkpoint_on_host(forward: Callable[..., Tensor], hidden: Tensor, **kwargs: Any) -> Tensor:
    with torch.autograd.graph.save_on_cpu(pin_memory=hidden.is_cuda):
        return checkpoint(functools.partial(forward, **kwargs), hidden, use_reentrant=True)


def random_rows(size: Size, rank: int) -> Tensor:
    return torch.randint(size.vocabulary, (size.rows, size.tokens), generator=torch.Generator().manual_seed(rank))


def training_trial(step: Step, size: Size, device: torch.device, note: str = "", seed: int | None = None) -> Trial:
    """Without a `seed`, each rank has rows of its own."""
    tokens = random_rows(size, dist.get_rank() if seed is None else seed)
    batch = {"input_ids": tokens, "labels": tokens}
    index = torch.arange(size.tokens).expand_as(tokens)
    length = round(size.tokens * (1 - size.padding))
    if size.document:
        batch["position_ids"] = index % size.document
    if size.padding:
        batch |= {"attention_mask": (index < length).long(), "labels": tokens.masked_fill(index >= length, -100)}
    batch = {key: to_device(value, device) for key, value in batch.items()}

    def run() -> dict[str, Tensor]:
        loss, norm = step(batch)
        return {"loss": loss.detach(), "grad_norm": torch.as_tensor(norm)}

    blocks = size.layers * size.hidden * (2 * size.hidden + 2 * size.kv_heads * size.dim + size.experts)
    feed_forward = size.layers * size.hidden * 3 * size.mlp
    used, held = blocks + feed_forward * (2 if size.experts else 1), blocks + feed_forward * max(size.experts, 1)
    head, norms = size.vocabulary * size.hidden, (2 * size.layers + 1) * size.hidden
    flops = 6 * size.rows * length * (used + head + size.layers * size.hidden * ((size.document or length) + 1))
    return Trial(run, ("loss",), flops=flops, parameters=held + norms + head * (2 - size.tied), note=note)
