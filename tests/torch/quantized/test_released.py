"""Folders in MXFP4 and in fp8 with blocks, against transformers' dequantised models."""

import dataclasses
import json
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from equishard import EquishardError, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.quantized import weight
from equishard.cost import Hardware, Workload, predict
from equishard.research.equivalence import Harness, verify
from equishard.research.measuring import measure_architecture
from tests.sampling import slow
from tests.torch.quantized.models import (
    WITH_EXPERTS,
    adapted,
    assert_trains_alike,
    dequantized,
    in_fp8,
    in_mxfp4,
    lora,
    with_adapter_of,
)
from tests.torch.support import assert_same

FORMATS = {"mxfp4": in_mxfp4, "fp8": in_fp8}
ATTENTION = {"target_modules": ["q_proj", "v_proj", "o_proj"]}
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
QUICK = {("mxfp4", "tensor"), ("fp8", "tensor"), ("mxfp4", "expert")}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {format: write(tmp_path_factory.mktemp(format)) for format, write in FORMATS.items()}


def trains(folder, plan, targets=ATTENTION):
    plain = adapted(dequantized(folder), lora(**targets))
    model = backend.from_pretrained(folder, plan, lora=lora(**targets))
    experts = {name: p.dtype for name, p in model.named_parameters() if ".experts." in name and "lora_" not in name}
    assert {dtype for name, dtype in experts.items() if not name.endswith("bias")} == {torch.uint8}
    assert_trains_alike(with_adapter_of(plain, model), plain)


@pytest.mark.parametrize(
    ("format", "plan"),
    [(format, plan) if (format, plan) in QUICK else slow(format, plan) for format in FORMATS for plan in WITH_EXPERTS],
)
def test_lora_under_each_axis(ranks, folders, format, plan):
    ranks.run(2, trains, folders[format], WITH_EXPERTS[plan])


@pytest.mark.parametrize(("format", "plan"), [("mxfp4", "expert"), slow("fp8", "zero3")])
def test_an_adapter_on_the_experts(ranks, folders, format, plan):
    ranks.run(2, trains, folders[format], WITH_EXPERTS[plan], EXPERTS)


@pytest.mark.parametrize("format", FORMATS)
def test_experts_are_decoded_a_few_at_a_time(folders, format):
    shapes, decode = [], weight.Source.decode

    def noted(source):
        shapes.append(source.packed_shape)
        return decode(source)

    with mock.patch.object(weight, "DECODED_AT_ONCE", 1), mock.patch.object(weight.Source, "decode", noted):
        trains(folders[format], Plan())
    assert {shape[0] for shape in shapes if len(shape) == 3} == {1}


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_has_the_dequantised_weights(folders, tmp_path, format):
    with pytest.warns(UserWarning, match="stay frozen"):
        model = backend.from_pretrained(folders[format], Plan())
    backend.export(tmp_path, model, dtype="fp32")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(exported.state_dict(), dequantized(folders[format]).state_dict(), 0)


def test_blocks_that_end_short(tmp_path):
    """Gate and up cannot be joined packed then, and are decoded."""
    tensors = load_file(in_fp8(tmp_path, (20, 20)) / "model.safetensors")

    def by_definition(name):
        codes, scales = tensors[name].float(), tensors[f"{name}_scale_inv"]
        return codes * scales[torch.arange(len(codes)) // 20][:, torch.arange(codes.shape[1]) // 20]

    layer = backend.from_pretrained(tmp_path, Plan(), lora=lora(**ATTENTION)).get_base_model().model.layers[1]
    assert torch.equal(layer.self_attn.k_proj.weight, by_definition("model.layers.1.self_attn.k_proj.weight"))
    expert = [by_definition(f"model.layers.1.mlp.experts.2.{name}_proj.weight") for name in ("gate", "up", "down")]
    assert torch.equal(layer.mlp.experts.gate_up_proj[2], torch.cat(expert[:2]))
    assert torch.equal(layer.mlp.experts.down_proj[2], expert[2])


@pytest.mark.parametrize(
    ("settings", "lost", "why"),
    [
        ({"quant_method": "gptq", "bits": 4}, None, "quantised with gptq"),
        ({"quant_method": "compressed-tensors"}, None, "compressed-tensors"),
        ({"weight_block_size": None}, None, "fp8 without a weight_block_size"),
        ({"weight_block_size": [4, 4]}, None, "not part of a whole fp8 weight"),
        ({}, "model.layers.0.self_attn.q_proj.weight_scale_inv", "q_proj.weight is float8_e4m3fn without block scales"),
        ({}, "model.layers.0.self_attn.q_proj.weight", "not part of a whole fp8 weight"),
    ],
)
def test_other_formats_and_damaged_folders_are_refused_by_name(folders, tmp_path, settings, lost, why):
    config = json.loads((folders["fp8"] / "config.json").read_text())
    config["quantization_config"] |= settings
    (tmp_path / "config.json").write_text(json.dumps(config))
    tensors = load_file(folders["fp8"] / "model.safetensors")
    save_file({name: tensor for name, tensor in tensors.items() if name != lost}, tmp_path / "model.safetensors")
    with pytest.raises(EquishardError, match=why):
        backend.from_pretrained(tmp_path, Plan())


def counted_parameters(folder, plan):
    return backend.memory(backend.from_pretrained(folder, plan, lora=lora(**ATTENTION))).parameters


@pytest.mark.parametrize("format", ["mxfp4", slow("fp8")])
def test_the_cost_model_counts_the_packed_bytes(ranks, folders, format):
    plan = dataclasses.replace(WITH_EXPERTS["expert"], precision="bf16")
    config = json.loads((folders[format] / "config.json").read_text())
    model = measure_architecture(config, plan, lora=lora(**ATTENTION), device="cpu")
    hardware = Hardware(devices=2, kind="cpu")
    predicted = [predict(model, plan, Workload(seq_len=9), hardware, rank).state.parameters for rank in range(2)]
    assert predicted == ranks.run(2, counted_parameters, folders[format], plan)


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_verify_takes_the_format_from_the_config(ranks, folders, format):
    report = verify(folders[format], WITH_EXPERTS["tensor"], jax=False, harness=Harness(ranks))
    assert report.equal and "weights quantised" in str(report)


def test_all_weights_train_if_the_folder_is_decoded(folders):
    config = transformers.FineGrainedFP8Config(dequantize=True)
    model = backend.from_pretrained(folders["fp8"], Plan(), quantization_config=config)
    assert_trains_alike(model.train(), dequantized(folders["fp8"]).train())
