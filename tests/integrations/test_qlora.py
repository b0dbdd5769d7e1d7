"""QLoRA as TRL's scripts have it: a 4-bit model, paged 8-bit Adam, a resume on another mesh, and a merge."""

import pytest
import torch
import transformers

from equishard import FPDT, Mesh, Plan
from equishard.backends import torch as backend
from tests.integrations.support import planned, settings, texts, tokenizer
from tests.torch.quantized.models import WIDE, four_bits, in_bitsandbytes, lora, saved

trl = pytest.importorskip("trl")
pytest.importorskip("bitsandbytes")

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def trainer_for(source, folder, plan, rows):
    import datasets

    transformers.set_seed(0)
    words = transformers.AutoTokenizer.from_pretrained(source) if source == SMOLLM2 else tokenizer()
    changes = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "gradient_accumulation_steps": 1}
    changes |= {"optim": "paged_adamw_8bit", "learning_rate": 1e-3, "max_length": 24}
    return planned(trl.SFTTrainer, plan)(
        transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=four_bits(), dtype=torch.float32),
        trl.SFTConfig(**settings(folder, plan, rows=2, **changes)),
        train_dataset=datasets.Dataset.from_dict({"text": rows}),
        processing_class=words,
        peft_config=lora(r=8),
    )


def losses_of(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def trains_resumes_and_merges(source, folder, rows):
    alone = trainer_for(source, folder, None, rows)
    alone.train()
    first = trainer_for(source, folder, Plan(zero=3), rows)
    first.train()
    second = trainer_for(source, folder / "later", Plan(mesh=Mesh(tensor=2), fpdt=FPDT(chunk=8)), rows)
    second.train(resume_from_checkpoint=str(folder / "planned/checkpoint-2"))
    assert len(losses_of(alone)) == 4
    for trainer in (first, second):
        assert losses_of(trainer) == pytest.approx(losses_of(alone), rel=2e-4)

    backend.export(folder / "merged", second.model, merge=True, dtype="fp32")
    ids = torch.arange(3, 20)[None]
    with torch.no_grad():
        expected = second.model.eval()(input_ids=ids).logits
        with second.model.disable_adapter():
            trained = (second.model(input_ids=ids).logits - expected).norm()
        assert (in_bitsandbytes(folder / "merged")(ids).logits - expected).norm() < 0.01 * trained


def test_a_small_llama(ranks, tmp_path):
    ranks.run(2, trains_resumes_and_merges, str(saved(tmp_path / "base", **WIDE)), tmp_path, texts(8, 0, 6))


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2(tmp_path):
    from pydoc_data.topics import topics

    from equishard.research.ranks import Ranks

    with Ranks(timeout=800) as ranks:
        rows = [" ".join(text.split()[5:45]) for text in list(topics.values())[:8]]
        ranks.run(2, trains_resumes_and_merges, SMOLLM2, tmp_path, rows)
