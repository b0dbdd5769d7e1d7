"""`generate` for a global batch: each rank continues some of the rows on a whole copy of the model."""

import contextlib
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from equishard.backends.torch.api.access import whole_model
from equishard.backends.torch.api.sharding import Sharded
from equishard.backends.torch.comm import collectives
from equishard.backends.torch.hf.rows import BatchRows
from equishard.backends.torch.utils.randomness import mix, seeded
from equishard.layout import split


def generate_on_all_ranks(state: Sharded, module: Any, seed: int, args: Any, kwargs: dict[str, Any]) -> Any:
    """What `module.generate(*args, **kwargs)` returns, on every rank. Only the samples depend on the mesh."""
    world, ranks = state.world, state.world.all

    def setting(name: str) -> Any:
        configs = kwargs.get("generation_config"), module.generation_config
        return next((v for v in (kwargs.get(name), *(getattr(c, name, None) for c in configs)) if v is not None), None)

    inputs = dict(zip(["inputs"], args, strict=False)) | kwargs
    # Settings such as `suppress_tokens` are lists that may by chance be as long as the batch.
    whole = BatchRows(module, {key: value for key, value in inputs.items() if isinstance(value, Tensor)})
    per_row_callbacks = any(inputs.get(name) for name in ("prefix_allowed_tokens_fn", "logits_processor", "streamer"))
    divides = whole.count > 1 and len(args) < 2 and not (setting("return_dict_in_generate") or per_row_callbacks)
    with whole_model(state, state.model, keep_edits=False):
        if ranks.size == 1 or not divides:
            with seeded(seed, world.device) if ranks.size > 1 else contextlib.nullcontext():
                return module.generate(*args, **kwargs)
        rows = split(whole.count, ranks.size)[ranks.rank]
        others = {key: value for key, value in inputs.items() if key not in whole.batch}
        with world.together(), seeded(mix(seed, ranks.rank), world.device):
            own = module.generate(**whole.take(rows or range(1)), **others)
    shapes = ranks.exchange([len(own) * bool(rows), own.shape[1]])
    pad = next((token for token in (setting("pad_token_id"), setting("eos_token_id")) if token is not None), 0)
    width = max(width for count, width in shapes if count)
    padded = F.pad(
        own[: shapes[ranks.rank][0]], (0, width - own.shape[1]), value=pad[0] if isinstance(pad, list) else pad
    )
    return collectives.gather(padded, 0, ranks, [count for count, _ in shapes])
