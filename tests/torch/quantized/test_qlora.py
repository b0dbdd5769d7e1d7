"""QLoRA against the same bitsandbytes model in one process."""

import copy
import weakref
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from equishard import EquishardError, Mesh, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.quantized import bitsandbytes as ours
from equishard.backends.torch.quantized.weight import Source
from equishard.research.equivalence import Harness, verify
from tests.sampling import slow, slow_except
from tests.torch.quantized.models import (
    PLANS,
    WIDE,
    adapted,
    assert_trains_alike,
    four_bits,
    in_bitsandbytes,
    lora,
    saved,
    with_adapter_of,
)
from tests.torch.support import make_batch, plain_loss

bnb = pytest.importorskip("bitsandbytes")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("llama"), **WIDE)


def prepared(folder, config):
    import peft

    return adapted(peft.prepare_model_for_kbit_training(in_bitsandbytes(folder, config)))


def through_shard(folder, plan, config):
    assert_trains_alike(backend.shard(prepared(folder, config), plan), prepared(folder, config))


@pytest.mark.parametrize("plan", slow_except(PLANS, "tensor", "fpdt"))
def test_the_usual_script_under_each_axis(ranks, folder, plan):
    ranks.run(2, through_shard, folder, PLANS[plan], four_bits())


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gpt2", four_bits("fp4", False)),  # its layers are transposed, and its blocks run on from row to row
        slow("llama", four_bits("fp4")),  # a row of an odd length ends inside a byte
        slow("phi3", four_bits(double=False, bnb_4bit_quant_storage=torch.bfloat16)),
    ],
    ids=["gpt2", "llama", "phi3"],
)
def test_odd_sizes_on_tensor_ranks(ranks, tmp_path, family, config):
    ranks.run(2, through_shard, saved(tmp_path, family), PLANS["tensor"], config)


def through_from_pretrained(folder, plan, config):
    plain = adapted(in_bitsandbytes(folder, config))
    model = backend.from_pretrained(folder, plan, lora=lora(), quantization_config=config)
    assert_trains_alike(with_adapter_of(plain, model), plain)


@pytest.mark.parametrize("plan", slow_except(["zero3", "tensor", "pipeline"], "zero3"))
def test_quantising_while_reading(ranks, folder, plan):
    ranks.run(2, through_from_pretrained, folder, PLANS[plan], four_bits())


@pytest.mark.parametrize(("family", "double"), [("gpt2", True), slow("llama", True), slow("llama", False)])
def test_a_folder_that_bitsandbytes_saved(ranks, tmp_path, family, double):
    in_bitsandbytes(saved(tmp_path / "plain", family), four_bits(double=double)).save_pretrained(tmp_path / "nf4")
    ranks.run(2, through_from_pretrained, tmp_path / "nf4", PLANS["tensor"], None)


def test_one_weight_is_whole_at_a_time_and_none_is_kept_for_backward(folder):
    alive, most, quantize, decode = weakref.WeakSet(), [], ours.quantize, Source.decode

    def noted(tensor):
        alive.add(tensor.untyped_storage())
        most.append(len(alive))
        return tensor

    with mock.patch.object(ours, "quantize", lambda weight, packing: quantize(noted(weight), packing)):
        model = backend.from_pretrained(folder, Plan(), lora=lora(), quantization_config=four_bits())
    assert most == [1] * 14
    with mock.patch.object(Source, "decode", lambda source: noted(decode(source))):
        model(**make_batch()).loss.backward()
    assert len(most) > 2 * 14 and max(most) == 1
    stored = sum(p.numel() for p in model.parameters() if p.dtype == torch.uint8)
    assert stored < 0.6 * 2 * 64 * (2 * 96 + 2 * 48 + 3 * 192)


