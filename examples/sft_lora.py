"""Fine-tune SmolLM2-135M with TRL's SFTTrainer and LoRA, with each row split over all ranks.

pip install ".[trl,lora]"
torchrun --nproc-per-node 2 examples/sft_lora.py
"""

import os

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import equishard as es
from equishard.integrations.transformers import with_plan

plan = es.Plan(mesh=es.Mesh(sequence=int(os.environ.get("WORLD_SIZE", 1))), zero=3, fpdt=es.FPDT(chunk=16))
sums = [{"prompt": f"What is {a} + {a + 1}?", "completion": f" It comes to {2 * a + 1}, captain."} for a in range(8)]
gpu = torch.cuda.is_available()
settings = SFTConfig(
    "runs/sft-lora",
    per_device_train_batch_size=2,
    num_train_epochs=1,
    learning_rate=2e-3,
    logging_steps=1,
    bf16=gpu,
    use_cpu=not gpu,
)
trainer = with_plan(SFTTrainer, plan)(  # the one changed line; it was `SFTTrainer(`
    "HuggingFaceTB/SmolLM2-135M",
    settings,
    train_dataset=Dataset.from_list(sums),
    peft_config=LoraConfig(r=8, target_modules="all-linear"),
)
trainer.train()
trainer.save_model()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
