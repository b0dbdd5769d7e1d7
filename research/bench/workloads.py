"""The workloads, their contenders and their targets."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from equishard.research.bench import attention, own_model, pipelines, tokenwise, trainers, training
from equishard.research.bench.records import OURS, Contender, Row, Size, Target, Trial, Workload

K = 1024
TINY = Size(
    tokens=64, hidden=64, mlp=96, layers=2, heads=4, kv_heads=2, vocabulary=128, chunk=16, window=8, precision="fp32"
)


def speed(row: Row, other: Row) -> float:
    return other.wall / row.wall


def cpu_speed(row: Row, other: Row) -> float:
    return other.cpu / row.cpu


def cpu_time_share(row: Row, other: Row) -> float:
    return row.cpu / other.cpu


def time_share(row: Row, other: Row) -> float:
    return row.wall / other.wall


def bandwidth_share(row: Row, other: Row) -> float:
    return (row.traffic / row.wall) / (other.traffic / other.wall)


def host_share(row: Row, other: Row) -> float:
    return row.peak_host / other.peak_host


def device_share(row: Row, other: Row) -> float | None:
    return row.peak_device / other.peak_device if row.peak_device and other.peak_device else None


def growth(short: Row, long: Row) -> float | None:
    """KiB of device memory for each further token."""
    if not (short.peak_device and long.peak_device):
        return None
    return (long.peak_device - short.peak_device) / (long.size.tokens - short.size.tokens) / K


def resting_bytes(row: Row) -> float | None:
    return None if row.resting_device is None else row.resting_device / row.parameters


def _faster(peer: str, least: float | None) -> Target:
    return Target(f"speed ÷ {peer}'s", speed, (OURS, peer), least=least)


_LIGER, _DEEPSPEED = ("liger_kernel",), ("deepspeed",)

_FPDT = Contender(OURS, partial(training.ours, fpdt=True))
_LEAN_FPDT = Contender(OURS, partial(training.ours, fpdt=True, device_budget=0))
_A = Contender("A", partial(training.fsdp2, liger=True, recompute="all"), needs=_LIGER)
_B = Contender("B", partial(training.fsdp2, liger=True, recompute="but attention"), needs=_LIGER)
_C = Contender("C", partial(training.deepspeed, liger=True, long=True), needs=_DEEPSPEED + _LIGER)

# These need only torch. They are weaker peers than A and B, so figures against them are shown and never judged.
_TORCH_A = Contender("torch-only A", partial(training.fsdp2, chunked_loss=True, recompute="all"))
_TORCH_B = Contender("torch-only B", partial(training.fsdp2, chunked_loss=True, recompute="but attention"))

_BF16_GRADIENTS = Contender(f"{OURS}, bf16 gradients", partial(training.ours, fp32_gradients=False))

_LENGTHS: dict[str, Callable[[Size], Size]] = {
    "half length": lambda size: replace(size, tokens=size.tokens // 2),
    "full length": lambda size: size,
}
_LONGEST = replace(_LEAN_FPDT, case="8× length, 2 layers", resize=lambda s: replace(s, tokens=8 * s.tokens, layers=2))

_MASKED_BATCHES: dict[str, Callable[[Size], Size]] = {
    "one document": lambda size: size,
    "16 documents": lambda size: replace(size, document=size.tokens // 16),
    "full rows": lambda size: replace(size, rows=4, tokens=size.tokens // 4),
    "half padding": lambda size: replace(size, rows=4, tokens=size.tokens // 4, padding=0.5),
}

_KERNELS: dict[str, tuple[Callable[..., Trial], tuple[str, ...]]] = {
    "RMSNorm": (tokenwise.norm, ("torch", "Liger")),
    "RoPE": (tokenwise.rotary, ("torch", "Liger")),
    "SwiGLU": (tokenwise.swiglu, ("torch", "Liger")),
    "loss": (tokenwise.loss, ("torch", "Liger")),
    "accumulate": (tokenwise.accumulate, ()),
    "AdamW": (tokenwise.adamw, ("torch",)),
    "merge": (tokenwise.merge, ("torch",)),
}


def _kernel_contenders() -> Iterator[Contender]:
    yield Contender("torch", tokenwise.copy, "copy")
    for case, (build, peers) in _KERNELS.items():
        yield Contender(OURS, partial(build, variant="ours"), case)
        for peer in peers:
            yield Contender(peer, partial(build, variant=peer.lower()), case, needs=_LIGER if peer == "Liger" else ())


def _kernel_targets() -> Iterator[Target]:
    for case, (_, peers) in _KERNELS.items():
        own, liger = f"{case}: {OURS}", "Liger" in peers
        if liger:
            yield Target(f"{case}: speed ÷ Liger's", speed, (own, f"{case}: Liger"), least=1)
        if case != "loss":  # its matrix products bound it, not the memory
            yield Target(f"{case}: bandwidth ÷ a copy's", bandwidth_share, (own, "copy: torch"), 0.85, None, liger)


def _mask_contenders() -> Iterator[Contender]:
    for mask in attention.MASKS:
        yield Contender(OURS, partial(attention.masked_ours, mask=mask), mask)
        if mask == "causal":
            yield Contender("cuDNN", attention.masked_cudnn, mask)
        else:
            yield Contender(f"{OURS} kernel", partial(attention.masked_kernel, mask=mask), mask)
            yield Contender("FlexAttention", partial(attention.masked_flex, mask=mask), mask)


def _mask_targets() -> Iterator[Target]:
    for mask, most in (("window", 0.15), ("documents", 0.10)):
        yield Target(f"{mask}: time ÷ causal's", time_share, (f"{mask}: {OURS}", f"causal: {OURS}"), most=most)
        labels = (f"{mask}: {OURS} kernel", f"{mask}: FlexAttention")
        yield Target(f"{mask}: the kernel's speed ÷ FlexAttention's", speed, labels, least=1)


def _short_step_targets(
    peer: str, least_speed: float | None = None, most_memory: float | None = None
) -> Iterator[Target]:
    """The same goals for our default, which keeps gradients in fp32, and for bf16 gradients like the peer's."""
    for prefix, own in (("", OURS), ("bf16 gradients: ", _BF16_GRADIENTS.name)):
        yield Target(f"{prefix}speed ÷ {peer}'s", speed, (own, peer), least=least_speed)
        yield Target(f"{prefix}peak device memory ÷ {peer}'s", device_share, (own, peer), most=most_memory)


