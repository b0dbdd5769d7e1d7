import json
import warnings
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import equishard as es
from equishard.backends import torch as backend
from equishard.cli import main
from tests.checkpoint.runs import FAMILIES, assert_same, tiny
from tests.torch.support import held_elements

IDS = torch.arange(3, 17).view(2, 7)


def plan(tensor=1, zero=3, **settings):
    return es.Plan(mesh=es.Mesh(tensor=tensor), zero=zero, **settings)


def loss(model):
    with torch.no_grad():
        return model(input_ids=IDS, labels=IDS).loss.item()


def load(folder, layout, out=None, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = backend.from_pretrained(folder, layout, **options)
    if out:
        backend.export(out, model)
    return backend.full_state_dict(model), loss(model), [str(w.message) for w in caught if w.category is UserWarning]


def assert_loads(ranks, folder, model, size=2, layout=None, **options):
    for state, value, notes in ranks.run(size, load, folder, layout or plan(), **options):
        assert_same(state, model.state_dict())
        assert value == pytest.approx(loss(model), rel=1e-5) and not notes


def refusal(folder):
    with pytest.raises(es.EquishardError) as caught:
        backend.from_pretrained(folder, plan())
    return str(caught.value)


def rewrite(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


QUICK = ("llama", "phi3", "mixtral", "gpt2", "t5")  # separate, fused, expert, transposed and shared weights


@pytest.mark.parametrize(
    ("family", "size", "tensor", "zero"),
    [
        pytest.param(family, *mesh, marks=() if turn == index % 3 and family in QUICK else pytest.mark.slow)
        for index, family in enumerate(FAMILIES)
        for turn, mesh in enumerate([(4, 2, 3), (3, 3, 0), (4, 4, 1)])
    ],
)
@pytest.mark.sample(2)
def test_export_restores_the_files_exactly_at_any_tensor_degree(ranks, tmp_path, family, size, tensor, zero):
    model = tiny(family)
    model.save_pretrained(tmp_path / "in")
    assert_loads(ranks, tmp_path / "in", model, size, plan(tensor, zero), out=tmp_path / "out")
    assert_same(load_file(tmp_path / "out/model.safetensors"), load_file(tmp_path / "in/model.safetensors"))
    again, report = type(model).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert loss(again) == loss(model) and not any(report.values())


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_opt_from_several_files_with_and_without_its_prefix(ranks, tmp_path, suffix):
    model = tiny("opt")
    model.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    stem, write = ("model", save_file) if suffix == "safetensors" else ("pytorch_model", torch.save)
    items, index = list(model.named_parameters()), {}
    for part in range(3):
        tensors = {name.removeprefix("model." * (part % 2)): p.detach() for name, p in items[part::3]}
        write(tensors, tmp_path / f"{stem}-{part}.{suffix}")
        index |= dict.fromkeys(tensors, f"{stem}-{part}.{suffix}")
    (tmp_path / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": index}))
    assert_loads(ranks, tmp_path, model, 4, plan(tensor=2))


@pytest.mark.parametrize("zipped", [True, False])
def test_an_old_bin_file(ranks, tmp_path, zipped):
    """Legacy names, transposed storage, tied copies and a buffer that is no longer saved."""
    model = tiny("bert", architectures=["BertForMaskedLM"])
    model.config.save_pretrained(tmp_path)
    state = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t.t().contiguous().t()
        for name, t in model.state_dict().items()
    }
    state["bert.embeddings.position_ids"] = torch.arange(4)
    torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert_loads(ranks, tmp_path, model, 2, plan(tensor=2))


def test_a_base_models_files_and_a_chosen_class(ranks, tmp_path):
    model = tiny("gpt2")
    model.transformer.save_pretrained(tmp_path)
    assert_loads(ranks, tmp_path, model, model_class=transformers.AutoModelForCausalLM)


def test_a_conversion_that_only_transformers_knows(ranks, tmp_path):
    sizes = {"vocab_size": 37, "hidden_size": 8, "intermediate_size": 6, "num_attention_heads": 2}
    model = transformers.AutoModelForMaskedLM.from_config(
        transformers.AutoConfig.for_model("nomic_bert", num_hidden_layers=1, **sizes)
    )
    model.eval().save_pretrained(tmp_path)
    assert any("Wqkv" in name for name in load_file(tmp_path / "model.safetensors"))
    assert_loads(ranks, tmp_path, model)


def test_a_head_that_differs_from_its_tied_embedding_is_untied_as_in_transformers(ranks, tmp_path):
    tiny("llama", tie_word_embeddings=True).save_pretrained(tmp_path)
    rewrite(tmp_path, lambda t: t | {"lm_head.weight": -t["model.embed_tokens.weight"], "spare": torch.ones(1)})
    state, _, (untied, unused) = ranks.run(2, load, tmp_path, plan())[0]
    assert_same(state, transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict())
    assert "lm_head.weight is tied" in untied and "spare" in unused


EXPERT = "model.layers.0.block_sparse_moe.experts.1.w3.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: {k: v for k, v in t.items() if k != "model.norm.weight"}, "lacks model.norm.weight"),
        (lambda t: t | {"norm.weight": torch.ones(24)}, "model.norm.weight is doubled"),
        (lambda t: t | {"model.norm.weight": torch.ones(25)}, "model.norm.weight has shape (25,)"),
        (lambda t: {k: v for k, v in t.items() if k != EXPERT}, f"lack {EXPERT}"),
        (lambda t: t | {EXPERT.removeprefix("model."): t[EXPERT] + 1}, "experts.1.w3.weight is doubled"),
        (lambda t: t | {EXPERT: torch.ones(2, 24)}, f"{EXPERT} is misshapen"),
    ],
)
def test_a_missing_doubled_or_misshapen_key_is_named(ranks, tmp_path, edit, message):
    tiny("mixtral").save_pretrained(tmp_path)
    rewrite(tmp_path, edit)
    assert all(message in found for found in ranks.run(2, refusal, tmp_path))


