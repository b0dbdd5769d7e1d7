"""Recurrent state, sinks, shared keys, latent attention and towers, against the plain models."""

import copy
import os
import subprocess
import sys
import warnings

import pytest
import torch
import transformers

from equishard import FPDT, EquishardError, Mesh, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.utils.blocks import largest_block_list
from equishard.research.equivalence.exact import remove_casts
from equishard.research.equivalence.head_inputs import _with_images
from equishard.research.equivalence.head_models import Head
from equishard.research.families.models import tiny_config, tiny_model
from tests.sampling import diagonal, slow, slow_except
from tests.torch.parts.test_divided import Products
from tests.torch.support import compare, held_elements, make_batch, plain_loss, randomise, with_lora

CURRENT = (
    *("qwen3_5_text", "qwen3_next", "gpt_oss", "gemma4_text", "llama4_text"),
    *("granitemoehybrid", "nemotron_h", "lfm2", "deepseek_v3"),
)
TOLERANCE = 1e-5  # in float64, but norms, scans and RoPE cast to float32


def check(family, plan, kinds=("left", "packed"), lora=False, exact=False, **changes):
    """17 tokens leave one for the last chunk of 4 or 8. Returns the lines on what was left whole, and the model."""
    plain = tiny_model(family, torch.float64, **changes)
    plain = with_lora(plain) if lora else plain
    if exact:  # adapters and several steps magnify the rounding of those casts
        remove_casts(plain, lambda twin: plain_loss(twin, make_batch()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches = [make_batch(2, 17, kind, seed) for seed, kind in enumerate(kinds)]
        model = compare(plain, plan, batches, TOLERANCE, loss_of=lambda *given: plain_loss(*given).double())
    lines = [line.removeprefix("not split: ") for line in backend.describe(model).splitlines() if "not split" in line]
    assert torch.distributed.get_rank() or set(lines) <= {str(warning.message) for warning in caught}
    return lines, model, plain


def fallbacks(*args, **kwargs):
    return check(*args, **kwargs)[0]


def split_without_fallback(family):
    lines = fallbacks(family, Plan(mesh=Mesh(sequence=2), zero=3, fpdt=FPDT(chunk=8)), kinds=("left",))
    assert lines == [], lines
    lines, model, plain = check(family, Plan(mesh=Mesh(tensor=2)), kinds=("packed",))
    own, whole = (held_elements(largest_block_list(one)) for one in (model, plain))
    assert lines == [] and own <= 0.6 * whole, (lines, own / whole)


@pytest.mark.parametrize("family", CURRENT)
def test_current_families_split_by_token_and_by_tensor(ranks, family):
    ranks.run(2, split_without_fallback, family)


def share_of_products(family):
    plain, batch = tiny_model(family), make_batch(1, 48)
    counts = []
    for model in (backend.shard(copy.deepcopy(plain), Plan(mesh=Mesh(sequence=2))), plain):
        with Products() as products, torch.no_grad():
            model(batch["input_ids"], use_cache=False)
        counts.append(products.count)
    return counts[0] / counts[1]


@pytest.mark.parametrize("family", slow_except(["qwen3_5_text", "qwen3_next", "nemotron_h", "lfm2"], "qwen3_5_text"))
def test_sequence_ranks_divide_recurrent_layers(ranks, family):
    assert max(ranks.run(2, share_of_products, family)) <= 0.6


PLANS = {
    "one rank": (1, Plan(fpdt=FPDT(chunk=4, recompute=True))),
    "uneven pieces": (3, Plan(mesh=Mesh(sequence=3), zero=2, fpdt=FPDT(chunk=4, offload=False))),
    "ulysses": (2, Plan(mesh=Mesh(sequence=2))),
    "composed": (4, Plan(mesh=Mesh(sequence=2, tensor=2), zero=3, fpdt=FPDT(chunk=8))),
    "checkpointing": (2, Plan(zero=3, checkpointing=True)),
}


@pytest.mark.parametrize(("family", "plan"), diagonal(CURRENT, PLANS))
@pytest.mark.slow
def test_under_other_plans(ranks, family, plan):
    size, plan = PLANS[plan]
    ranks.run(size, fallbacks, family, plan, ("holes", "packed"), exact=family == "gemma4_text")


@pytest.mark.parametrize("plan", slow_except(PLANS, "checkpointing"))
def test_keys_shared_between_layers_survive_recomputation(ranks, plan):
    ranks.run(PLANS[plan][0], fallbacks, "gemma4_text", PLANS[plan][1], ("right",))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text", "qwen3_moe"])
def test_with_lora(ranks, family):
    ranks.run(2, fallbacks, family, Plan(mesh=Mesh(sequence=2), zero=3, fpdt=FPDT(chunk=4)), lora=True, exact=True)


@pytest.mark.parametrize("size", [slow(1), 2])
def test_jambas_scan_runs_whole_and_says_so(ranks, size):
    """It ignores the state that its cache holds, so on chunks it would be a tenth off."""
    (line,) = ranks.run(size, fallbacks, "jamba", Plan(mesh=Mesh(sequence=size), fpdt=FPDT(chunk=4)), ("right",))[0]
    assert "2 of 4 blocks run on all tokens at once" in line and "JambaMambaMixer" in line


@pytest.mark.parametrize(
    ("family", "degree", "whole"),
    [
        ("olmo2", 3, None),
        slow("bitnet", 2, None),
        slow("diffllama", 2, "DiffLlamaAttention"),
        slow("qwen3_next", 3, "Delta"),
    ],
)
def test_tensor_ranks_split_what_they_can(ranks, family, degree, whole):
    lines = ranks.run(degree, fallbacks, family, Plan(mesh=Mesh(tensor=degree)), ("right",))[0]
    assert [whole in line for line in lines] == [True] * bool(whole)


@pytest.mark.parametrize(
    ("family", "plan", "why"),
    [
        ("mamba", Plan(fpdt=FPDT(offload=False)), "nothing would be saved"),
        slow("lfm2", Plan(fpdt=FPDT(chunk=1)), "chunk=2"),
    ],
)
def test_refusals(family, plan, why):
    with pytest.raises(EquishardError, match=why):
        backend.shard(tiny_model(family), plan)


def vision_model(family):
    if family != "qwen3_vl":
        return randomise(Head(kind="vision-language", family=family, layers=2, heads=2, vocabulary=101).build())
    settings = Head(kind="vision-language", family="qwen2_vl", layers=2, heads=2, vocabulary=101).config()
    tower = {"depth": 2, "hidden_size": 16, "out_hidden_size": 16, "num_heads": 2, "intermediate_size": 8}
    tower |= {"patch_size": 2, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    settings |= {"model_type": family, "vision_config": tower, "text_config": settings["text_config"] | {"head_dim": 8}}
    config = transformers.AutoConfig.for_model(**settings)
    return randomise(transformers.AutoModelForImageTextToText.from_config(config).double().train())


def with_a_tower(family, plan):
    plain, text = vision_model(family), make_batch(2, 13, "right")
    text["input_ids"] = text["input_ids"].clamp(min=9)
    batches = [_with_images(plain, text, torch.Generator().manual_seed(0)), text]
    model = compare(plain, plan, batches, TOLERANCE)
    assert "not split" not in backend.describe(model) or plan.mesh.tensor > 1


@pytest.mark.parametrize(
    ("family", "plan"), diagonal(["qwen2_vl", "llava", "qwen3_vl"], ["ulysses", "uneven pieces", "composed"])
)
@pytest.mark.sample(1)
def test_a_vision_tower_runs_whole_beside_a_split_decoder(ranks, family, plan):
    ranks.run(PLANS[plan][0], with_a_tower, family, PLANS[plan][1])


def wrapper(family):
    """The multimodal model in which a family is published."""
    text = tiny_config(f"{family}_text").to_dict()
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower |= {"image_size": 8, "patch_size": 2}
    tower |= {
        "gemma3": {},
        "gemma4": {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
        "llama4": {
            "intermediate_size": 64,
            "vision_output_dim": 16,
            "projector_input_dim": 16,
            "projector_output_dim": 16,
        },
        "qwen3_5": {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16},
    }[family]
    images = {"mm_tokens_per_image": 4, "image_token_index": 5} if family == "gemma3" else {}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=tower, **images)
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config)


def text_through_a_wrapper(family, folder):
    """In float64, since the plain Gemma 4's own fp32 gradients are further from the exact ones than the tolerance."""
    plain, batch = wrapper(family).double().eval(), make_batch(2, 17, "right")
    plain.save_pretrained(folder)
    torch.distributed.barrier()
    model = backend.from_pretrained(folder, Plan(mesh=Mesh(sequence=2), zero=3, fpdt=FPDT(chunk=8)))
    assert type(model) is type(plain) and "not split" not in backend.describe(model)
    losses = [one(**batch).loss for one in (model, plain)]
    torch.testing.assert_close(*(loss.float() for loss in losses))
    sum(losses).backward()
    for name, grad in backend.full_gradients(model).items():
        torch.testing.assert_close(grad, plain.get_parameter(name).grad, atol=1e-5, rtol=1e-4)
    assert backend.shard(copy.deepcopy(plain), Plan(zero=3))(**batch).logits is not None
    if family == "gemma3":
        batch["input_ids"] = batch["input_ids"].clamp(min=6)
        batch["input_ids"][:, 1:5] = 5
        batch |= {"pixel_values": torch.ones(2, 3, 8, 8), "token_type_ids": (batch["input_ids"] == 5).long()}
        plain.zero_grad(), model.zero_grad()
        sum(one(**batch).loss for one in (model, plain)).backward()
        for name, grad in backend.full_gradients(model).items():
            torch.testing.assert_close(grad, plain.get_parameter(name).grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "llama4", "qwen3_5"])
@pytest.mark.slow
def test_text_through_a_multimodal_wrapper(ranks, tmp_path, family):
    ranks.run(2, text_through_a_wrapper, family, tmp_path)


@pytest.mark.slow
def test_buffers_that_only_the_files_fill(tmp_path):
    plain, batch = tiny_model("apertus").eval(), make_batch()
    plain.save_pretrained(tmp_path)
    torch.testing.assert_close(
        backend.from_pretrained(tmp_path, Plan(fpdt=FPDT(chunk=8)))(**batch).loss, plain(**batch).loss
    )


WITH_FLA = """
import torch, equishard as es
from equishard.backends import torch as backend
from equishard.research.families.models import tiny_model
for plan in (es.Plan(), es.Plan(fpdt=es.FPDT(chunk=4))):
    print(backend.describe(backend.shard(tiny_model("qwen3_5_text"), plan)))
"""


def test_an_installed_kernel_package_is_not_called_by_the_probes(tmp_path):
    """Its kernels take no CPU tensors. `make test-floors` has a transformers that would call them with those."""
    (tmp_path / "fla/ops").mkdir(parents=True)
    kernel = "def chunk_gated_delta_rule(q, k, v, **_):\n    raise RuntimeError('needs a GPU')\n"
    (tmp_path / "fla/ops/gated_delta_rule.py").write_text(kernel)
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    described = subprocess.check_output(
        [sys.executable, "-c", WITH_FLA], env=os.environ | {"PYTHONPATH": paths}, text=True
    )
    assert described.count("with the loss in tiles") == 2 and "not split" not in described


def test_a_model_whose_copy_does_not_run_says_that_its_loss_is_not_tiled():
    plain = tiny_model("llama")
    plain.model.norm.register_forward_pre_hook(lambda norm, _: None if norm is plain.model.norm else 1 / 0)
    with pytest.warns(UserWarning, match="computes its own loss, from whole logits, because.*ZeroDivisionError"):
        backend.shard(plain, Plan())
