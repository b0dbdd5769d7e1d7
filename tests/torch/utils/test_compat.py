"""One test for each private call, so that a change in torch, transformers or peft fails under the call's name."""

import ast
import inspect
import warnings
import weakref
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.kernels.glu import glu
from equishard.research.families.models import tiny_model
from tests.torch.support import build, make_batch, with_lora

CHECKS = {}


def checks(*names):
    def register(function):
        CHECKS.update(dict.fromkeys(names, function))
        return function

    return register


def during_backward(ask, run=lambda loss, x: loss.backward()):
    x, answers = torch.ones(1, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda _: answers.append(ask(x)))
    run(y.sum(), x)
    return answers[0]


@checks("children", "own_parameters", "own_buffers", "is_persistent", "CHILDREN", "PARAMETERS", "BUFFERS")
def module_tables(name):
    module = nn.Sequential(norm := nn.BatchNorm1d(2))
    norm.register_buffer("cache", torch.ones(1), persistent=False)
    assert torch_compat.children(module) == vars(module)[torch_compat.CHILDREN] == {"0": norm}
    assert list(torch_compat.own_parameters(norm)) == list(vars(norm)[torch_compat.PARAMETERS]) == ["weight", "bias"]
    assert torch_compat.own_buffers(norm) is vars(norm)[torch_compat.BUFFERS]
    assert [torch_compat.is_persistent(norm, key) for key in torch_compat.own_buffers(norm)] == [True] * 3 + [False]


@checks("CONVERT", "SAVE_STATE", "INITIALISERS")
def module_methods(name):
    module, called = nn.MultiheadAttention(2, 1), []
    for method in (torch_compat.CONVERT, torch_compat.SAVE_STATE):
        setattr(module, method, lambda *_, method=method: called.append(method))
    module.float(), module.state_dict()
    assert len(called) == 2 and all(map(hasattr, (module.out_proj, module), torch_compat.INITIALISERS))


@checks(
    "backward_pass", "after_backward", "backward_reaches_all", "backward_keeps_graph", "is_captured", "gradient_edge"
)
def the_running_backward(name):
    def ask(x):
        torch_compat.after_backward(lambda: order.append("after"))
        order.append("hook")
        flags = torch_compat.backward_reaches_all(), torch_compat.backward_keeps_graph(), torch_compat.is_captured(x)
        return torch_compat.backward_pass() is not None, *flags

    order = []
    assert during_backward(ask) == (True, True, False, False) and order == ["hook", "after"]
    assert during_backward(ask, lambda loss, x: torch.autograd.grad(loss, x, retain_graph=True)) == (
        True,
        False,
        True,
        True,
    )
    assert torch_compat.backward_pass() is None


@checks("is_view")
def views(name):
    x = torch.ones(2, 2)
    assert torch_compat.is_view(x[0]) and not torch_compat.is_view(x)


@checks("version", "versions", "unguarded")
def versions(name):
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            raise AssertionError

    x = torch.ones(2).add_(1).as_subclass(Loud)
    with torch_compat.unguarded():
        x.add_(1)
    assert [torch_compat.version(x)] == torch_compat.versions([x]) == [2]


@checks("storage_of", "storage_users", "saved_in", "node_number", "next_node_number")
def saved_views(name):
    weight, x = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2, requires_grad=True)
    storage, first = torch_compat.storage_of(weight), torch_compat.next_node_number()
    before = torch_compat.storage_users(storage)
    node = (x @ weight.T).grad_fn
    assert torch_compat.storage_users(storage) == before + 1
    assert first <= torch_compat.node_number(node) < torch_compat.next_node_number()
    assert sum(torch_compat.storage_of(t) is storage and t is not weight for t in torch_compat.saved_in(node)) == 1
    assert torch_compat.storage_of(torch.ones(1).to_sparse()) is None


@checks("in_torch_func", "function_modes")
def modes(name):
    assert (
        torch.func.vmap(lambda x: x * torch_compat.in_torch_func())(torch.ones(1)) and not torch_compat.in_torch_func()
    )
    with torch.overrides.BaseTorchFunctionMode() as outer, torch.overrides.BaseTorchFunctionMode() as inner:
        assert torch_compat.function_modes()[-2:] == [outer, inner]