def test_random_weights_are_those_of_the_plain_model_quantised(folder, tmp_path):
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())
    models = []
    for config in (None, four_bits()):
        torch.manual_seed(0)
        with pytest.warns(UserWarning, match="random weights"):
            models.append(backend.from_pretrained(tmp_path, Plan(), quantization_config=config))
    plain, packed = (model.model.layers[1].mlp.up_proj.weight for model in models)
    state = bnb.functional.quantize_4bit(plain.detach(), compress_statistics=True, quant_type="nf4")
    torch.testing.assert_close(packed + 0, bnb.functional.dequantize_4bit(*state), rtol=1e-6, atol=0)


def decoded_and_merged(plain):
    """In fp32, without quantising the sum again as peft would."""
    weights = {}
    for name, layer in plain.get_base_model().named_modules():
        if hasattr(layer, "base_layer"):
            base = layer.base_layer.weight
            weights[f"{name}.weight"] = bnb.functional.dequantize_4bit(base.data, base.quant_state)
            weights[f"{name}.weight"] += layer.get_delta_weight("default").detach()
    return weights


def generates_saves_and_merges(folder, out):
    plain, prompt = prepared(folder, four_bits()).eval(), make_batch()["input_ids"][:, :5]
    plain.base_model.model.gradient_checkpointing_disable()
    model = backend.shard(prepared(folder, four_bits()), PLANS["tensor"]).eval()
    for layer in plain.modules():
        vars(layer)["support_avx512bf16_for_cpu"] = False  # that path rounds to bf16
    expected = plain.generate(input_ids=prompt, max_new_tokens=4, do_sample=False)
    assert torch.equal(model.generate(input_ids=prompt, max_new_tokens=4, do_sample=False), expected)
    with backend.gathered(model):
        assert torch.equal(model.generate(input_ids=prompt, max_new_tokens=4, do_sample=False), expected)
    whole = plain.base_model.model.model.layers[0].mlp.down_proj.base_layer.weight
    shown = model.base_model.model.model.layers[0].mlp.down_proj.base_layer.weight
    torch.testing.assert_close(shown + 0, bnb.functional.dequantize_4bit(whole.data, whole.quant_state))

    backend.save(out / "checkpoint", model)
    other = backend.from_pretrained(folder, PLANS["zero3"], lora=lora(), quantization_config=four_bits(double=False))
    backend.load(out / "checkpoint", other)
    assert_trains_alike(other.train(), copy.deepcopy(plain).train(), steps=1)
    for config in (None, four_bits("fp4")):
        unlike = backend.from_pretrained(folder, Plan(), lora=lora(), quantization_config=config)
        with pytest.raises(EquishardError, match="is nf4 there"):
            backend.load(out / "checkpoint", unlike)

    backend.export(out / "merged", model, merge=True)
    exported, merged = in_bitsandbytes(out / "merged"), decoded_and_merged(plain)
    with backend.gathered(model):
        with pytest.raises(EquishardError, match=r"backend\.export"):
            model.get_base_model().save_pretrained(out / "never")
        unloaded = model.merge_and_unload()
    assert not hasattr(exported.config, "quantization_config") and not hasattr(unloaded.config, "quantization_config")
    resharded = backend.full_state_dict(unloaded)
    for name, weight in merged.items():
        assert exported.get_parameter(name).dtype == torch.bfloat16
        torch.testing.assert_close(exported.get_parameter(name).float(), weight, rtol=2**-8, atol=1e-6)
        torch.testing.assert_close(resharded[name], weight)


def test_generating_checkpoints_and_merging(ranks, folder, tmp_path):
    ranks.run(2, generates_saves_and_merges, folder, tmp_path)


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_a_16_bit_model_is_as_close_as_bitsandbytes(tmp_path, precision):
    def gradients(model, of):
        plain_loss(model, make_batch()).backward()
        return torch.cat([gradient.flatten().float() for gradient in of(model)])

    def own(model):
        return [p.grad for p in model.parameters() if p.grad is not None]

    folder, config = saved(tmp_path, dtype=torch.bfloat16, **WIDE), four_bits(bnb_4bit_compute_dtype=torch.bfloat16)
    exact = gradients(prepared(folder, four_bits()), own)
    theirs = gradients(adapted(in_bitsandbytes(folder, config)), own)
    model = backend.shard(prepared(folder, config), Plan(precision=precision))
    got = gradients(model, lambda model: backend.full_gradients(model).values())
    assert (got - exact).norm() < 1.5 * (theirs - exact).norm()


