import copy
import functools
import json
import re

import pytest
import torch
import transformers
from torch import nn

import equishard as es
from equishard import cli
from equishard.backends import torch as backend
from equishard.research import equivalence
from equishard.research.equivalence import Harness, verify
from equishard.research.equivalence.head_models import HEAD_FAMILIES
from equishard.research.equivalence.own_trial import make_trial
from equishard.research.equivalence.report import Report
from equishard.research.equivalence.scaling import TOKENS, local_plan, small_config
from equishard.research.equivalence.trial import Outcome
from tests.equivalence import faults
from tests.sampling import slow

TWO = es.Plan(mesh=es.Mesh(data=2), zero=3)
BATCH = {"x": torch.arange(12.0).view(4, 3).sin()}
LARGE = {"model_type": "llama", "num_attention_heads": 6, "num_key_value_heads": 2, "hidden_size": 6144}


@pytest.fixture
def harness(ranks):
    with Harness(ranks) as running:
        yield running


def folder(tmp_path, **config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return str(tmp_path)


def squares(model, batch):
    return model(batch["x"]).square().mean()


def noisy(model, batch):
    return squares(model, batch) + torch.rand(())


def rounded(model, batch):
    return model(batch["x"]).float().square().mean()


def forget_the_model(model, plan):
    backend.shard(model, plan)


class Centre(nn.Module):
    """Couples the rows of a batch."""

    def forward(self, x):
        return x - x.mean(0)


def refuse_float32(model, args, result):
    """Fails the backend's probe of the head, which then leaves the loss to the model."""
    assert model.dtype == torch.float64


def shard_with_a_wrong_gradient(model, plan):
    def slightly_off(grad):
        return grad * (1 + 1e-6)

    slightly_off.piecewise = True
    model.model.layers[0].mlp.up_proj.weight.register_hook(slightly_off)
    return backend.shard(model, plan)


@pytest.mark.slow
def test_a_large_model_is_scaled_down_and_equal_three_ways(tmp_path, capsys):
    flags = ["--mesh", "data=1,sequence=2", "--zero", "3", "--chunk", "16384", "--precision", "bf16"]
    assert cli.main(["verify", "--model", folder(tmp_path, **LARGE, attention_dropout=0.1), *flags]) == 0
    table = capsys.readouterr().out
    assert re.search(r"^torch .* equal\njax .* equal$", table, re.MULTILINE)
    assert "scaled down" in table and "chunks of 16" in table and "float64 (for your bf16)" in table


@pytest.mark.slow
def test_a_pipeline_gets_a_block_for_each_stage(tmp_path, capsys):
    flags = ["--mesh", "data=1,pipeline=2", "--schedule", "interleaved"]
    assert cli.main(["verify", "--model", folder(tmp_path, **LARGE), *flags]) == 0
    table = capsys.readouterr().out
    assert (
        re.search(r"^torch .* equal\njax .* equal$", table, re.MULTILINE) and "pipeline 2, ZeRO 0, interleaved" in table
    )


def test_a_difference_exits_1_and_names_the_tensor(monkeypatch, capsys, harness):
    faulty = functools.partial(verify, shard=shard_with_a_wrong_gradient, harness=harness)
    monkeypatch.setattr(equivalence, "verify", faulty)
    assert cli.main(["verify", "--no-jax"]) == 1
    table = capsys.readouterr().out
    assert "module model.layers.0.mlp.up_proj: the gradient of model.layers.0.mlp.up_proj.weight at step 1" in table
    assert re.search(r"^torch .* DIFFERS\njax .* did not take part$", table, re.MULTILINE)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {}),
        slow("llama4_text", {}),
        slow("gemma3_text", {}),
        slow("mixtral", {}),
        ("t5", {"decoder_start_token_id": 0}),
        slow("bert", {}),
    ],
)
def test_other_architectures_at_their_default_sizes(tmp_path, harness, family, changes):
    plan = es.Plan(mesh=es.Mesh(data=1, tensor=2))
    report = verify(folder(tmp_path, model_type=family, **changes), plan, jax=False, harness=harness)
    assert report.equal, report