@checks("norms", "add_to_each", "require")
def arithmetic(name):
    tensors = [torch.tensor([2.0, 3.0]), torch.zeros(1)]
    torch_compat.add_to_each(tensors, torch.tensor(1.0))
    assert list(torch_compat.norms(tensors, torch.float64)) == [5, 1]
    torch_compat.require(torch.ones((), dtype=torch.bool, device="meta"), "never")


@checks("forward_hooks", "forward_hook_tables", "has_forward_hooks", "has_backward_hooks")
def module_hooks(name):
    module = nn.Identity()
    assert not torch_compat.has_forward_hooks(module) and not torch_compat.has_backward_hooks(module)
    module.register_forward_hook(min), module.register_forward_pre_hook(max), module.register_full_backward_hook(sum)
    assert torch_compat.has_forward_hooks(module) and torch_compat.has_backward_hooks(module)
    tables = torch_compat.forward_hook_tables(module)
    assert torch_compat.forward_hooks(module) == [hook for table in tables for hook in table.values()] == [min, max]


@checks("gradient_hooks", "post_accumulate_hooks", "count_gradient_hooks")
def tensor_hooks(name):
    x = torch.ones(1, requires_grad=True)
    x.register_hook(first := lambda _: None), x.register_post_accumulate_grad_hook(second := lambda _: None)
    assert [*torch_compat.gradient_hooks(x).values(), *torch_compat.post_accumulate_hooks(x)] == [first, second]
    assert torch_compat.count_gradient_hooks([x, torch.ones(1)]) == 2


@checks(*(f"{kind}_{way}" for kind in ("cpu", "cudnn", "flash", "efficient") for way in ("forward", "backward")))
def attention_schemas(name):
    """On the meta device, torch checks the arguments of its GPU operators too."""
    kind = name.partition("_")[0]
    q, k = (torch.empty(2, heads, 40, 8, device="meta", dtype=torch.bfloat16) for heads in (4, 2))
    out, lse = getattr(torch_compat, f"{kind}_forward")(q, k, k, True, 1.0)
    grads = getattr(torch_compat, f"{kind}_backward")([q, q, k, k, out, lse], True, 1.0)
    assert [t.shape for t in (out, lse, *grads)] == [q.shape, q.shape[:3], q.shape, k.shape, k.shape]


@checks("ATTENTION_OPERATORS")
def attention_operator(name):
    q = torch.ones(1, 1, 4, 8)
    with torch.profiler.profile() as profile:
        nn.functional.scaled_dot_product_attention(q, q, q)
    assert {event.name for event in profile.events()} & {op.name() for op in torch_compat.ATTENTION_OPERATORS}


@checks("is_pretrained_model", "is_causal_lm", "is_stock", "is_peft_model", "unwrap_adapters", "is_lora_layer")
def kinds_of_module(name):
    adapted = with_lora(model := build("llama"), ["q_proj"])
    attention = model.model.layers[0].self_attn
    assert list(map(hf_compat.is_pretrained_model, (model, model.model, adapted))) == [True, True, False]
    assert list(map(hf_compat.is_causal_lm, (model, model.model, adapted))) == [True, False, False]
    assert list(map(hf_compat.is_stock, (adapted, nn.Linear(1, 1)))) == [True, False]
    assert hf_compat.is_peft_model(adapted) and hf_compat.unwrap_adapters(adapted) is model
    assert hf_compat.is_lora_layer(attention.q_proj) and not hf_compat.is_lora_layer(attention.k_proj)


@checks("outermost_models", "uses_hub_kernels")
def pretrained_models(name):
    holder = nn.Sequential(model := build("llama"))
    assert list(hf_compat.outermost_models(holder)) == [model] and not hf_compat.uses_hub_kernels(model)
    assert "_use_kernels" in inspect.getsource(type(model).use_kernels.fget)


@checks("is_multimodal_lm", "cache_parameter", "CACHE_PARAMETERS")
def signatures(name):
    from equishard.research.equivalence.head_models import Head

    models = Head(kind="vision-language", family="llava").build(), build("t5"), build("llama")
    assert list(map(hf_compat.is_multimodal_lm, models)) == [True, False, False]
    block = models[2].model.layers[0]
    assert hf_compat.cache_parameter(block.self_attn) and not hf_compat.cache_parameter(block.mlp)


