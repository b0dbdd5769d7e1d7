"""`generate` for a global batch: each rank continues some of the rows."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from equishard.backends.torch import parts
from equishard.backends.torch.comm import collectives
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.hf.rows import BatchRows, bare_entries, match_rows
from equishard.backends.torch.hf.sampling import Sampler
from equishard.backends.torch.parts import parts_in
from equishard.backends.torch.runtime.bare import Bare
from equishard.backends.torch.runtime.state import Sharded
from equishard.backends.torch.runtime.whole_model import whole_model
from equishard.backends.torch.utils.randomness import fingerprint, mix, seeded
from equishard.layout import split


def generate_on_all_ranks(state: Sharded, module: Any, seed: int, args: Any, kwargs: dict[str, Any]) -> Any:
    """What `module.generate(*args, **kwargs)` returns, from a whole copy of the model on each rank."""
    world, ranks = state.world, state.world.all

    inputs = dict(zip(["inputs"], args, strict=False)) | kwargs
    # Settings such as `suppress_tokens` are lists that may by chance be as long as the batch.
    whole = BatchRows(module, {key: value for key, value in inputs.items() if isinstance(value, Tensor)})
    divides = whole.count > 1 and _divides(state, module, args, kwargs)
    with whole_model(state, state.model):
        if ranks.size == 1 or not divides:
            with contextlib.nullcontext() if _seeded_alike(world) else seeded(seed, world.device):
                return module.generate(*args, **kwargs)
        rows = split(whole.count, ranks.size)[ranks.rank]
        others = {key: value for key, value in inputs.items() if key not in whole.batch}
        sampling = _sampling(world, module, kwargs, rows or range(1), whole.count)
        with sampling, world.together(), seeded(mix(seed, ranks.rank), world.device):
            own = module.generate(**whole.take(rows or range(1)), **others)
    shapes = ranks.exchange([len(own) * bool(rows), own.shape[1]])
    width = max(width for count, width in shapes if count)
    padded = _padded(own[: shapes[ranks.rank][0]], width, module, kwargs)
    return collectives.gather(padded, 0, ranks, [count for count, _ in shapes])


def generate_on_parts(state: Sharded, module: Any, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wraps `generate`. For parts it returns a part: each data rank continues its own rows, on the sharded model."""
    world = state.world
    if not parts_in((args, kwargs)):
        return inner(*args, **kwargs)
    args, kwargs = state.calls.accept((args, kwargs), None)
    if not parts_in((args, kwargs)) or not _divides(state, module, args, kwargs):
        args, kwargs = parts.whole((args, kwargs), "generate")
        with world.splitting_rows(False):
            return inner(*args, **kwargs)
    inputs = dict(zip(["inputs"], args, strict=False)) | kwargs
    tensors, lead = match_rows(module, {key: value for key, value in inputs.items() if isinstance(value, Tensor)})
    bare = Bare(lead, world, None)
    rows = range(bare.start, bare.start + bare.size)
    with _sampling(world, module, kwargs, rows, bare.cut.total), bare.running():
        own = inner(**(inputs | bare_entries(tensors, bare.take(tensors), bare.cut, bare.start, bare.size)))
    width = max(lead.cut.peers.exchange(own.shape[1] * (not bare.is_filler), "generate"))
    return bare.give(_padded(own, width, module, kwargs), 0)


def _seeded_alike(world: World) -> bool:
    return len(set(world.control.meet("generate()", str(fingerprint(world.device))))) == 1


@contextlib.contextmanager
def _sampling(world: World, module: Any, kwargs: dict[str, Any], rows: range, total: int) -> Iterator[None]:
    """Inside, `rows` get the plain model's samples. Ranks that the script has seeded apart keep their own streams."""
    if not (_setting(module, kwargs, "do_sample") and _seeded_alike(world)):
        yield
        return
    sampler = Sampler(world.device, rows, total)
    with sampler.choosing(module):
        yield
    sampler.finish(max(map(int, world.control.meet("the end of sampling", str(sampler.steps)))))


def _divides(state: Sharded, module: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether some rows can be continued without the others."""
    sees_all_rows = any(kwargs.get(name) for name in ("prefix_allowed_tokens_fn", "logits_processor", "streamer"))
    scaled_ropes = state.lm is not None and bool(state.lm.decoder.scaled_ropes)
    searches = (_setting(module, kwargs, "num_beams") or 1) > 1 or kwargs.get("assistant_model") is not None
    if searches and _setting(module, kwargs, "do_sample"):  # its noise has another shape
        return False
    return len(args) < 2 and not (_setting(module, kwargs, "return_dict_in_generate") or sees_all_rows or scaled_ropes)


def _setting(module: Any, kwargs: dict[str, Any], name: str) -> Any:
    configs = kwargs.get("generation_config"), module.generation_config
    values = kwargs.get(name), *(getattr(config, name, None) for config in configs)
    return next((value for value in values if value is not None), None)


def _padded(tokens: Tensor, width: int, module: Any, kwargs: dict[str, Any]) -> Tensor:
    candidates = (_setting(module, kwargs, name) for name in ("pad_token_id", "eos_token_id"))
    pad = next((token for token in candidates if token is not None), 0)
    return F.pad(tokens, (0, width - tokens.shape[1]), value=pad[0] if isinstance(pad, list) else pad)