def test_averaging_the_ranks_means_fails_for_t5(tmp_path, monkeypatch, capsys, harness):
    model = folder(tmp_path, **equivalence.Head(family="t5").config())
    command = ["verify", "--model", model, "--mesh", "data=2"]
    monkeypatch.setattr(equivalence, "verify", functools.partial(verify, harness=harness))
    assert cli.main(command) == 0
    faulty = functools.partial(faults.shard_with, faults.heads_average_the_ranks_means)
    monkeypatch.setattr(equivalence, "verify", functools.partial(verify, harness=harness, shard=faulty))
    try:
        assert cli.main(command) == 1
    finally:
        harness.ranks.run(2, faults.remove)
    error = re.search(r"first differs in the loss at step 1, by (\S+)\.", capsys.readouterr().out)
    assert error and float(error[1]) > 1e-5


@pytest.mark.parametrize(
    ("family", "architecture", "head"),
    [
        ("bert", "BertForTokenClassification", "token-classification"),
        slow("bert", "BertModel", "masked-lm"),
        slow("roberta", "RobertaForMultipleChoice", "multiple-choice"),
        slow("distilbert", "DistilBertForQuestionAnswering", "question-answering"),
        slow("gpt2", "GPT2ForSequenceClassification", "sequence-classification"),
        slow("bart", "BartForConditionalGeneration", "seq2seq"),
        slow("xlnet", "XLNetLMHeadModel", "causal-lm"),
        slow("whisper", "WhisperForConditionalGeneration", "speech"),
        slow("llava", "LlavaForConditionalGeneration", "vision-language"),
        slow("qwen2_vl", "Qwen2VLForConditionalGeneration", "vision-language"),
    ],
)
def test_the_head_of_the_config_is_checked(tmp_path, harness, family, architecture, head):
    report = verify(folder(tmp_path, model_type=family, architectures=[architecture]), TWO, jax=False, harness=harness)
    assert report.equal, report
    assert architecture.replace("BertModel", "BertForMaskedLM") in report.notes[0]
    assert f"random {head} batches" in report.notes[2]


@pytest.mark.slow
def test_another_head_in_microbatches(tmp_path, harness):
    model, plan = folder(tmp_path, model_type="bert"), es.Plan(mesh=es.Mesh(data=2), microbatches=3)
    report = verify(model, plan, head="question-answering", harness=harness)
    assert report.equal and "BertForQuestionAnswering" in report.notes[0] and "3 micro-batches" in report.notes[1]
    with pytest.raises(es.EquishardError, match=r"Plan\.microbatches"):
        verify(nn.Linear(3, 2), plan, batch=BATCH, loss=squares)


@pytest.mark.slow
def test_a_module_that_has_run_before_is_checked(harness):
    model = equivalence.Head(kind="vision-language", family="llava").build()
    model(input_ids=torch.tensor([[5, 6]]), output_hidden_states=True)
    report = verify(model, TWO, harness=harness)
    assert report.equal and "vision-language" in report.notes[2]


@pytest.mark.parametrize("kind", HEAD_FAMILIES)
def test_the_ranks_get_unequal_numbers_of_labels(kind):
    model = equivalence.Head(kind=kind, family=HEAD_FAMILIES[kind][0]).build()
    trial, _ = make_trial(model, TWO, None, None, "sgd", None, TOKENS)
    for (batch,) in trial.steps[:2]:
        counted = batch["labels"] != -100 if "labels" in batch else batch["start_positions"] < TOKENS
        first, second = (int(half.sum()) for half in counted.chunk(2))
        assert first != second


def test_a_head_that_the_backend_does_not_know_is_exact_too(harness):
    model = equivalence.Decoder().build()
    model.register_forward_hook(refuse_float32)
    assert verify(model, TWO, jax=False, harness=harness).equal


def test_a_module_is_checked_as_a_copy_and_without_dropout(harness):
    model = nn.Sequential(nn.Linear(3, 5), nn.Dropout(0.5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 2))
    before, state = copy.deepcopy(model), torch.get_rng_state()
    report = verify(model, TWO, batch=BATCH, loss=squares, harness=harness)
    assert report and "knows only transformers'" in report.absent["jax"]
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert model[1].p == 0.5 and torch.equal(state, torch.get_rng_state())


@pytest.mark.slow
def test_jax_stays_out_if_a_module_departs_from_its_config(harness):
    model = equivalence.Decoder(layers=1).build()
    model.model.layers[0].mlp.act_fn = nn.ReLU()
    report = verify(model, TWO, harness=harness)
    assert report.equal and "computes something else" in report.absent["jax"]


