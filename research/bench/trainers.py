"""The step of `training.py`, run by transformers' and TRL's own training loops."""

import queue
import tempfile
import threading
from typing import Any

import torch
from torch import Tensor

from equishard.plan import Plan
from equishard.research.bench.records import Size, Trial
from equishard.research.bench.training import ADAMW, CLIP, llama, random_rows, training_trial


def trainer(size: Size, device: torch.device, sft: bool = False) -> Trial:
    """`train()` runs in a thread, and stops after each step until the next is asked for."""
    import transformers

    from equishard.integrations.transformers import with_plan

    wanted, done = threading.Semaphore(0), queue.Queue[Any]()

    class Pause(transformers.TrainerCallback):
        def on_log(self, *args: Any, logs: Any, **kwargs: Any) -> None:
            done.put((torch.tensor(logs["loss"]), logs["grad_norm"]))
            wanted.acquire()

    rows = torch.cat([random_rows(size, rank) for rank in range(size.ranks)]).tolist()
    folder, model = tempfile.TemporaryDirectory(), llama(size, device)
    settings: dict[str, Any] = {
        "output_dir": folder.name,
        "per_device_train_batch_size": size.rows,
        "train_sampling_strategy": "sequential",
        "num_train_epochs": 10**3,
        "lr_scheduler_type": "constant",
        "max_grad_norm": CLIP,
        "logging_steps": 1,
        "save_strategy": "no",
        "bf16": False,
        "use_cpu": device.type == "cpu",
        "activation_checkpointing": False,
        "disable_tqdm": True,
    }
    given = {"optimizers": (torch.optim.AdamW(model.parameters(), **ADAMW), None), "callbacks": [Pause()]}
    cls, args, data = _sft(rows * 32, size, settings, given) if sft else _plain(rows * 32, settings)
    run = with_plan(cls, Plan(zero=3, precision=size.precision))(model, args, train_dataset=data, **given)

    def train() -> None:
        wanted.acquire()
        try:
            with folder, torch.cuda.device(device if device.type == "cuda" else -1):
                run.train()
        except Exception as error:
            done.put(error)

    def step(batch: dict[str, Any]) -> tuple[Tensor, Any]:
        wanted.release()
        if isinstance(result := done.get(), Exception):
            raise result
        return result

    threading.Thread(target=train, daemon=True).start()
    return training_trial(step, size, device)


def _plain(rows: list[list[int]], settings: dict[str, Any]) -> tuple[Any, Any, Any]:
    from transformers import Trainer, TrainingArguments

    return Trainer, TrainingArguments(**settings), [{"input_ids": row, "labels": row} for row in rows]


def _sft(rows: list[list[int]], size: Size, settings: dict[str, Any], given: dict[str, Any]) -> tuple[Any, Any, Any]:
    import datasets
    import tokenizers
    from transformers import PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, "<pad>"))
    given["processing_class"] = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<pad>")
    return SFTTrainer, SFTConfig(**settings, max_length=size.tokens), datasets.Dataset.from_dict({"input_ids": rows})
