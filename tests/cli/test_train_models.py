"""`equishard train` on mixtures, hybrids and multimodal wrappers, against the plain model on the same batches."""

import pytest
import torch
import transformers

from equishard.research.data import Dataset
from equishard.research.families.models import tiny_model
from equishard.research.train.source import open_source
from tests.cli.train_runner import metrics
from tests.torch.expert.test_experts import mixture
from tests.torch.hf.test_hybrids import wrapper

ROWS, TOKENS, STEPS = 3, 41, 2
RECIPE = (
    *("--batch", ROWS, "--seq-len", TOKENS, "--steps", STEPS, "--optimizer", "sgd", "--lr", 0.1, "--decay", "constant"),
    *("--warmup", 0, "--weight-decay", 0, "--max-grad-norm", 0, "--out", "run"),
)


def plain_results(folder, data, pack):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    batches = Dataset(str(data), open_source(str(folder), None).encoder, TOKENS, pack=pack).batches(ROWS)
    optimizer, results = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(STEPS):
        inputs = {key: torch.from_numpy(array) for key, array in next(batches)[0].inputs().items()}
        results.append(model(**inputs, use_cache=False))
        results[-1].loss.backward()
        optimizer.step(), optimizer.zero_grad()
    return results


def assert_losses(folder, results):
    assert metrics(folder / "run", "loss") == pytest.approx([result.loss.item() for result in results], rel=1e-5)


@pytest.mark.slow
def test_the_balancing_loss_is_exact_with_accumulation_and_rows_that_do_not_divide(train, tmp_path, data):
    mixture(dtype=torch.float32, hidden_size=24, intermediate_size=32).save_pretrained(tmp_path / "model")
    train("--model", "model", "--data", data, *RECIPE, "--mesh", "expert=2", "--zero", 3, "--accumulate", 2)
    assert_losses(tmp_path, results := plain_results(tmp_path / "model", data, pack=True))
    assert metrics(tmp_path / "run", "balancing_loss") == pytest.approx([r.aux_loss.item() for r in results], rel=1e-5)
    picks = [logits.topk(2).indices.flatten().bincount(minlength=5).double() for logits in results[0].router_logits]
    assert metrics(tmp_path / "run", "expert_imbalance")[0] == pytest.approx(max(n.max() / n.mean() for n in picks))


@pytest.mark.slow
def test_a_hybrids_documents_get_a_row_each(train, tmp_path, data):
    tiny_model("lfm2").save_pretrained(tmp_path / "model")
    assert "each row has only one" in train("--model", "model", "--data", data, *RECIPE, "--chunk", 8).out
    assert_losses(tmp_path, plain_results(tmp_path / "model", data, pack=False))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "gemma4", "llama4", "qwen3_5"])
def test_text_alone_in_a_multimodal_wrapper(train, tmp_path, data, family):
    wrapper(family).save_pretrained(tmp_path / "model")
    run = train("--model", "model", "--data", data, *RECIPE, "--chunk", 8)
    assert_losses(tmp_path, plain_results(tmp_path / "model", data, pack="only one" not in run.out))
    assert "not split" not in run.out