def test_mistakes_in_the_loss_and_the_shard_function_are_named(harness):
    torch.manual_seed(0)
    model = nn.Linear(3, 501)
    assert (
        "loss is torch.float32" in verify(model, TWO, batch=BATCH, loss=rounded, harness=harness).differences["torch"]
    )
    with pytest.raises(es.EquishardError, match="must return the sharded model"):
        verify(model, TWO, batch=BATCH, loss=squares, shard=forget_the_model, harness=harness)


def test_a_module_that_wrongly_claims_to_be_piecewise_is_named(harness):
    model = nn.Sequential(nn.Linear(3, 5), Centre(), nn.Linear(5, 2))
    assert verify(model, TWO, batch=BATCH, loss=squares, harness=harness)
    model[1].piecewise = True
    report = verify(model, TWO, batch=BATCH, loss=squares, harness=harness)
    assert not report and report.differences["torch"].startswith("module 1: its output")


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Linear(3, 2), {}, "cannot guess the inputs"),
        (nn.Linear(3, 2), {"batch": BATCH}, "does not give a loss"),
        (nn.Linear(3, 2), {"batch": BATCH, "loss": noisy}, "no one right result"),
        (nn.Linear(3, 2), {"batch": BATCH, "loss": lambda model, batch: squares(model, batch)}, "top level"),
        (nn.Linear(3, 2), {"batch": [1]}, "must be a dict"),
        (nn.Linear(3, 2), {"optimizer": "lion"}, "adamw"),
        (nn.Linear(3, 2, device="meta"), {}, "meta device"),
        (nn.Linear(3, 2).requires_grad_(False), {"batch": BATCH}, "no trainable"),
        (None, {}, "takes a module"),
    ],
)
def test_the_function_refuses(model, options, message):
    with pytest.raises(es.EquishardError, match=message):
        verify(model, TWO, **options)


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        (None, [], "has no config.json"),
        ({"model_type": "unheard-of"}, [], "cannot read the config"),
        ({"model_type": "resnet"}, [], "not a language model"),
        (LARGE, ["--head", "masked-lm"], "llama has no masked-lm head"),
        (LARGE, ["--head", "tokens"], "token-classification"),
        (LARGE | {"vocab_size": 10**7, "num_hidden_layers": 1}, ["--full"], "Leave out --full"),
        (LARGE, ["--mesh", "expert=2"], "needs a mixture of experts"),
    ],
)
def test_a_mistake_exits_2_with_one_message(tmp_path, capsys, config, flags, message):
    model = str(tmp_path) if config is None else folder(tmp_path, **config)
    assert cli.main(["verify", "--no-jax", "--model", model, *flags]) == 2
    error = capsys.readouterr().err
    assert message in error and "Traceback" not in error


def test_scaling_renumbers_lists_of_layers():
    small = small_config({"num_hidden_layers": 9, "mlp_only_layers": [5, 7]})
    assert small == {"num_hidden_layers": 3, "mlp_only_layers": [2]}


def test_scaling_keeps_heads_and_each_kind_of_layer():
    config = transformers.Gemma3TextConfig().to_dict()
    small = small_config(config)
    assert small["layer_types"] == ["sliding_attention", "sliding_attention", "full_attention"]
    assert all(small[key] == config[key] for key in ("num_attention_heads", "num_key_value_heads"))
    assert small["hidden_size"] == 8 * config["num_attention_heads"]


@pytest.mark.parametrize(
    ("given", "local"),
    [
        ({}, {"data": 2}),
        ({"tensor": 8}, {"data": 1, "tensor": 8}),
        ({"data": 64, "tensor": 8}, {"data": 2, "tensor": 8}),
        (
            dict.fromkeys(("replica", "data", "sequence", "tensor"), 8),
            dict.fromkeys(("replica", "data", "sequence", "tensor"), 2),
        ),
    ],
)
def test_a_large_mesh_keeps_every_axis(given, local):
    assert local_plan(es.Plan(mesh=es.Mesh(**given)), 37).mesh == es.Mesh(**local)


@pytest.mark.parametrize("wrong", [{"w": [1.0, float("nan")]}, {"w": [1.0]}, {}, {"w": [1.0, 2.0], "extra": [0.0]}])
def test_nothing_passes_for_equal_by_being_absent_or_nan(wrong):
    def outcome(weights):
        return Outcome(weights={name: torch.tensor(value).numpy() for name, value in weights.items()})

    right = outcome({"w": [1.0, 2.0]})
    for ranks in ([outcome(wrong), right], [right, outcome(wrong)]):
        report = Report()
        report.add("torch", right, ranks)
        assert not report.equal
