"""The DeepSpeed keys that are ignored or refused, and `Section`, which makes sure that no key goes unnoticed."""

import difflib
import math
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from equishard.errors import EquishardError, suggest

_STAGE_3 = """prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters
    max_reuse_distance gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save
    module_granularity_threshold use_all_reduce_for_fetch_params allgather_sequential"""
_OFFLOAD = """buffer_count buffer_size max_in_cpu pin_memory pipeline_read pipeline_write fast_init ratio super_offload
    cpuadam_cores_perc"""
_BF16 = "immediate_grad_update check_grad_overflow check_overflow"

TUNING = {
    "": """steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers comms_logger flops_profiler
        tensorboard wandb comet csv_monitor monitor_config zero_allow_untested_optimizer zero_force_ds_cpu_optimizer
        prescale_gradients gradient_predivide_factor disable_allgather disable_python_gc sparse_gradients
        activation_checkpointing aio checkpoint nebula datastates compile autotuning graph_harvesting hybrid_engine
        dataloader_drop_last managed_gradient_accumulation seq_parallel_communication_data_type
        use_data_before_expert_parallelism fp32_allreduce""",
    "zero_optimization": f"""contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce
        allgather_partitions allgather_bucket_size overlap_comm compute_grad_norm retain_gpu_grad_partition_until_step
        load_from_fp32_weights elastic_checkpoint sub_group_size cpu_offload_use_pin_memory ignore_unused_parameters
        legacy_stage1 round_robin_gradients parameter_alignment zero_hpz_partition_size memory_efficient_linear
        pipeline_loading_checkpoint override_module_apply log_trace_cache_warnings enable_sanity_checks leaf_module
        save_muon_momentum_buffer_in_memory reflow {_STAGE_3} {" ".join(f"stage3_{k}" for k in _STAGE_3.split())}""",
    "zero_optimization.offload_optimizer": _OFFLOAD,
    "zero_optimization.offload_param": _OFFLOAD,
    "fp16": """auto_cast loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis
        min_loss_scale""",
    "bf16": _BF16,
    "bfloat16": _BF16,
    "data_types": "keep_in_fp32_modules",
    "tensor_parallel": """tp_overlap_comm vocab_parallel_lm_head vocab_parallel_ce_backend vocab_parallel_embedding
        partition_config preset_model keep_module_on_host dtype injection_policy_tuple replace_with_kernel_inject""",
    "tensor_parallel.tp": "tp_grain_size",
    "expert_parallel": """preset_model use_grouped_mm grouped_mm_backend moe_layer_pattern expert_pattern router_pattern
        shared_experts_pattern has_shared_experts""",
    "pipeline": "partition partition_method seed_layers pipe_partitioned grad_partitioned use_reentrant",
    "optimizer": "legacy_fusion",
    "optimizer.params": "set_grad_none fused foreach",
}
"""By section, the keys that change only speed, memory or logs."""

_ROUTING = "load_balance_coeff route_norm num_expert_groups num_limited_groups"
_MASTERS = "master weights and optimizer state are always fp32 here"
UNSUPPORTED = {
    **dict.fromkeys(("amp", "torch_autocast"), 'use "bf16": {"enabled": true} or "fp16" for mixed precision'),
    "moe": 'use "expert_parallel": {"enabled": true, "autoep_size": n} on a transformers mixture of experts',
    **dict.fromkeys(
        (f"expert_parallel.{key}" for key in _ROUTING.split()), "the model's own router and config decide the routing"
    ),
    **dict.fromkeys(("curriculum_learning", "data_efficiency", "elasticity"), "batches are never reshaped here"),
    **dict.fromkeys(("progressive_layer_drop", "sparse_attention"), "no layer or attention block is ever skipped here"),
    **dict.fromkeys(
        (
            *("compression_training", "quantize_training", "weight_quantization", "eigenvalue"),
            *(f"zero_optimization.zero_quantized_{what}" for what in ("weights", "nontrainable_weights", "gradients")),
            "zero_optimization.zeropp_loco_param",
        ),
        "nothing is quantized here",
    ),
    "zero_optimization.zenflow": "every gradient is applied at every step here",
    "fp16.fp16_master_weights_and_grads": _MASTERS,
    **{
        f"{name}.bf16_{what}": _MASTERS
        for name in ("bf16", "bfloat16")
        for what in ("master_weights_and_grads", "optimizer_states")
    },
    "data_types.param_dtype": 'set the precision with "bf16" or "fp16"',
    "data_types.buffer_dtype": "buffers keep their dtype here",
    "optimizer.params.max_grad_norm": 'use "gradient_clipping"',
}
"""Keys that would change the result, and why they are refused unless they are switched off."""