def seeded_load(folder, layout):
    torch.manual_seed(5)
    return load(folder, layout)


def test_a_config_alone_gives_the_same_random_weights_on_any_mesh_and_says_so(ranks, tmp_path):
    tiny("llama").config.save_pretrained(tmp_path)
    first, second = (ranks.run(n, seeded_load, tmp_path, p)[0] for n, p in [(2, plan()), (3, plan(tensor=3, zero=0))])
    assert_same(first[0], second[0])
    assert "random weights" in first[2][0] and first[0]["lm_head.weight"].std() == pytest.approx(0.02, rel=0.2)


def train_lora(folder, options):
    torch.manual_seed(torch.distributed.get_rank())
    config = peft.LoraConfig(r=3, lora_alpha=5, task_type="CAUSAL_LM", **options)
    model = backend.from_pretrained(folder / "base", plan(tensor=2), lora=config)
    before, optimizer = loss(model), backend.optimizer(model, torch.optim.SGD, lr=0.1)
    for _ in range(2):
        model(input_ids=IDS, labels=IDS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    backend.save(folder / "small", model, optimizer, frozen=False)
    backend.export(folder / "merged", model, merge=True)
    return before, loss(model)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {"target_modules": "all-linear", "use_rslora": True, "modules_to_save": ["norm"], "bias": "all"}),
        (
            "gpt2",
            {"target_modules": ["c_attn", "c_proj", "wpe"], "fan_in_fan_out": True, "alpha_pattern": {"c_proj": 9}},
        ),
    ],
)
def test_lora_exports_as_an_adapter_and_merged(ranks, tmp_path, family, options):
    base = tiny(family)
    base.save_pretrained(tmp_path / "base")
    (tmp_path / "base/tokenizer.json").write_text("{}")
    before, after = ranks.run(4, train_lora, tmp_path, options)[0]
    assert before == pytest.approx(loss(base), rel=1e-5) and after < before - 0.01
    assert main(["export", str(tmp_path / "small"), str(tmp_path / "from-base"), "--merge"]) == 0
    assert main(["export", str(tmp_path / "small"), str(tmp_path / "adapter")]) == 0
    for model in (
        peft.PeftModel.from_pretrained(base, tmp_path / "adapter"),
        type(base).from_pretrained(tmp_path / "merged"),
        type(base).from_pretrained(tmp_path / "from-base"),
    ):
        assert loss(model) == pytest.approx(after, rel=1e-5)
    assert (tmp_path / "merged/tokenizer.json").exists()


def resident(field):
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def memory_of_loading(name, small, layout):
    backend.from_pretrained(small, layout)  # imports, process groups and the like are not the model's
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    model = backend.from_pretrained(name, layout)
    peak = resident("VmHWM") - before
    buckets = backend.optimizer(model, torch.optim.SGD).engine.buckets
    share = sum(b.shard.nbytes + b.master.nbytes * (b.master is not b.shard) for b in buckets)
    return peak, share, held_elements(model)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="reads /proc")
def test_loading_smollm2_takes_a_ranks_share_plus_the_largest_tensor(ranks, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    for peak, share, held in ranks.run(3, memory_of_loading, "HuggingFaceTB/SmolLM2-135M", tmp_path, plan(3, 0)):
        print(f"peak {peak / 2**20:.0f} MiB, share {share / 2**20:.0f} MiB, {held / 134_515_008:.1%} of the parameters")
        assert held < 0.36 * 134_515_008 and peak < share + 49152 * 576 * 2


def test_a_model_that_cannot_be_loaded_as_it_is_gets_a_reason(ranks, tmp_path):
    config = tiny("llama").config.to_dict()
    for change, message in [({"quantization_config": {"bits": 4}}, "quantised"), ({"model_type": "own"}, "never run")]:
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        assert all(message in found for found in ranks.run(2, refusal, tmp_path))
