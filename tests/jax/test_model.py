import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers
from flax import nnx

import equishard as es
from equishard.backends import jax as backend
from equishard.backends.jax.decoder.config import read_config
from tests.jax.reference import Float64, Reference, assert_close, batch, config, gpt2, plan, sharded, weights

ORIGINAL = {"original_max_position_embeddings": 64, "factor": 4.0}


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL},
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0} | ORIGINAL},
        {"rope_scaling": {"rope_type": "yarn", "mscale": 2.0, "mscale_all_dim": 1.0, "truncate": False} | ORIGINAL},
    ],
)
def test_scaled_rope_equals_transformers(rope):
    source, positions = config(head_dim=32, max_position_embeddings=256, **rope), np.arange(0, 300, 7)[None]
    with Float64():
        rotary = Reference(source, weights(source)).model.model.rotary_emb
        cos, sin = rotary(torch.zeros(1, dtype=torch.float64), torch.tensor(positions))
    assert_close(
        read_config(source).ropes[0].rotation(positions, np.float64), np.concatenate([cos, sin], -1)[..., 16:48]
    )


@pytest.mark.slow
def test_logits_are_whole_sharded_or_not():
    source = config("mistral", sliding_window=4)
    inputs = {key: value for key, value in batch("padded").items() if key != "labels"}
    expected, model = Reference(source, weights(source))(**inputs).logits.detach(), sharded(source, plan(1, 2, 2, 2, 6))
    assert_close(model(**inputs).logits, expected.numpy())
    with backend.gathered(model) as whole:
        assert_close(jax.jit(lambda inputs: whole(**inputs).logits)(inputs), expected.numpy())


@pytest.mark.slow
def test_a_step_is_traced_once_for_new_weights_and_gives_zero_without_labels():
    source, traces = config(num_hidden_layers=1), []
    step = backend.train_step(lambda model, batch: traces.append(1) or model(**batch).loss)
    for seed in range(2):
        model = sharded(source, plan(data=2), seed)
        assert_close(step.backward(model, batch()), Reference(source, weights(source, seed)).backward(batch()))
    before = backend.full_gradients(model)
    assert step.backward(model, batch() | {"labels": np.full((4, 17), -100)}) == 0
    assert_close(backend.full_gradients(model), before, 0)
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("message", "settings"),
    [
        ("fp16", {"precision": "fp16"}),
        ("offload.optimizer", {"offload": es.Offload(optimizer="cpu")}),
        ("offload.parameters", {"zero": 3, "offload": es.Offload(parameters="disk")}),
        ("sequence_split", {"sequence_split": True}),
        ("tensor_rules", {"tensor_rules": {"*.up_proj": "column"}}),
        ("hierarchical_gather", {"hierarchical_gather": True}),
        ("device_budget", {"fpdt": es.FPDT(device_budget=1)}),
        ("needs 9 devices", {"data": 9}),
        ("a multiple of 3 devices", {"data": None, "tensor": 3}),
    ],
)
def test_a_plan_that_cannot_be_honoured_is_refused_by_name(message, settings):
    with pytest.raises(es.EquishardError, match=message):
        sharded(config(), plan(**settings))


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("opt", {"model_type": "opt"}),
        ("dynamic", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
        ("lacks 'factor'", {"rope_scaling": {"rope_type": "linear"}}),
        ("partial_rotary_factor", {"partial_rotary_factor": 0.5}),
        ("use_bidirectional_attention", {"model_type": "gemma3_text", "use_bidirectional_attention": True}),
        ("hidden_act", {"hidden_act": "mish"}),
        ("must divide", {"num_key_value_heads": 4}),
        ("hidden_size", {"hidden_size": "12"}),
        ("layer_types", {"model_type": "qwen3", "layer_types": ["linear_attention"] * 2}),
        ("lack 'model.layers.2", {"num_hidden_layers": 3}),
        ("no weight 'model.layers.1", {"num_hidden_layers": 1}),
        (r"is \[23, 12\], not \[24, 12\]", {"vocab_size": 24}),
        ("copies differ", {"tie_word_embeddings": True}),
    ],
)
def test_a_model_that_cannot_be_built_is_refused_by_name(message, changes):
    with pytest.raises(es.EquishardError, match=message):
        backend.Decoder(config() | changes, weights(config()))


@pytest.mark.parametrize(
    ("message", "inputs"),
    [
        ("3 rows", batch(rows=3)),
        (r"'weights'\] has 6 rows", batch() | {"weights": np.ones(6)}),
        ("input_ids holds 23", batch() | {"input_ids": np.full((4, 17), 23)}),
        ("labels holds -1", batch() | {"labels": np.full((4, 17), -1)}),
        ("integers", batch() | {"labels": np.zeros((4, 17))}),
        ("attention_mask must be", batch() | {"attention_mask": np.ones((4, 1, 17, 17))}),
        ("no input 'label'", batch() | {"label": np.ones(4)}),
        ("have labels", {"input_ids": batch()["input_ids"]}),
    ],
)
def test_a_bad_batch_is_refused(message, inputs):
    with pytest.raises(es.EquishardError, match=message):
        backend.train_step().backward(sharded(config(), plan(data=2)), inputs)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [plan(data=2), plan(tensor=2)])
