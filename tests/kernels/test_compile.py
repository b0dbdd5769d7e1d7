"""The kernels build for real GPUs. A stand-in driver names the GPU, so each call takes Triton's own path from the
arguments to the machine code, and stops just short of the launch."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from equishard.kernels import attention_launch, runtime
from equishard.kernels.adamw import adamw_step_
from equishard.kernels.attention import BlockMask, attention_backward, attention_forward
from equishard.kernels.dequantize import dequantize
from equishard.kernels.glu import glu
from equishard.kernels.loss import linear_cross_entropy
from equishard.kernels.merge import add_up, merge, merge_
from equishard.kernels.norm import add_and_rms_norm, rms_norm
from equishard.kernels.rope import rope
from tests.kernels.support import with_gradients

SHARED_KIB = {80: 99, 86: 99, 90: 227, "gfx942": 64}
"""What one program may use. sm_80 allows 163 KiB, but its tilings also serve the GPUs that allow 99."""


@pytest.fixture
def gpu(monkeypatch):
    """gpu(arch) returns the list to which the kernels of later calls are added.

    `arch` is the compute capability of an NVIDIA GPU, or the name of an AMD one.
    """
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    def choose(arch):
        built, run, amd = [], triton.JITFunction.run, arch == "gfx942"
        driver = SimpleNamespace(
            get_current_device=lambda: f"gpu {arch}",
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("hip", arch, 64) if amd else GPUTarget("cuda", arch, 32),
        )

        def build(kernel, *args, warmup, **settings):
            built.append(run(kernel, *args, warmup=True, **settings))
            assert built[-1].asm["hsaco" if amd else "cubin"]
            assert built[-1].metadata.shared <= SHARED_KIB[arch] * 1024
            assert built[-1].metadata.num_warps * built[-1].metadata.target.warp_size <= 1024

        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(triton.JITFunction, "run", build)
        monkeypatch.setattr(runtime, "supported", lambda device: True)
        monkeypatch.setattr(attention_launch, "is_hopper", lambda device: arch == 90)
        monkeypatch.setattr(torch.version, "hip", "7.0" if amd else None)
        return built

    return choose


def call_attention(tokens, dim, dtype=torch.bfloat16, extras=False):
    q, k = torch.zeros(2, tokens, 4, dim, dtype=dtype), torch.zeros(2, tokens + 1, 2, dim, dtype=dtype)
    bound = torch.arange(2 * tokens, dtype=torch.int32)[None, tokens:]
    more = {"valid": k[:, :, 0, 0] == 0, "softcap": 30, "dropout": 1 / (tokens + 1), "seed": tokens} if extras else {}
    mask = BlockMask(bound - 9, bound, query_offset=tokens, key_offset=tokens - 1, **more)
    attention_backward(q, q, k, k, *attention_forward(q, k, k, mask, 0.1), mask, 0.1)


def call_the_others(tokens, dtype=torch.bfloat16, extras=False):
    x, heads = torch.zeros(2, tokens, 2048, dtype=dtype), torch.zeros(2, tokens, 8, 64, dtype=dtype)
    table, lse = torch.zeros(2, tokens, 32 if extras else 64, dtype=dtype), torch.zeros(2, 8, 2 * tokens)
    running = torch.zeros(2, 8, tokens, dtype=torch.float32 if extras else torch.float64)
    merge_(heads.float(), running, heads, lse[..., tokens:])
    merge([(heads, lse[..., tokens:])] * 5, dtype)
    add_up([heads.float(), heads, heads], dtype)
    with_gradients(rms_norm, x, x[0, 0], eps=1e-6, round_first=not extras)
    with_gradients(lambda *tensors: torch.stack(add_and_rms_norm(*tensors, 1e-6)), x, x, x[0, 0])
    with_gradients(rope, heads.transpose(1, 2), cos=table, sin=table)
    with_gradients(glu, x, activation="gelu_tanh" if extras else "silu")
    hidden, labels = heads[0, :, 0], torch.zeros(tokens, dtype=torch.long)
    weight = hidden.new_zeros(8200 + tokens, 64)
    linear_cross_entropy(hidden, weight, None, labels, token_weights=labels + 1.0, softcap=30 if extras else None)
    terms = {"token_weights": labels + 1.0, "entropy_terms": torch.zeros(tokens, 2), "summary": torch.zeros(4, tokens)}
    linear_cross_entropy(hidden, weight, None, labels, **terms, softcap=30 if extras else None)
    adamw_step_(
        *(torch.zeros(tokens) for _ in range(4)), torch.tensor(1.0), torch.zeros(tokens, dtype=dtype),
        lr=tokens, beta1=0.9, beta2=0.99, eps=1e-8, weight_decay=0, grad_scale=lse[0, 0, 1], skip=torch.tensor(False),
    )  # fmt: skip


def slow(arch):
    return pytest.param(arch, marks=pytest.mark.slow)


@pytest.mark.parametrize("arch", [slow(80), 90, "gfx942"])
@pytest.mark.sample(1)
def test_attention_builds_once_for_all_lengths_offsets_and_seeds(gpu, arch):
    built = gpu(arch)
    for tokens in (32, 1, 17, 300):
        call_attention(tokens, 128, extras=arch == 80)
    assert len(set(built)) == 3
    for kernel in built[:3]:
        if arch == "gfx942":
            assert "v_mfma" in kernel.asm["amdgcn"]
        else:
            assert ("wgmma.mma_async" if arch == 90 else "mma.sync") in kernel.asm["ptx"]
            assert "cp.async" in kernel.asm["ptx"]


@pytest.mark.parametrize("arch", [slow(80), 90, slow("gfx942")])
def test_the_others_build_once_for_all_lengths_with_vector_loads(gpu, arch):
    built = gpu(arch)
    for tokens in (32, 1, 17):
        call_the_others(tokens, extras=arch == 80)
    assert len(set(built)) == 16
    # An AMD warp has twice the threads, so each may load 8 bytes instead of 16.
    language, load = ("amdgcn", "_load_dwordx") if arch == "gfx942" else ("ptx", "ld.global.v4")
    for kernel in set(built):
        assert load in kernel.asm[language], kernel.name


@pytest.mark.parametrize(("hip", "capability", "hopper"), [(None, (9, 0), True), ("7.0", (9, 4), False)])
def test_an_mi300_is_not_taken_for_hopper(monkeypatch, hip, capability, hopper):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert attention_launch.is_hopper(torch.device("cuda")) == hopper


def test_sizes_and_strides_past_32_bits_arrive_whole(gpu):
    built = gpu(90)
    x = torch.empty(2, 2**21, 8, 128, dtype=torch.bfloat16, device="meta")
    table, flat = x[:, :, 0], x.view(-1).float()
    add_up([flat, flat], flat.dtype)
    rope(x.transpose(1, 2), table, table)
    settings = {"lr": 1, "beta1": 0.9, "beta2": 0.99, "eps": 1, "weight_decay": 0}
    adamw_step_(flat, flat, flat, flat, flat[0], None, **settings, grad_scale=flat[0], skip=flat[0].bool())
    widths = [kernel.src.signature[name] for kernel, name in zip(built, ("size", "x_row", "size"), strict=True)]
    assert widths == ["i64"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("arch", SHARED_KIB)
@pytest.mark.parametrize("dtype", runtime.DTYPES, ids=str)
@pytest.mark.parametrize("extras", [False, True])
def test_every_tiling_fits_its_gpu(gpu, arch, dtype, extras):
    built = gpu(arch)
    for dim in (64, 128, 256):
        call_attention(32, dim, dtype, extras)
    call_the_others(32, dtype, extras)
    dk_and_dv_apart = arch == 90 and dtype != torch.float32
    assert len(set(built)) == 3 * 3 + dk_and_dv_apart + 16


@pytest.mark.slow
def test_every_module_imports_and_runs_without_triton():
    program = """
import importlib, pkgutil, sys, torch
sys.modules["triton"] = None
import equishard.kernels as kernels
for module in pkgutil.iter_modules(kernels.__path__):
    importlib.import_module(f"equishard.kernels.{module.name}")
assert not kernels.runtime.supported(torch.device("cuda"))
assert kernels.norm.rms_norm(torch.full((4,), 3.0), torch.ones(4), 0).tolist() == [1] * 4
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


@pytest.mark.slow
@pytest.mark.parametrize("arch", [86, 90])
def test_heads_of_512_fit(gpu, arch):
    built = gpu(arch)
    call_attention(32, 512)
    assert len(built) >= 3


@pytest.mark.parametrize("arch", [slow(80), 90, slow("gfx942")])
def test_dequantize_builds_once_for_any_number_of_rows(gpu, arch):
    built = gpu(arch)
    for rows in (32, 1, 17):
        codes = torch.zeros(rows, 2048, dtype=torch.uint8)
        dequantize(codes, torch.zeros(rows, 64), torch.zeros(256, 2), (1, 64), 4096, torch.bfloat16)
    assert len(set(built)) == 1