@checks("mask_overlays")
def masks(name):
    from transformers import masking_utils as masks

    ids = torch.zeros(1, 4, dtype=torch.long)
    assert hf_compat.mask_overlays(masks.sliding_window_causal_mask_function(3)) == set()
    assert hf_compat.mask_overlays(masks.chunked_causal_mask_function(3, ids[0])) == {"chunked"}
    both = masks.or_masks(masks.packed_sequence_mask_function(ids), masks.blockwise_overlay(ids))
    assert hf_compat.mask_overlays(both) == {"packed", "blockwise"}
    assert hf_compat.mask_overlays(masks.and_masks(both, masks.padding_mask_function(ids))) is None


@checks("mark_stepped")
def schedulers(name):
    optimizer = torch.optim.SGD([torch.ones(1)])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    torch_compat.mark_stepped(optimizer)
    with warnings.catch_warnings(action="error"):
        scheduler.step()


@checks("ATTENTION_SETTING", "attention_name", "make_eager", "eager_attention")
def attention_settings(name):
    model = build("mixtral", torch.float32)
    assert hf_compat.attention_name(model.config) == vars(model.config)[hf_compat.ATTENTION_SETTING] == "sdpa"
    hf_compat.make_eager(model.config)
    assert model.double()(**make_batch(), output_attentions=True).attentions[0].shape == (2, 6, 17, 17)
    assert hf_compat.eager_attention(model.model.layers[0].self_attn).__name__ == "eager_attention_forward"


@checks("initialise", "from_config", "fp32_patterns", "may_be_missing", "may_be_unexpected", "custom_loss_function")
def building(name):
    model = hf_compat.from_config(transformers.T5ForConditionalGeneration, build("t5").config, torch.float64)
    assert model.dtype == torch.float64 and (
        hf_compat.fp32_patterns(model, True),
        hf_compat.fp32_patterns(model, False),
    ) == (["wo"], [])
    assert not list(hf_compat.may_be_missing(model)) and "relative_attention_bias" in "".join(
        hf_compat.may_be_unexpected(model)
    )
    norm = model.encoder.final_layer_norm
    nn.init.zeros_(norm.weight), vars(norm.weight).clear()
    hf_compat.initialise(model, norm)
    assert norm.weight.eq(1).all() and hf_compat.custom_loss_function(model) is None
    model.loss_function = min
    assert hf_compat.custom_loss_function(model) is min


@checks("is_piecewise_hook", "is_row_hook", "is_recording_hook")
def library_hooks(name):
    model = with_lora(build("llama"))
    model.enable_input_require_grads()
    model(**make_batch(), output_hidden_states=True)
    with model.eval().base_model._enable_peft_forward_hooks(adapter_names=["default"] * 2):
        hooks = [hook for module in model.modules() for hook in torch_compat.forward_hooks(module)]
    assert len(hooks) > 10 and all(map(hf_compat.is_piecewise_hook, hooks))
    assert set(map(hf_compat.is_row_hook, hooks)) == set(map(hf_compat.is_recording_hook, hooks)) == {True, False}
    assert "def make_inputs_require_grad(" in inspect.getsource(peft.PeftModel)


@checks("forget_gradient_node")
def gradient_node(name):
    parameter = torch.nn.Parameter(torch.ones(3))
    earlier = parameter.sum()
    torch_compat.forget_gradient_node(parameter)
    parameter.data = torch.ones(2)
    parameter.sum().backward()
    assert parameter.grad.tolist() == [1, 1] and earlier.requires_grad


@checks("keep_to_plain_torch")
def plain_recurrent_layers(name):
    model, ids = tiny_model("qwen3_5_text", torch.float32).eval(), make_batch()["input_ids"] % 50
    expected = model(ids).logits
    hf_compat.keep_to_plain_torch(model)
    assert torch.equal(model(ids).logits, expected)


@checks("has_saved_tensor_hooks", "has_global_module_hooks", "is_profiling", "in_forward_mode")
def what_is_switched_on(name):
    switches = {
        "has_saved_tensor_hooks": torch.autograd.graph.save_on_cpu,
        "has_global_module_hooks": lambda: nn.modules.module.register_module_forward_hook(min),
        "in_forward_mode": torch.autograd.forward_ad.dual_level,
        "is_profiling": torch.profiler.profile,
    }
    with switches[name]():
        assert getattr(torch_compat, name)()
    assert not getattr(torch_compat, name)()


@checks("NO_TORCH_FUNCTION")
def plain_results(name):
    class Quiet(torch.Tensor):
        __torch_function__ = torch_compat.NO_TORCH_FUNCTION

    assert type(torch.ones(1).as_subclass(Quiet) + 1) is torch.Tensor


