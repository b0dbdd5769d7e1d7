"""The static description of a sharded model: everything except its values. It is the key of the jit cache."""

import dataclasses
import fnmatch
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from equishard.backends.jax.arrays import check_dtype
from equishard.backends.jax.decoder.config import Config
from equishard.backends.jax.decoder.llama import LocalDecoder
from equishard.backends.jax.modules.graph import Graph
from equishard.backends.jax.modules.styles import module_layouts
from equishard.backends.jax.parallel import zero
from equishard.backends.jax.parallel.collectives import SHARDS
from equishard.backends.jax.parallel.layout import Layout, decoder_layouts
from equishard.backends.jax.pipeline.stages import Stage, decoder_stages, module_stages
from equishard.errors import EquishardError, suggest
from equishard.mesh import AXES
from equishard.plan import Plan
from equishard.traffic import Traffic


@dataclass(frozen=True)
class Structure:
    """`dtypes` are the compute dtypes of the weights. `plan.mesh` has its `data` size resolved.

    Each pipeline rank has a JAX mesh of its own in `meshes`, whose pipeline axis has size 1. A compiled program runs on
    one of them, `mesh`, which is the first unless `on_rank` chose another. Without a pipeline there are no `stages`.
    """

    module: Config | Graph
    plan: Plan
    meshes: tuple[jax.sharding.Mesh, ...]
    frozen: frozenset[str]
    layouts: Mapping[str, Layout] = field(hash=False)
    dtypes: Mapping[str, np.dtype] = field(hash=False)
    stages: tuple[Stage, ...] = ()
    rank: int = 0
    traffic: Traffic = field(default_factory=Traffic, compare=False)

    @property
    def mesh(self) -> jax.sharding.Mesh:
        return self.meshes[self.rank]

    def on_rank(self, rank: int) -> "Structure":
        return dataclasses.replace(self, rank=rank)

    @functools.cached_property
    def holders(self) -> dict[str, int]:
        """The pipeline rank that stores each weight. One that several stages read is with the first of them."""
        ranks = {name: stage.rank for stage in reversed(self.stages) for name in stage.weights}
        return {name: ranks.get(name, 0) for name in self.layouts}

    def mesh_of(self, name: str) -> jax.sharding.Mesh:
        return self.meshes[self.holders[name]]

    @property
    def trainable(self) -> list[str]:
        return [name for name in self.layouts if name not in self.frozen]

    @property
    def aliases(self) -> dict[str, str]:
        return self.module.aliases if isinstance(self.module, Config) else {}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: layout.shape for name, layout in self.layouts.items()}

    def specs(self, names: Iterable[str], stage: int) -> dict[str, PartitionSpec]:
        """The specs of tensors that ZeRO shards from `stage` on."""
        return {name: self.layouts[name].spec(self.plan.zero >= stage) for name in names}

    def on_devices(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
        return jax.shard_map(function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False)

    def sharding(self, spec: PartitionSpec | None = None) -> NamedSharding:
        """`spec` on this mesh; replicated by default."""
        return NamedSharding(self.mesh, PartitionSpec() if spec is None else spec)

    def grad_slots(self, weights: Mapping[str, Array], names: Iterable[str]) -> dict[str, Array]:
        return {name: zero.make_grad_slot(weights[name], self.layouts[name], self.plan) for name in names}

    def local_decoder(self, weights: Mapping[str, Array], grad_slots: Mapping[str, Array]) -> LocalDecoder:
        """Inside `shard_map`: the decoder as this device sees it. The gradients of `weights` reach `grad_slots`."""
        assert isinstance(self.module, Config)
        grad_slots = self.grad_slots(weights, [name for name in weights if name not in grad_slots]) | dict(grad_slots)
        held = {name: (weight, grad_slots[name]) for name, weight in weights.items()}

        def use(name: str, pair: tuple[Array, Array]) -> Array:
            return zero.use(self.layouts[name], self.plan, *pair)

        return LocalDecoder(self.module, self.plan, self.dtypes[self.module.embedding], held, use)


def make_structure(
    module: Config | Graph,
    tensors: Mapping[str, Any],
    plan: Plan,
    frozen: Iterable[str],
    devices: Sequence[jax.Device] | None,
) -> Structure:
    """The structure of `module` under `plan`. Of `tensors`, only the shapes and dtypes count."""
    if not isinstance(plan, Plan):
        raise EquishardError(f"plan must be an equishard.Plan(...), not {plan!r}.")
    plan, meshes = _make_meshes(plan, list(jax.devices() if devices is None else devices))
    _check_plan(plan, isinstance(module, Config), meshes[0].devices.flat[0])
    if plan.mesh.expert > (most := module.experts.count if isinstance(module, Config) and module.experts else 1):
        raise EquishardError(
            f"expert={plan.mesh.expert} needs a Decoder with at least that many experts in a layer. "
            f"Use {plan.mesh.with_experts_up_to(most)}."
        )
    shards = plan.mesh.size(*SHARDS) if plan.zero else 1
    chosen = {None: None, "fp32": jnp.float32, "bf16": jnp.bfloat16}[plan.precision]
    dtypes = {name: check_dtype(chosen or tensor.dtype) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if 0 in tensor.shape:
            raise EquishardError(f"{name} is empty, which XLA cannot shard. Remove it, or use the torch backend.")
        if dtypes[name] not in (jnp.bfloat16, jnp.float32, jnp.float64) or not jnp.issubdtype(
            tensor.dtype, jnp.floating
        ):
            raise EquishardError(
                f"{name} is {tensor.dtype}, but the JAX backend trains in bfloat16, float32 or float64. "
                'Give it floating-point weights, and set precision="bf16" or "fp32".'
            )
    if isinstance(module, Graph):
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        layouts = module_layouts(module, shapes, plan, shards)
        stages = module_stages(module, shapes, plan) if plan.mesh.pipeline > 1 else ()
        return Structure(module, plan, meshes, _match(frozen, list(layouts), {}), layouts, dtypes, stages)
    if len(set(dtypes.values())) > 1:
        raise EquishardError('The decoder\'s weights differ in dtype. Set precision="bf16" or "fp32".')
    layouts = decoder_layouts(module, plan.mesh, shards)
    stages = decoder_stages(module, plan) if plan.mesh.pipeline > 1 else ()
    return Structure(module, plan, meshes, _match(frozen, list(layouts), module.aliases), layouts, dtypes, stages)


def _make_meshes(plan: Plan, devices: list[jax.Device]) -> tuple[Plan, tuple[jax.sharding.Mesh, ...]]:
    if jax.process_count() > 1:
        raise EquishardError("The JAX backend drives its devices from one process. Use the torch backend on several.")
    need, open_data = plan.mesh.size(), plan.mesh.data is None
    if len(devices) < need or (open_data and len(devices) % need):
        raise EquishardError(
            f"{plan.mesh} needs {'a multiple of ' * open_data}{need} devices, but JAX has {len(devices)}. Set "
            f"Mesh.data to use only the first ones, change the mesh, or on a CPU set JAX_NUM_CPU_DEVICES={need}."
        )
    mesh = plan.mesh.resolve(len(devices) if open_data else need)
    grid = np.array(devices[: mesh.size()]).reshape([mesh.size(axis) for axis in AXES])
    parts = np.split(grid, mesh.pipeline, AXES.index("pipeline"))
    return dataclasses.replace(plan, mesh=mesh), tuple(jax.sharding.Mesh(part, AXES) for part in parts)


def _check_plan(plan: Plan, decoder: bool, device: jax.Device) -> None:
    fpdt, host = plan.fpdt, any(memory.kind == "pinned_host" for memory in device.addressable_memories())
    asked = {
        'precision="fp16"': plan.precision == "fp16",
        "offload.optimizer": plan.offload.optimizer,
        "offload.parameters": plan.offload.parameters,
        "sequence_split": plan.sequence_split,
        "tensor_rules for a Decoder": decoder and plan.tensor_rules,
        "hierarchical_gather": plan.hierarchical_gather,
        "fpdt.device_budget": fpdt and fpdt.offload and fpdt.device_budget,
        "fpdt.host_budget": fpdt and fpdt.offload and fpdt.host_budget is not None,
        f"fpdt.offload on {device.platform}, which has no pinned host memory": fpdt and fpdt.offload and not host,
    }
    if not decoder:
        needs = {
            "mesh.sequence": plan.mesh.sequence > 1,
            "fpdt": fpdt,
            "checkpointing (use nnx.remat)": plan.checkpointing,
        }
        asked |= {f"{name} for a module other than Decoder": value for name, value in needs.items()}
    if refused := [name for name, value in asked.items() if value]:
        raise EquishardError(
            f"The JAX backend does not support the plan's {', '.join(refused)}. Turn it off, or use the torch backend."
        )


def _match(patterns: Iterable[str], names: list[str], aliases: Mapping[str, str]) -> frozenset[str]:
    found = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matched = [name for name in [*names, *aliases] if fnmatch.fnmatchcase(name, pattern)]
        if not matched:
            raise EquishardError(f"frozen: {pattern!r} matches no parameter. {suggest(pattern, names)}")
        found |= {aliases.get(name, name) for name in matched}
    return frozenset(found)