TOP_LEVEL = (
    *("zero_optimization", "fp16", "bf16", "bfloat16", "communication_data_type", "data_types", "tensor_parallel"),
    *("sequence_parallel_size", "data_parallel_size", "expert_parallel", "optimizer", "scheduler", "gradient_clipping"),
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_allreduce_op"),
    "pipeline",
    *TUNING[""].split(),
    *(key for key in UNSUPPORTED if "." not in key),
)
_ZERO_ONLY = ("stage", "zero_stage", "offload_optimizer", "offload_param", "cpu_offload", "mics_shard_size")


def is_auto(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() == "auto")


def is_off(value: object) -> bool:
    if isinstance(value, Mapping) and "enabled" in value:
        value = value["enabled"]
    return not value or is_auto(value) or (isinstance(value, str) and value.strip().lower() == "false")


class Section:
    """One table of a config, which records the keys that are read. A missing key, null and "auto" read as None."""

    def __init__(self, table: object, path: str = "", plan_fields: Collection[str] = ()) -> None:
        if not isinstance(table, Mapping):
            raise EquishardError(f"{path} must be a table of settings, not {reprlib.repr(table)}.")
        self.table, self.path, self._plan_fields = table, path, plan_fields
        self._read: list[str] = []
        self._skipped: list[str] = []
        self._inner: list[Section] = []

    def name(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def get(self, key: str) -> Any:
        self._read.append(key)
        return None if is_auto(value := self.table.get(key)) else value

    def skip(self, key: str) -> None:
        """List `key` as ignored."""
        self._read.append(key)
        self._skipped += [self.name(key)] if key in self.table else []

    def section(self, key: str) -> "Section":
        self._inner.append(Section(self.get(key) or {}, self.name(key)))
        return self._inner[-1]

    def wrong(self, key: str, expected: str) -> EquishardError:
        return EquishardError(f"{self.name(key)} must be {expected}, not {reprlib.repr(self.table.get(key))}.")

    def number(self, key: str, least: float = 0) -> float | None:
        if (value := self.get(key)) is None:
            return None
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not least <= number < math.inf:
            raise self.wrong(key, f"a number of at least {least}")
        return number

    def integer(self, key: str, least: int = 0) -> int | None:
        number = self.number(key, least)
        if number is not None and not number.is_integer():
            raise self.wrong(key, "a whole number")
        return None if number is None else int(number)

    def choice(self, key: str, choices: Mapping[str, Any]) -> Any:
        """Look up the key's value in `choices`, ignoring case."""
        if (value := self.get(key)) is None:
            return None
        word = str(value).strip() if isinstance(value, str | int) else reprlib.repr(value)
        for spelling, meaning in choices.items():
            if spelling.lower() == word.lower():
                return meaning
        raise EquishardError(f"{self.name(key)} = {word[:80]!r} is not supported. {suggest(word[:80], choices)}")

    def flag(self, key: str) -> bool | None:
        return self.choice(key, {"true": True, "false": False, "1": True, "0": False})

    def check_unread_keys(self) -> list[str]:
        """Return the ignored keys of this section and its subsections. Raise for an unsupported or unknown key."""
        tuning, ignored = TUNING.get(self.path, "").split(), list(self._skipped)
        refused = [name.rpartition(".")[2] for name in UNSUPPORTED if name.rpartition(".")[0] == self.path]
        for key, value in self.table.items():
            key = str(key)
            if key in self._read:
                continue
            if key in refused:
                if not is_off(value):
                    raise EquishardError(
                        f"{self.name(key)} would change the result and is not supported: "
                        f"{UNSUPPORTED[self.name(key)]}. Remove it from the config."
                    )
            elif key not in tuning and not key.startswith(("_", "$", "#", "//", "comment")):
                self._check_unknown(key, [*self._read, *tuning, *refused])
            ignored.append(self.name(key))
        return ignored + [key for inner in self._inner for key in inner.check_unread_keys()]

    def _check_unknown(self, key: str, known: list[str]) -> None:
        """Other programs keep keys of their own at the top level, so there only near misses are errors."""
        if self.path or difflib.get_close_matches(key.lower(), known, 1, 0.8):
            raise EquishardError(f"DeepSpeed has no setting {self.name(key)!r} here. {suggest(key.lower(), known)}")
        if key in _ZERO_ONLY:
            raise EquishardError(f'{key!r} has no effect at the top level. Set it inside "zero_optimization".')
        if key in self._plan_fields:
            raise EquishardError(f"{key!r} belongs in an equishard plan, and this is a DeepSpeed config. Use a flag.")
