"""Folders of small quantised models, and their references: bitsandbytes itself, and transformers' dequantisers."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from equishard import FPDT, Mesh, Offload, Plan
from equishard.backends import torch as backend
from tests.torch.support import assert_same, build, make_batch, plain_gradients, plain_loss

# Over two tensor ranks, each cut of the inputs falls inside a block of 64: at 48 of 96, and at 96 of 192.
WIDE = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4, "head_dim": 24}

PLANS = {
    "alone": Plan(),
    "zero3": Plan(zero=3, checkpointing=True),
    "offload": Plan(zero=3, offload=Offload(optimizer="cpu", parameters="disk")),
    "tensor": Plan(mesh=Mesh(tensor=2), zero=3),
    "sequence_split": Plan(mesh=Mesh(tensor=2), sequence_split=True),
    "sequence": Plan(mesh=Mesh(sequence=2), zero=1),
    "fpdt": Plan(mesh=Mesh(sequence=2), zero=3, fpdt=FPDT(chunk=6)),
    "pipeline": Plan(mesh=Mesh(pipeline=2)),
}
WITH_EXPERTS = PLANS | {"expert": Plan(mesh=Mesh(data=2, expert=2), zero=3)}


def four_bits(format="nf4", double=True, **settings):
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=format, bnb_4bit_use_double_quant=double, **settings
    )


def saved(folder, family="llama", dtype=torch.float32, **changes):
    build(family, dtype, **changes).save_pretrained(folder)
    return folder


def in_bitsandbytes(folder, config=None):
    settings = {} if config is None else {"quantization_config": config}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **settings)


def lora(**settings):
    import peft

    return peft.LoraConfig(**{"r": 3, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings)


def adapted(model, config=None):
    """With an adapter that is not zero."""
    import peft

    torch.manual_seed(0)
    model = peft.get_peft_model(model, config or lora())
    with torch.no_grad():
        for parameter in (parameter for name, parameter in model.named_parameters() if "lora_B" in name):
            parameter.normal_(std=0.1)
    return model.train()


def with_adapter_of(plain, model):
    with backend.gathered(model), torch.no_grad():
        for name, parameter in plain.named_parameters():
            if "lora_" in name:
                model.get_parameter(name).copy_(parameter)
    return model.train()


def assert_trains_alike(model, plain, steps=2):
    """Within 1e-5 of the largest gradient."""
    ours = backend.optimizer(model, torch.optim.SGD, lr=0.1)
    theirs = torch.optim.SGD([p for p in plain.parameters() if p.requires_grad], lr=0.1)
    for seed in range(steps):
        batch = make_batch(3, 17, "right", seed)
        expected = plain_loss(plain, batch)
        expected.backward()
        torch.testing.assert_close(backend.forward_backward(model, batch), expected, rtol=1e-5, atol=0)
        gradients = plain_gradients(plain)
        largest = max(float(gradient.abs().max()) for gradient in gradients.values())
        assert_same(backend.full_gradients(model), gradients, 1e-5 * min(largest, 1))
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()


def _rewrite(folder, change, quantization_config):
    tensors = load_file(folder / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for name in list(tensors):
        tensors |= change(name, tensors.pop(name), generator)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization_config}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def in_mxfp4(folder):
    """gpt-oss, in the layout of its release."""

    def change(name, tensor, generator):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return {name: tensor}
        blocks = len(tensor), tensor.shape[2], tensor.shape[1] // 32
        return {
            f"{name}_blocks": torch.randint(256, (*blocks, 16), generator=generator, dtype=torch.uint8),
            f"{name}_scales": torch.randint(120, 124, blocks, generator=generator, dtype=torch.uint8),
        }

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_local_experts": 3, "num_experts_per_tok": 2}
    saved(folder, "gpt_oss", sliding_window=5, **sizes)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return _rewrite(folder, change, {"quant_method": "mxfp4", "modules_to_not_convert": skipped})


def in_fp8(folder, block=(16, 16)):
    """Qwen3-MoE, with a tensor for each expert as in its release."""

    def change(name, tensor, generator):
        if not name.endswith("_proj.weight"):
            return {name: tensor}
        grid = [-(-size // side) for size, side in zip(tensor.shape, block, strict=True)]
        scales = (1 + torch.rand(grid, generator=generator)) / 200
        return {name: (tensor * 100).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}

    sizes = {"hidden_size": 32, "head_dim": 8, "moe_intermediate_size": 48, "num_experts": 3, "num_experts_per_tok": 2}
    saved(folder, "qwen3_moe", **sizes)
    return _rewrite(folder, change, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": list(block)})


def dequantized(folder):
    method = json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]
    kind = {"mxfp4": transformers.Mxfp4Config, "fp8": transformers.FineGrainedFP8Config}[method]
    settings = {"quantization_config": kind(dequantize=True), "dtype": torch.float32}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **settings).float()  # 5.17's experts are bf16
