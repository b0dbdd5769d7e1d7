"""A stock decoder runs on bare pieces. The user's hooks and modules in it get parts again, through a window."""

import collections
import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.checks import hooks, own_code
from equishard.backends.torch.hf.attention import is_attention
from equishard.backends.torch.parts import Cut, Part, as_part, cut_from, whole
from equishard.backends.torch.parts.part import Wrapper
from equishard.backends.torch.parts.turns import Sealed, Total
from equishard.backends.torch.runtime.bare import Bare
from equishard.backends.torch.runtime.calls import Calls
from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.backends.torch.utils.patches import temporarily
from equishard.backends.torch.utils.trees import call_with, map_tensors
from equishard.errors import EquishardError

Forward = Callable[..., Any]

_FILLER = "_equishard_filler"
_CALLS = 1024  # that may wait for their backward


class Windows:
    """Of one decoder. With `splits_tokens`, attention gets a mask that only bare pieces can take."""

    def __init__(
        self, decoder: nn.Module, calls: Calls, splits_tokens: bool, draws_noise: Callable[[nn.Module], bool]
    ) -> None:
        self.draws_noise = draws_noise
        self.decoder = decoder
        self.calls = calls
        self.world = calls.world
        self.splits_tokens = splits_tokens
        self._bare: Bare | None = None
        self._calls = collections.deque[tuple[range, Bare | None]](maxlen=_CALLS)  # each with its nodes' numbers
        self._own: set[nn.Module] = set()
        self._hooked: set[nn.Module] = set()
        self._towers: set[nn.Module] = set()
        self._wrapped: set[tuple[nn.Module, str]] = set()
        self._stock: dict[nn.Module, Any] = {}  # each library module that was seen, with its `forward` then

    @property
    def bare(self) -> Bare | None:
        """The call that is under way, or that a checkpoint is running again. None if it has no parts."""
        if (node := torch_compat.running_node()) is not None:
            number = torch_compat.node_number(node)
            self._bare = next((bare for nodes, bare in reversed(self._calls) if number in nodes), self._bare)
        return self._bare

    @contextlib.contextmanager
    def during(self, bare: Bare | None) -> Iterator[None]:
        """Around a call of the decoder, before `bare` has taken any tensor."""
        first = torch_compat.next_node_number()
        own = self._bare = copy.copy(bare)
        if own is not None:
            own.forget_tensors()
        try:
            yield
        finally:
            if torch.is_grad_enabled() and (self._own or self._hooked):
                self._calls.append((range(first, torch_compat.next_node_number()), own))

    def find(self) -> tuple[set[nn.Module], set[nn.Module]]:
        """The outermost modules that are the user's own or draw noise, and the others that the user has hooked."""
        own: set[nn.Module] = set()
        hooked = set()
        for module in self._walk(self.decoder, own):
            if hooks.sees_whole(module):
                hooked.add(module)
        return own, hooked

    def open(self, own: set[nn.Module], hooked: set[nn.Module]) -> None:
        self._own, self._hooked = own, hooked
        self._towers = set(filter(self._is_in_tower, own | hooked))
        for module in own:
            self.calls.wrap(module.modules())
        for module in own | hooked:
            self._wrap(module, self._show_parts, torch_compat.CALL)
        for module in hooked:
            self._wrap(module, self._run_bare, "forward")

    def prepare(self, modules: Iterable[nn.Module]) -> None:
        """Wrap these now, so that the wrappers that follow see bare pieces."""
        for module in modules:
            self._wrap(module, self._show_parts, torch_compat.CALL)

    def _is_in_tower(self, module: nn.Module) -> bool:
        """Whether it works on images or sounds, of which each row may have any number."""
        model: Any = self.decoder
        if not hf_compat.is_multimodal_lm(model) or module is model.get_output_embeddings():
            return False
        text = model.get_decoder()
        return module not in text.modules() and text not in module.modules()

    def _walk(self, parent: nn.Module, own: set[nn.Module]) -> Iterator[nn.Module]:
        for module in torch_compat.children(parent).values():
            if module is None:
                continue
            if self._is_users(module) or self.draws_noise(module):
                own.add(module)
            else:
                yield module
                yield from self._walk(module, own)

    def _is_users(self, module: nn.Module) -> bool:
        if module in self._stock and self._stock[module] is vars(module).get("forward"):
            return False
        if own_code.is_library_module(module) or type(module).forward is nn.Module.forward:
            self._stock[module] = vars(module).get("forward")
            return False
        if getattr(module, "piecewise", False) is True:
            return False
        return not (self.splits_tokens and any(map(is_attention, module.modules())))

    def _wrap(self, module: nn.Module, around: Forward, method: str) -> None:
        if (module, method) not in self._wrapped:
            self._wrapped.add((module, method))
            self.calls.patches.wrap(module, functools.partial(around, module), method)

    @torch.compiler.disable(recursive=False)
    def _show_parts(self, module: nn.Module, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if module not in self._own and module not in self._hooked:
            return inner(*args, **kwargs)
        in_call = self.world.on_pieces or (torch_compat.backward_pass() is not None and not _holds_parts(args, kwargs))
        if self.bare is None or not in_call:
            return inner(*args, **kwargs)
        window = _Window(self.bare, module in self._towers)
        watch = self.bare.watch
        changes: list[Any] = [(self.world, "on_pieces", False)]
        changes += [] if watch is None else [(watch, "blocks", watch.blocks + 1)]
        inside = module.modules() if module in self._own else [module]
        with self.world.splitting_rows(False), temporarily(changes), _recording_bare(inside, window):
            return window.hide(call_with(inner, (args, kwargs), window.show((args, kwargs))))

    @torch.compiler.disable(recursive=False)
    def _run_bare(self, module: nn.Module, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if module not in self._hooked or self.bare is None or not _holds_parts(args, kwargs):
            return inner(*args, **kwargs)
        window = _Window(self.bare, module in self._towers)
        with self.world.splitting_rows(True), temporarily([(self.world, "on_pieces", True)]):
            return window.show(call_with(inner, (args, kwargs), window.hide((args, kwargs))))


@contextlib.contextmanager
def _recording_bare(modules: Iterable[nn.Module], window: "_Window") -> Iterator[None]:
    """A hook that collects results for the decoder's own use, such as the routers' logits, gets bare pieces."""

    def on_pieces(hook: Callable[..., Any], module: nn.Module, args: Any, result: Any) -> None:
        hook(module, args, window.hide(result))

    with contextlib.ExitStack() as undo:
        for table, _ in map(torch_compat.forward_hook_tables, modules):
            for key, hook in table.items():
                if hf_compat.is_recording_hook(hook):
                    table[key] = functools.partial(on_pieces, hook)
                    undo.callback(table.__setitem__, key, hook)
        yield


def _holds_parts(args: Any, kwargs: Any) -> bool:
    return any(type(tensor) is Part for tensor in (*args, *kwargs.values()))


class _OutOfReach(Sealed):
    """For a tower. A rank does not know how many images the others have, nor whether they run the tower at all."""

    def require_ranks(self, operation: str) -> None:
        self.peers.require_ranks(operation)

    def _meet(self, operation: str, shape: object, dtype: torch.dtype) -> None:
        self.require_ranks(operation)
        raise EquishardError(
            f"A hook or a module of your own in a vision or audio tower calls {operation} on the media of all rows, "
            "but each data rank runs the tower on its own. Use backend.local(x) for this rank's, or Mesh(data=1)."
        )


class _Window:
    """Converts by shape. It needs no collective, so a hook on one rank alone can pass too."""

    def __init__(self, bare: Bare, in_tower: bool) -> None:
        self.bare = copy.copy(bare) if in_tower else bare
        if in_tower:
            self.bare.cut = Cut(bare.cut.sizes, _OutOfReach(bare.cut.peers))
        self._other: dict[int, tuple[Tensor, Tensor]] = {}  # each tensor that was converted, and its counterpart

    @torch.compiler.disable
    def show(self, tree: Any) -> Any:
        return map_tensors(functools.partial(self._once, self._show), tree)

    @torch.compiler.disable
    def hide(self, tree: Any) -> Any:
        return map_tensors(functools.partial(self._once, self._hide), tree)

    def _once(self, convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        if id(tensor) not in self._other:
            with torch_compat.unguarded():
                self._other[id(tensor)] = tensor, convert(tensor)
        return self._other[id(tensor)][1]

    def _show(self, tensor: Tensor) -> Tensor:
        bare, axis = self.bare, self.bare.axis
        if type(tensor) is not Tensor or tensor.ndim <= axis:
            return tensor
        if axis and len(tensor) > 1:  # the tokens of a packed row, flattened
            axis = 0
        cut = bare.cut.scaled(tensor.shape[axis], bare.size) if not tensor.shape[axis] % bare.size else None
        if cut is None:
            return tensor
        part = as_part(tensor.narrow(axis, 0, 0) if bare.is_filler else tensor, axis, cut, bare.watch)
        if bare.is_filler:
            vars(part)[_FILLER] = tensor
        return part

    def _hide(self, tensor: Tensor) -> Tensor:
        """A filler rank goes on with what it has shown, or else with zeros."""
        if _FILLER in vars(tensor):
            filler = vars(tensor)[_FILLER]
            if type(tensor) is Part and tensor.requires_grad and torch.is_grad_enabled():
                return torch.cat([tensor.bare(), filler], tensor.axis)  # backward must pass the part, for its hooks
            return filler
        if type(tensor) is Total:
            return tensor.beside_parts()
        bare = self.bare
        axis = tensor.axis if type(tensor) is Part else bare.axis
        if tensor.ndim <= axis + (not isinstance(tensor, Wrapper)) or tensor.shape[axis] % bare.cut.total:
            return tensor
        cut = bare.cut.scaled(tensor.shape[axis], bare.cut.total)
        if cut is None or (type(tensor) is not Part and bare.cut.total == 1):
            return tensor
        if type(tensor) is not Part or tensor.cut != cut:
            tensor = cut_from(whole(tensor, "another cut"), axis, cut)
        piece = tensor.bare()
        if not bare.is_filler:
            return piece
        shape = list(piece.shape)
        shape[axis] = tensor.shape[axis] // bare.cut.total * bare.size
        return torch.cat([piece, piece.new_zeros(shape)], axis)