@checks("varlen_forward", "varlen_backward")
def varlen_schemas(name):
    q, k = (torch.empty(40, heads, 8, device="meta", dtype=torch.bfloat16) for heads in (4, 2))
    settings = torch.empty(3, device="meta", dtype=torch.int32), 30, 9, 1.0
    out, lse = torch_compat.varlen_forward([q, k, k], *settings)
    grads = torch_compat.varlen_backward([q, q, k, k, out, lse], *settings)
    assert [t.shape for t in (out, *grads)] == [q.shape, q.shape, k.shape, k.shape]


@checks("same_compiled_graphs")
def compiled_graphs(name):
    """The second graph takes any length, and would be tried first once it has been used."""
    used = []

    def compiler(graph, inputs):
        dynamic = len(inputs) > 1
        return lambda *args: used.append(dynamic) or graph(*args)

    double = torch.compile(lambda x: x * 2, backend=compiler)
    with torch_compat.same_compiled_graphs():
        for size in (2, 3, 2):
            double(torch.ones(size))
    assert used == [False, True, False]


def on_ranks():
    dist.group.WORLD.bound_device_id = torch.device("cpu", 0)
    with torch_compat.groups_made_apart(first=dist.get_rank(), reserved=2):
        assert dist.group.WORLD.bound_device_id is None
        own = dist.new_group([0]) if dist.get_rank() == 0 else None
    assert own is None or dist.get_process_group_ranks(own) == [0]
    assert dist.group.WORLD.bound_device_id == torch.device("cpu", 0)
    dist.group.WORLD.bound_device_id = None
    dist.barrier(dist.new_group([0, 1]))  # the ranks still agree on its name
    part, whole = torch.full((1,), dist.get_rank() + 1.0), torch.zeros(2)
    torch_compat.all_gather_single(whole, part)
    torch_compat.reduce_scatter_single(part, whole.clone())
    everyone, started = dist.group.WORLD, torch_compat.collectives_started(dist.group.WORLD)
    with torch_compat.as_default_group(dist.new_subgroups(1)[0]):
        assert (dist.get_rank(), dist.get_world_size()) == (0, 1)
        dist.all_reduce(part)
    assert torch_compat.collectives_started(everyone) == started
    work = dist.all_reduce(ones := torch.ones(1), async_op=True)
    torch_compat.wait_for_collective((ones, work.boxed()))
    assert ones == 2 and torch_compat.collectives_started(everyone) > started
    torch_compat.default_store().set(f"compat/{dist.get_rank()}", "here")
    return whole.tolist(), part.item()


ON_RANKS = ("all_gather_single", "reduce_scatter_single", "default_store", "groups_made_apart")
ON_RANKS += ("as_default_group", "collectives_started", "wait_for_collective")


@checks("saved_tensor_hooks")
def the_hooks_that_apply(name):
    with torch.autograd.graph.saved_tensors_hooks(abs, abs):
        assert torch_compat.saved_tensor_hooks() == (abs, abs)
    assert torch_compat.saved_tensor_hooks() is None


@checks("outside_modes")
def unseen_by_modes(name):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter, torch_compat.outside_modes():
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert counter.get_total_flops() == 0


@checks("has_grouped_form", "runs_grouped", "grouped_experts")
def experts_in_groups(name):
    model = build("mixtral", torch.float32, hidden_size=24, intermediate_size=32, num_local_experts=4)
    experts = model.model.layers[0].mlp.experts
    index = torch.tensor([0, 0, 1, 3])
    rows, ends = torch.randn(4, model.config.hidden_size), index.bincount().cumsum(0).int()
    found = hf_compat.grouped_experts(experts, rows, index, ends, glu)
    assert torch.allclose(found, experts(rows, index[:, None], torch.ones(4, 1)), atol=1e-5)
    model.set_experts_implementation("grouped_mm")
    assert hf_compat.has_grouped_form(experts) and hf_compat.runs_grouped(experts)


@checks("make_wrapper", "base_of")
def wrappers(name):
    class Empty(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: None)

    wrapper = torch_compat.make_wrapper(Empty, torch.ones(1, dtype=torch.int8), (2, 3), (1, 2))
    assert (type(wrapper), wrapper.shape, wrapper.stride(), wrapper.dtype) == (Empty, (2, 3), (1, 2), torch.int8)
    x = torch.ones(3)
    assert torch_compat.base_of(x[1:][1:]) is torch_compat.base_of(x) is x