def test_layers_in_a_model_of_ones_own_are_quantised_when_it_is_sharded():
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(5, 7), bnb.nn.LinearNF4(7, 9), nn.Tanh(), bnb.nn.LinearFP4(9, 3, bias=False))

    plain, model, x = make().to("cpu"), backend.shard(make(), Plan(zero=3)), torch.randn(4, 5)
    for side in (plain, model):
        side(x).square().sum().backward()
    torch.testing.assert_close(backend.full_gradients(model)["0.weight"], plain[0].weight.grad)
    with torch.inference_mode():
        torch.testing.assert_close(model(x), plain(x))


def test_a_refused_model_is_left_as_it_came(folder):
    model = prepared(folder, four_bits())
    expected = plain_loss(model, make_batch())
    model.get_input_embeddings().max_norm = 1.0
    with pytest.raises(EquishardError, match="max_norm"):
        backend.shard(model, Plan())
    model.get_input_embeddings().max_norm = None
    assert isinstance(model.base_model.model.model.layers[0].mlp.up_proj.base_layer, bnb.nn.Linear4bit)
    assert torch.equal(plain_loss(model, make_batch()), expected)


def test_refusals(folder):
    model = backend.shard(prepared(folder, four_bits()), Plan(mesh=Mesh()))
    weight = model.base_model.model.model.layers[0].mlp.up_proj.base_layer.weight
    int8 = transformers.BitsAndBytesConfig(load_in_8bit=True)
    trainable = bnb.nn.Linear4bit(4, 4)
    trainable.weight.requires_grad_()
    for refused, why in [
        (weight.requires_grad_, "cannot be trained"),
        (lambda: backend.shard(trainable, Plan()), "weight is quantised, and cannot be trained"),
        (lambda: weight.mul_(2), "cannot be changed"),
        (model.merge_adapter, "backend.gathered"),
        (lambda: backend.shard(nn.Sequential(bnb.nn.Linear8bitLt(4, 4)), Plan()), "LLM.int8"),
        (lambda: backend.shard(nn.Sequential(bnb.nn.Embedding4bit(4, 64)), Plan()), "Embedding4bit"),
        (lambda: backend.from_pretrained(folder, Plan(), quantization_config=int8), "LLM.int8"),
        (lambda: backend.from_pretrained(folder, Plan(), quantization_config={"quant_method": "awq"}), "awq"),
        (lambda: backend.from_pretrained(folder, Plan(), quantization_config={"quant_method": "fp8"}), "read in fp8"),
    ]:
        with pytest.raises(EquishardError, match=why):
            refused()


def test_verify_checks_a_bitsandbytes_model_packed(ranks, folder):
    report = verify(adapted(in_bitsandbytes(folder, four_bits())), PLANS["tensor"], harness=Harness(ranks))
    assert report.equal and "14 weights quantised" in str(report)


@pytest.mark.parametrize("lost", ["nested_absmax", "nested_quant_map", "absmax", "quant_state.bitsandbytes__nf4"])
def test_a_folder_that_lacks_a_part_of_a_weight_is_refused(folder, tmp_path, lost):
    in_bitsandbytes(folder, four_bits()).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors[f"model.layers.1.mlp.up_proj.weight.{lost}"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(EquishardError, match=r"layers\.1\.mlp\.up_proj.*download the model again"):
        backend.from_pretrained(tmp_path, Plan(), lora=lora())


def test_the_state_of_a_plain_optimizer_over_all_parameters_loads(folder):
    plain, model = prepared(folder, four_bits()), backend.shard(prepared(folder, four_bits()), Plan())
    theirs, ours = (
        torch.optim.AdamW(plain.parameters()),
        backend.optimizer(model, torch.optim.AdamW, model.parameters()),
    )
    plain_loss(plain, make_batch()).backward()
    theirs.step()
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])