def test_a_bad_id_under_another_key_gives_nan(layout):
    model, good = sharded(config(num_hidden_layers=1), layout), batch()["input_ids"]
    step, bad = backend.train_step(lambda model, b: model(b["a"], labels=b["b"]).loss), good.copy()
    bad[3, -1] = 23
    assert np.isfinite(step.backward(model, {"a": good, "b": good}))
    assert all(np.isnan(step.backward(model, pair)) for pair in ({"a": bad, "b": good}, {"a": good, "b": bad}))


def test_an_edit_of_a_decoder_is_kept_or_refused():
    model = sharded(config(tie_word_embeddings=True), plan(data=2, zero=3))
    for name, message in {"lm_head.weight": "is tied", "lm_haed.weight": "no weight"}.items():
        with pytest.raises(es.EquishardError, match=message), backend.gathered(model) as whole:
            whole.weights[name] = np.zeros((23, 12))
    with pytest.raises(es.EquishardError, match="config cannot change"), backend.gathered(model) as whole:
        whole.config = read_config(config(tie_word_embeddings=True, rms_norm_eps=0.1))
    with pytest.raises(es.EquishardError, match="From torch"):
        model.load_state_dict({"model.norm.weight": torch.ones(12, dtype=torch.bfloat16)})
    for read in (lambda model: model.weights, lambda model: nnx.state(model, nnx.Param), nnx.split, jax.tree.leaves):
        with pytest.raises(es.EquishardError, match="add_decayed_weights"):
            backend.train_step(lambda model, _, read=read: read(model)).backward(model, batch())
    with backend.gathered(model) as whole:
        whole.weights["model.norm.weight"] = np.arange(12.0)
    assert_close(backend.full_state_dict(model)["model.norm.weight"], np.arange(12.0), 0)


def test_dropout_and_positions_beyond_the_table_are_refused():
    model, step = sharded(gpt2(resid_pdrop=0.1), plan()), backend.train_step()
    with pytest.raises(es.EquishardError, match=r"resid_pdrop.*model\.eval"):
        step.backward(model, batch())
    with pytest.raises(es.EquishardError, match="17 positions, not 18"):
        step.backward(model.eval(), batch(tokens=18))
    with pytest.raises(es.EquishardError, match="position_ids holds 17"):
        model(**batch(), position_ids=np.arange(1, 18)[None])


def test_fused_weights_are_saved_and_exported_in_their_order(tmp_path):
    source = gpt2(n_layer=1)
    backend.export(tmp_path / "export", sharded(source, plan(data=4, tensor=2, zero=3)))
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert_close({name: x.detach().numpy() for name, x in exported.named_parameters()}, weights(source), 0)
    backend.save(tmp_path / "run", backend.from_pretrained(tmp_path / "export", plan(tensor=7)))
    backend.load(tmp_path / "run", model := sharded(source, plan(data=2, tensor=3, zero=3), seed=1))
    assert_close(backend.full_state_dict(model), Reference(source, weights(source)).weights(), 0)


def test_float64_needs_x64():
    with jax.enable_x64(False), pytest.raises(es.EquishardError, match="JAX_ENABLE_X64"):
        sharded(config(), plan())


@pytest.mark.slow
def test_the_example_in_the_docs_runs_without_torch():
    page = (Path(__file__).parents[2] / "docs" / "jax.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    quick = "import jax, sys; jax.config.update('jax_disable_most_optimizations', True)"
    subprocess.run([sys.executable, "-c", f"{quick}\n{code}\nassert 'torch' not in sys.modules"], check=True)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 5e-2)])
def test_smollm2_has_the_loss_that_it_has_in_transformers(precision, tolerance):
    from pydoc_data.topics import topics

    name = "HuggingFaceTB/SmolLM2-135M"
    ids = np.array(transformers.AutoTokenizer.from_pretrained(name)(topics["assignment"]).input_ids[:202]).reshape(
        2, -1
    )
    with torch.no_grad():
        plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        expected = plain(torch.tensor(ids), labels=torch.tensor(ids)).loss.item()
    with jax.enable_x64(False):
        model = backend.from_pretrained(name, plan(data=2, sequence=2, tensor=2, zero=3, chunk=32, precision=precision))
        loss = float(model(ids, labels=ids).loss)
    print(f"transformers {expected:.7f}, JAX in {precision} {loss:.7f}")
    assert loss == pytest.approx(expected, abs=tolerance)