@checks("arguments_of", "written_by", "reads_values", "is_composite")
def operator_schemas(name):
    aten, x, y = torch.ops.aten, torch.ones(2), torch.ones(2)
    assert torch_compat.arguments_of(aten.sum.dim_IntList, (x, [0]), {})["keepdim"] is False
    assert [id(t) for t in torch_compat.written_by(aten.add.out, (x, x), {"out": y})] == [id(y)]
    assert not torch_compat.written_by(aten.add.Tensor, (x, y), {})
    assert torch_compat.reads_values(aten.nonzero.default) and not torch_compat.reads_values(aten.sin.default)
    assert torch_compat.is_composite(aten.reshape.default) and not torch_compat.is_composite(aten.view.default)


@checks("in_autograd_function", "function_of", "backward_will_run")
def autograd_functions(name):
    seen = []

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(torch_compat.in_autograd_function())
            return x * 2

    with torch.no_grad():
        seen.append(torch_compat.in_autograd_function())
    made = Noting.apply(torch.ones(1, requires_grad=True))
    assert seen == [False, True]
    assert torch_compat.function_of(made.grad_fn) is Noting and torch_compat.function_of(made.sin().grad_fn) is None
    assert during_backward(lambda _: torch_compat.backward_will_run(made.grad_fn)) is False


@checks("running_node")
def node_under_way(name):
    assert torch_compat.running_node() is None
    assert during_backward(lambda _: torch_compat.running_node()) is not None


@checks("is_held_by_python")
def python_references(name):
    x, kept = torch.ones(1, requires_grad=True), []

    def run():
        saved, both, dropped = x * 2, x * 3, x * 4
        kept.extend([both, x * 5])
        return saved.sin() + both.sin(), [weakref.ref(t) for t in (saved, dropped, *kept)]

    _graph, references = run()
    assert list(map(torch_compat.is_held_by_python, references)) == [False, False, True, True]


@checks("reshape_wrapper", "keeping_version")
def edits_behind_autograd(name):
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *args, **kwargs):
            raise AssertionError

    x = torch.ones(2, 3)
    wrapper = torch_compat.make_wrapper(Wrapper, x, x.shape, x.stride())
    with torch_compat.unguarded():
        torch_compat.reshape_wrapper(wrapper, (3, 1, 2), (1, 1, 3))
        assert (wrapper.shape, wrapper.stride()) == ((3, 1, 2), (1, 1, 3))
    with torch_compat.keeping_version(x):
        x.add_(1)
    assert torch_compat.version(x) == 0


@checks("CALL", "module_hooks", "backward_hooks", "global_module_hooks")
def hook_tables(name):
    module = nn.Identity()
    module.register_full_backward_hook(print)
    assert torch_compat.backward_hooks(module) == [print]
    assert torch_compat.module_hooks(module) == [print] and not torch_compat.global_module_hooks()
    with nn.modules.module.register_module_forward_hook(print):
        assert torch_compat.global_module_hooks() == [print]
    vars(module)[torch_compat.CALL] = lambda x: "replaced"
    assert module(1) == "replaced"


@checks("MODULE_TABLES", "hook_tables")
def all_that_a_module_keeps(name):
    module = nn.Linear(1, 1)
    module.register_forward_hook(print)
    module.register_full_backward_pre_hook(repr)
    assert vars(module).keys() - torch_compat.MODULE_TABLES == {"training", "in_features", "out_features"}
    assert [hook for table in torch_compat.hook_tables(module) for hook in table.values()] == [print, repr]


@checks("packing_hook")
def packing_hook(name):
    assert torch_compat.packing_hook() is None
    with torch.autograd.graph.saved_tensors_hooks(torch.neg, torch.abs):
        assert torch_compat.packing_hook() is torch.neg


@checks("past_its_check")
def past_its_check(name):
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            assert func is not nn.functional.multi_head_attention_forward
            return super().__torch_function__(func, types, args, kwargs)

    layer, x = nn.MultiheadAttention(2, 1), torch.ones(3, 1, 2)
    weights = layer.in_proj_weight, layer.in_proj_bias, None, None, False, 0.0, *layer.out_proj.parameters()
    function = torch_compat.past_its_check(nn.functional.multi_head_attention_forward)
    assert torch.allclose(function(x.as_subclass(Refusing), x, x, 2, 1, *weights)[0], layer(x, x, x)[0])


