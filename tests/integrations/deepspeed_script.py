"""A script for DeepSpeed. Run under torchrun with DeepSpeed installed, it writes the reference for the tests:

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m tests.integrations.deepspeed_script
"""

import json
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

REFERENCE = Path(__file__).parent / "deepspeed_script.json"
CONFIG = {
    "train_batch_size": 8,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.7,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.05, "eps": 0.01, "weight_decay": 0.1, "torch_adam": True}},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": {"warmup_num_steps": 2, "warmup_max_lr": 0.05, "total_num_steps": 8},
    },
    "zero_optimization": {"stage": 3},
}


def layers():
    made = [nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 2)]
    for number, parameter in enumerate(p for layer in made for p in layer.parameters()):
        parameter.data.copy_((torch.arange(parameter.numel()) * 1.7 + number).sin().view_as(parameter))
    return made


def data():
    x = torch.arange(72.0).view(24, 3).cos()
    return torch.utils.data.TensorDataset(x, 3 * x[:, :2] * x[:, 1:])


def train(deepspeed, config, folder=None, resume=False):
    """Returns the logs, and the trained model's outputs."""
    model = nn.Sequential(*layers())
    engine, _, loader, scheduler = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), training_data=data(), config=config
    )
    first, logs = engine.load_checkpoint(folder)[1]["epoch"] if resume else 0, []
    for epoch in range(first, 2):
        for x, y in loader:
            loss = F.mse_loss(engine(x), y)
            engine.backward(loss)
            mean, is_boundary = loss.detach().clone(), engine.is_gradient_accumulation_boundary()
            engine.step()
            dist.all_reduce(mean)
            logs.append({"loss": mean.item() / dist.get_world_size(), "steps": engine.global_steps})
            if is_boundary:
                logs[-1] |= {"rate": scheduler.get_last_lr()[0], "norm": float(engine.get_global_grad_norm())}
        if folder and not epoch:
            engine.save_checkpoint(folder, client_state={"epoch": 1})
    with torch.no_grad():
        return logs, engine(data().tensors[0]).flatten().tolist()


if __name__ == "__main__":
    import deepspeed

    deepspeed.init_distributed("gloo")
    logs, outputs = train(deepspeed, CONFIG)
    if dist.get_rank() == 0:
        REFERENCE.write_text(json.dumps({"deepspeed": deepspeed.__version__, "logs": logs, "outputs": outputs}) + "\n")