_TRAINERS = (
    Contender(f"{OURS} Trainer", trainers.trainer, needs=("accelerate",)),
    Contender(f"{OURS} SFTTrainer", partial(trainers.trainer, sft=True), needs=("trl",)),
    Contender("our plain loop", training.ours),
)
_TRAINER_TARGETS = tuple(
    Target(f"{one.name.split()[1]}: time ÷ our plain loop's", time_share, (one.name, "our plain loop"), most=1.05)
    for one in _TRAINERS[:2]
)
_SMALL_LLAMA = Size(
    tokens=256, ranks=2, hidden=512, mlp=1376, layers=8, heads=8, vocabulary=8192, tied=False, precision="fp32"
)

# The most important come first: `make gpu` runs them in this order.
WORKLOADS = {
    "long-step": Workload(
        summary="A training step at 1 × 128K tokens, with chunks on the host",
        full=Size(tokens=128 * K),
        tiny=TINY,
        contenders=(_FPDT, _A, _B, _C, _TORCH_A, _TORCH_B),
        targets=(
            _faster("A", 1.2),
            _faster("B", 1),
            _faster("C", 1.25),
            _faster(_TORCH_A.name, None),
            _faster(_TORCH_B.name, None),
        ),
        steps=3,
    ),
    "memory": Workload(
        summary="Device memory from 64K to 128K tokens, and 1M tokens on 2 layers",
        full=Size(tokens=128 * K),
        tiny=TINY,
        contenders=(
            *(
                replace(c, case=case, resize=resize)
                for case, resize in _LENGTHS.items()
                for c in (_LEAN_FPDT, _A, _B, _TORCH_A, _TORCH_B)
            ),
            _LONGEST,
        ),
        targets=(
            *(
                Target(f"{name}: KiB a token", growth, tuple(f"{case}: {name}" for case in _LENGTHS), most=most)
                for name, most in ((OURS, 8), ("A", None), ("B", None), (_TORCH_A.name, None), (_TORCH_B.name, None))
            ),
            Target("most tokens run, in K", lambda row: row.size.tokens / K, (_LONGEST.label,), least=1024),
        ),
        warmup=1,
        steps=1,
    ),
    "short-step": Workload(
        summary="A training step at 4 × 4K tokens, without recomputation",
        full=Size(rows=4, tokens=4 * K),
        tiny=replace(TINY, rows=4, tokens=16),
        contenders=(
            Contender(OURS, training.ours),
            _BF16_GRADIENTS,
            Contender("A", partial(training.fsdp2, liger=True), needs=_LIGER),
            Contender(_TORCH_A.name, training.fsdp2),
        ),
        targets=(*_short_step_targets("A", least_speed=1.05, most_memory=1), *_short_step_targets(_TORCH_A.name)),
        warmup=3,
        steps=10,
    ),
    "masked-step": Workload(
        summary="A training step on 16K tokens without FPDT: one row, whole or packed, and four rows, full or padded",
        full=Size(tokens=16 * K),
        tiny=TINY,
        contenders=tuple(
            Contender(name, build, case, resize)
            for case, resize in _MASKED_BATCHES.items()
            for name, build in ((OURS, training.ours), (_TORCH_A.name, training.fsdp2))
        ),
        targets=tuple(
            Target(f"{case}: time ÷ that of {whole}", time_share, (f"{case}: {OURS}", f"{whole}: {OURS}"), most=most)
            for case, whole, most in (("16 documents", "one document", 0.75), ("half padding", "full rows", 0.65))
        ),
        warmup=3,
    ),
    "attention-layer": Workload(
        summary="One attention layer with its projections at 128K tokens, with offload",
        full=Size(tokens=128 * K, hidden=4096),
        tiny=TINY,
        contenders=(
            Contender(OURS, attention.layer_ours),
            Contender("cuDNN", attention.layer_cudnn),
            Contender("DeepSpeed FPDT", attention.layer_deepspeed, needs=_DEEPSPEED),
        ),
        targets=(_faster("DeepSpeed FPDT", 1.7), Target("time ÷ cuDNN's", time_share, (OURS, "cuDNN"), most=1.05)),
    ),
    "masked-attention": Workload(
        summary="Attention alone at 128K tokens: causal, a 4K window, and 32 packed 4K documents",
        full=Size(tokens=128 * K, hidden=4096),
        tiny=TINY,
        contenders=tuple(_mask_contenders()),
        targets=tuple(_mask_targets()),
        counts=attention.skipped_blocks,
    ),
    "kernels": Workload(
        summary="Each token-wise kernel on 64K tokens, and the loss on 16K",
        full=Size(tokens=64 * K),
        tiny=TINY,
        contenders=tuple(_kernel_contenders()),
        targets=tuple(_kernel_targets()),
        steps=10,
    ),
    "offload": Workload(
        summary="The step at 4 × 4K tokens, with the optimizer on the CPU",
        full=Size(rows=4, tokens=4 * K),
        tiny=replace(TINY, rows=4, tokens=16),
        contenders=(
            Contender(OURS, partial(training.ours, offload=True)),
            Contender(
                "ZeRO-Offload",
                partial(training.deepspeed, stage=2, liger=True, offload=True),
                needs=_DEEPSPEED + _LIGER,
            ),
        ),
        targets=(
            _faster("ZeRO-Offload", 1),
            Target("device bytes a parameter between steps", resting_bytes, (OURS,), most=2.5),
        ),
        warmup=3,
    ),
    "trainers": Workload(
        summary="The step at 4 × 4K tokens, under Trainer and SFTTrainer",
        full=Size(rows=4, tokens=4 * K),
        tiny=replace(TINY, rows=4, tokens=16),
        contenders=_TRAINERS,
        targets=_TRAINER_TARGETS,
        modelled=False,
        warmup=3,
        steps=10,
    ),
    "cpu-ranks": Workload(
        summary="A 34M-parameter Llama at stage 3 on 2 CPU ranks, with 256 tokens and one thread each",
        full=_SMALL_LLAMA,
        tiny=replace(TINY, ranks=2, tokens=16, tied=False),
        contenders=(
            Contender(OURS, training.ours),
            Contender("DDP", training.ddp),
            Contender("FSDP2", training.fsdp2),
            Contender("DeepSpeed", training.deepspeed),
        ),
        targets=(
            _faster("FSDP2", 1.4),
            _faster("DeepSpeed", 1.4),
            Target("peak resident memory ÷ DDP's", host_share, (OURS, "DDP"), most=1),
            *(Target(f"speed ÷ {peer}'s, by CPU time", cpu_speed, (OURS, peer)) for peer in ("FSDP2", "DeepSpeed")),
        ),
        gpu=False,
        steps=6,
        rounds=2,
    ),
    "cpu-trainers": Workload(
        summary="The step of cpu-ranks, under Trainer and SFTTrainer",
        full=_SMALL_LLAMA,
        tiny=replace(TINY, ranks=2, tokens=16, tied=False),
        contenders=_TRAINERS,
        targets=_TRAINER_TARGETS,
        gpu=False,
        steps=6,
        rounds=2,
    ),
    "cpu-experts": Workload(
        summary="A 53M-parameter Mixtral, 94% of it in experts, on 2 CPU ranks with 256 tokens and one thread each",
        full=replace(_SMALL_LLAMA, hidden=256, mlp=512, layers=4, experts=32, vocabulary=4096),
        tiny=replace(TINY, ranks=2, tokens=16, tied=False, experts=4),
        contenders=(
            Contender(OURS, partial(training.ours, divide_experts=True)),
            Contender("our ZeRO-3", training.ours),
            Contender("transformers", training.transformers_experts),
        ),
        targets=(_faster("our ZeRO-3", 1.5), _faster("transformers", 1)),
        gpu=False,
        steps=6,
        rounds=2,
    ),
    "cpu-pipeline": Workload(
        summary="The Llama of cpu-ranks in 2 stages with one thread each, on 8 micro-batches of 256 tokens",
        full=replace(_SMALL_LLAMA, rows=8),
        tiny=replace(TINY, ranks=2, rows=8, tokens=16, tied=False),
        contenders=(
            Contender(OURS, pipelines.ours),
            Contender("torch pipelining", pipelines.torch_pipelining),
            Contender("one rank", training.plain, resize=partial(replace, ranks=1)),
        ),
        targets=(_faster("torch pipelining", 1), _faster("one rank", 1.5)),
        gpu=False,
        steps=5,
        rounds=2,
    ),
    "host-overhead": Workload(
        summary="The CPU time of a stage-3 step on one rank, with 64 layers so small that only overhead counts",
        full=replace(TINY, tokens=16, hidden=32, mlp=64, layers=64),
        tiny=replace(TINY, tokens=16, hidden=32, mlp=64),
        contenders=(
            Contender(OURS, training.ours),
            Contender("plain loop", training.plain),
            Contender("FSDP2", training.fsdp2),
        ),
        targets=(
            Target("CPU time ÷ the plain loop's", cpu_time_share, (OURS, "plain loop"), most=1.3),
            Target("FSDP2: CPU time ÷ the plain loop's", cpu_time_share, ("FSDP2", "plain loop")),
        ),
        gpu=False,
        warmup=3,
        steps=10,
        rounds=3,
    ),
    "host-overhead-own": Workload(
        summary="The same for a GPT in plain torch, whose batch is parts, from its third step",
        full=replace(TINY, rows=2, tokens=8, hidden=32, mlp=64, layers=64),
        tiny=replace(TINY, rows=2, tokens=8, hidden=32, mlp=64),
        contenders=(Contender(OURS, own_model.ours), Contender("plain loop", own_model.plain)),
        targets=(Target("CPU time ÷ the plain loop's", cpu_time_share, (OURS, "plain loop"), most=1.3),),
        gpu=False,
        warmup=2,
        steps=10,
        rounds=3,
    ),
}