@checks("FLEX_ATTENTION")
def flex_operator(name):
    from torch.nn.attention import flex_attention

    assert torch_compat.FLEX_ATTENTION is flex_attention.flex_attention_hop


@checks("empty_wrapper")
def empty_wrapper(name):
    class Empty(torch.Tensor):
        __torch_function__ = torch_compat.NO_TORCH_FUNCTION
        __torch_dispatch__ = classmethod(lambda *_, **__: NotImplemented)

    with torch.inference_mode():
        wrapper = torch_compat.empty_wrapper(Empty, (2, 3), (1, 2), torch.half, torch.device("cpu"))
    assert (wrapper.shape, wrapper.stride(), wrapper.dtype, wrapper.is_inference()) == (
        (2, 3),
        (1, 2),
        torch.half,
        False,
    )


@checks("share_step_hooks", "SCHEDULERS_ATTRIBUTES")
def optimizer_hooks(name):
    plain, other = (torch.optim.SGD([torch.zeros(1)]) for _ in range(2))
    before, calls = set(vars(plain)), []
    torch.optim.lr_scheduler.StepLR(plain, 1)
    plain.step()
    assert vars(plain).keys() - before == torch_compat.SCHEDULERS_ATTRIBUTES
    torch_compat.share_step_hooks(plain, other)
    plain.register_step_pre_hook(lambda *_: calls.append("before"))
    plain.register_step_post_hook(lambda *_: calls.append("after"))
    other.step()
    assert calls == ["before", "after"]


@checks("PROCESSORS", "is_cache", "is_diffusers_model", "fp32_modules", "is_set_by_hub_kernels")
def kinds_in_transformers(name):
    model = build("t5")
    assert "logits_processor" in inspect.signature(getattr(model, hf_compat.PROCESSORS)).parameters
    assert hf_compat.is_cache(transformers.DynamicCache()) and not hf_compat.is_cache(())
    assert hf_compat.fp32_modules(model) == ["wo"] and not hf_compat.is_diffusers_model(model)
    assert hf_compat.is_set_by_hub_kernels(model, model.forward) and not hf_compat.is_set_by_hub_kernels(model, print)


@checks("is_conv1d")
def transposed_linear(name):
    assert hf_compat.is_conv1d(transformers.pytorch_utils.Conv1D(2, 3)) and not hf_compat.is_conv1d(nn.Conv1d(2, 3, 1))


@checks("saves_only_adapters", "forget_quantization")
def marks_on_a_model(name):
    from transformers.quantizers import AutoHfQuantizer

    model = build("llama")
    model.hf_quantizer = AutoHfQuantizer.from_config(transformers.FineGrainedFP8Config())
    model.config.quantization_config, model.is_loaded_in_4bit = {}, True
    hf_compat.forget_quantization(model)
    assert not any(
        hasattr(one, key) for one in (model, model.config) for key in ("quantization_config", "hf_quantizer")
    )
    assert not hf_compat.saves_only_adapters(model)
    assert "_hf_peft_config_loaded" in inspect.getsource(type(model).save_pretrained)


@pytest.mark.parametrize("name", CHECKS)
def test_private_call(name):
    CHECKS[name](name)


@pytest.mark.parametrize("name", ON_RANKS)
def test_private_collective(ranks, name):
    assert ranks.run(2, on_ranks) == [([1, 2], 2), ([1, 2], 4)]


def test_every_private_call_has_a_check():
    defined = {
        name
        for module in (torch_compat, hf_compat)
        for name, value in vars(module).items()
        if not name.startswith("_") and (name.isupper() or getattr(value, "__module__", "") == module.__name__)
    }
    assert defined - {*CHECKS, *ON_RANKS} == set()


def test_no_other_file_reads_a_private_attribute():
    found = [
        f"{path.name}:{node.lineno} {node.attr}"
        for path in Path(torch_compat.__file__).parents[1].rglob("*.py")
        if not path.name.endswith("_compat.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.startswith("__")
        if getattr(node.value, "id", None) not in ("self", "os", "aten")  # `os._exit` and operators are public
        if node.attr not in ("_replace", "_asdict")  # so are these, of a named tuple
    ]
    assert found == []
