"""Quantised weights and lean optimizers on the simulated GPU: results, and the memory of QLoRA at long context."""

import json
import warnings

import pytest
import torch

from equishard import FPDT, Mesh, Offload, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.comm.launch import start
from equishard.cost import Hardware, Workload, predict
from equishard.kernels import selfcheck
from equishard.quantization import bitsandbytes_settings
from equishard.research.bench.scaling import LLAMA_8B
from equishard.research.measuring import measure_architecture
from equishard.research.simulated_gpu import SimulatedRanks, current
from tests.sampling import slow
from tests.torch.optim.test_owners import Lars
from tests.torch.quantized.models import WIDE, adapted, dequantized, in_mxfp4, lora, saved, with_adapter_of
from tests.torch.support import make_batch, net, net_batches, plain_gradients, plain_loss, square_loss
from tests.torch.test_gpu import error, on_a_gpu

NF4 = bitsandbytes_settings("nf4")
LLAMA_3_8B = LLAMA_8B | {"max_position_embeddings": 131072, "dtype": "bfloat16"}


def as_close_as_decoded_weights(folder, config, mesh):
    start()
    targets = {} if config else {"target_modules": ["q_proj", "v_proj"]}
    if config:
        backend.export(
            folder / "decoded", backend.from_pretrained(folder, Plan(), quantization_config=config), dtype="fp32"
        )
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "decoded") if config else dequantized(folder)
    plain, batch = adapted(base, lora(**targets)), make_batch(2, 40)
    plain_loss(plain, batch).backward()
    expected, plan = (
        plain_gradients(plain),
        Plan(mesh=mesh, zero=3, precision="bf16", fpdt=FPDT(chunk=16, device_budget=0)),
    )
    packed = with_adapter_of(
        plain, backend.from_pretrained(folder, plan, lora=lora(**targets), quantization_config=config)
    )
    errors = []
    for model in (packed, backend.shard(plain, plan)):
        backend.forward_backward(model, batch)
        errors.append(error(backend.full_gradients(model), expected))
    assert errors[0] <= 1.5 * errors[1], errors
    assert any(
        use.name == "Triton dequantize" for use in selfcheck.verdicts().checked - set(selfcheck.verdicts().failed)
    )


@on_a_gpu
@pytest.mark.parametrize(("format", "mesh"), [("nf4", Mesh(tensor=2)), slow("mxfp4", Mesh(data=2, expert=2))], ids=str)
def test_bf16_gradients(gpu_ranks, tmp_path, format, mesh):
    pytest.importorskip("peft")
    if format == "nf4":
        pytest.importorskip("bitsandbytes")
    folder = saved(tmp_path, **WIDE) if format == "nf4" else in_mxfp4(tmp_path)
    gpu_ranks.run(2, as_close_as_decoded_weights, folder, NF4 if format == "nf4" else None, mesh)


def owners_step_as_the_plain_optimizer(cls, plan):
    start()
    plain = net(dtype=torch.float32)
    model = backend.shard(net(dtype=torch.float32), plan)
    ours, theirs = ([p for p in one.parameters() if p.ndim == 2] for one in (model, plain))
    optimizers = backend.optimizer(model, cls, ours, lr=0.01), cls(theirs, lr=0.01)
    for batch in net_batches(dtype=torch.float32):
        square_loss(model, backend.local_batch(model, batch)).backward()
        for name, gradient in backend.full_gradients(model).items():
            plain.get_parameter(name).grad = gradient
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
    assert error(backend.full_state_dict(model), plain.state_dict()) < 1e-3


@on_a_gpu
@pytest.mark.parametrize(
    ("cls", "plan"), [(torch.optim.Muon, Plan(zero=3)), (Lars, Plan(zero=2, offload=Offload(optimizer="cpu")))]
)
def test_owners(gpu_ranks, cls, plan):
    gpu_ranks.run(2, owners_step_as_the_plain_optimizer, cls, plan)


def peak_of_qlora(folder, plan, tokens):
    start()
    with warnings.catch_warnings(action="ignore"):
        model = backend.from_pretrained(folder, plan, lora=lora(r=16), quantization_config=NF4).train()
    optimizer = backend.optimizer(model, torch.optim.AdamW)
    for length in (2, tokens):  # the first step makes the optimizer's state
        ids = torch.zeros(1, length, dtype=torch.long)
        backend.forward_backward(model, {"input_ids": ids, "labels": ids})
        optimizer.step()
        optimizer.zero_grad()
    return current().take_report().peak_device_bytes


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_llama_3_8b_takes_128k_tokens_within_16_gib(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_8B))
    plan, tokens = Plan(precision="bf16", fpdt=FPDT(recompute=True, device_budget=0)), 131072
    with SimulatedRanks(values=False, timeout=3000) as ranks:
        (peak,) = ranks.run(1, peak_of_qlora, tmp_path, plan, tokens)
    model = measure_architecture(LLAMA_3_8B | {"quantization_config": NF4}, plan, lora=16)
    predicted = predict(model, plan, Workload(seq_len=tokens), Hardware()).peak
    print(f"Counted {peak / 2**30:.2f} GiB, predicted {predicted / 2**30:.2f} GiB")
    assert peak <= 16 * 2**30 and predicted == pytest.approx(peak, rel=0.15)
