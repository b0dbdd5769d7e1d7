"""Predictions from a model on the meta device, held to real training steps of the same model."""

import dataclasses
import functools

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from equishard import FPDT, EquishardError, Mesh, Offload, Plan
from equishard.cost import Architecture, Hardware, Workload, frugal_plans, longest_context, predict, rank_plans
from equishard.cost.blocks import elements
from equishard.cost.compute import pass_work
from equishard.cost.rank import Rank
from equishard.papers.fpdt import MODELS
from equishard.research.measuring import curves, measure_architecture
from tests.cost.counting import count, small
from tests.sampling import slow

CPU = Hardware(kind="cpu")
LONG, SHORT = Workload(seq_len=448, batch=2), Workload(seq_len=64, batch=4, accumulate=2)
PADDED = dataclasses.replace(LONG, masked=True)
ZERO_3 = Plan(mesh=Mesh(data=2), zero=3)
CHECKPOINTED = dataclasses.replace(ZERO_3, checkpointing=True)
OFFLOADED = Plan(mesh=Mesh(data=2), zero=2, precision="bf16", offload=Offload(optimizer="cpu"))
CHUNKED = Plan(mesh=Mesh(data=1, sequence=2), zero=3, fpdt=FPDT(chunk=224))
TENSOR = Plan(mesh=Mesh(data=1, tensor=2))


def config_of(family, lora):
    """Under LoRA the base is in bf16, so that peft keeps the adapter in another dtype."""
    return small(family, dtype="bfloat16" if lora else "float32")


@functools.cache
def measured(family, lora=None, precision=None, tensor=1):
    plan = Plan(mesh=Mesh(tensor=tensor), precision=precision)
    return measure_architecture(config_of(family, lora), plan, lora=lora, device="cpu")


@pytest.mark.parametrize(
    ("family", "lora", "plan", "workload"),
    [
        ("llama", 8, CHECKPOINTED, LONG),
        ("qwen3_moe", None, ZERO_3, LONG),
        slow("llama", 8, Plan(mesh=Mesh(data=2), zero=1), PADDED),
        slow("llama", 8, OFFLOADED, SHORT),
        slow("llama", 8, CHUNKED, LONG),
        slow("llama", 8, TENSOR, LONG),
        slow("gemma2", 8, CHECKPOINTED, LONG),
        slow("gemma2", 8, CHUNKED, LONG),
        slow("qwen3_moe", None, CHECKPOINTED, PADDED),
        slow("qwen3_moe", None, OFFLOADED, SHORT),
        slow("qwen3_moe", None, CHUNKED, LONG),
        slow("qwen3_moe", None, dataclasses.replace(TENSOR, checkpointing=True), LONG),
        slow("qwen3_moe", None, dataclasses.replace(TENSOR, fpdt=FPDT(chunk=224)), LONG),
        slow("qwen3_moe", 8, ZERO_3, LONG),
        slow("deepseek_v3", None, CHECKPOINTED, LONG),
        slow("deepseek_v3", None, ZERO_3, SHORT),
        slow("gpt_oss", None, ZERO_3, LONG),
        slow("cohere2", None, ZERO_3, LONG),
        slow("olmo2", None, CHUNKED, LONG),
        slow("gpt_neox", None, CHECKPOINTED, LONG),
        slow("lfm2", None, ZERO_3, PADDED),
        slow("bamba", None, CHECKPOINTED, LONG),
        slow("qwen3_next", None, ZERO_3, LONG),
        slow("mamba", None, CHECKPOINTED, Workload(seq_len=256, batch=2)),
    ],
)
def test_state_and_traffic_are_exact_and_the_peak_is_within_15_percent(ranks, family, lora, plan, workload):
    model = measured(family, lora, plan.precision, plan.mesh.tensor)
    cost = predict(model, plan, workload, Hardware(devices=2, kind="cpu"))
    counted = ranks.run(2, count, config_of(family, lora), plan, workload, lora)[0]
    assert dataclasses.asdict(cost.state) == counted.state
    assert cost.added == pytest.approx(counted.peak, rel=0.15)
    assert cost.added + cost.host.get("chunks", 0) == pytest.approx(counted.peak + counted.host_peak, rel=0.15)
    if plan.mesh.tensor == 1:
        assert (cost.traffic.calls, cost.traffic.bytes) == (counted.calls, counted.sent)
    else:  # where a rerun stops is not measured
        assert dict(cost.traffic.bytes) == pytest.approx(dict(counted.sent), rel=0.05)


@pytest.mark.slow
def test_a_multimodal_wrapper_has_its_tower_counted_and_its_whole_logits(ranks):
    config = small("gemma3")
    config["text_config"] = config["text_config"] | {"vocab_size": 4096}
    model = measure_architecture(config, device="cpu")
    assert [block.calls for block in model.blocks] == [0, 1, 1, 1, 1] and model.splits_tokens
    cost = predict(model, CHECKPOINTED, LONG, Hardware(devices=2, kind="cpu"))
    counted = ranks.run(2, count, config, CHECKPOINTED, LONG)[0]
    assert cost.state.parameters == counted.state["parameters"]
    assert cost.added == pytest.approx(counted.peak, rel=0.15) and cost.added > 2 * 448 * 4096 * 4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["apertus", "diffllama", "jetmoe", "gemma4_text"])
def test_families_that_need_values_or_settings_that_the_meta_device_lacks(ranks, family):
    """A buffer that only files fill, a parameter made on the CPU, counts of routed tokens, and sizes by layer."""
    config, plan = small("llama", model_type=family), Plan(mesh=Mesh(data=1))
    if family == "gemma4_text":
        config |= {"head_dim": 16, "global_head_dim": 32, "vocab_size_per_layer_input": 256}
    cost = predict(measure_architecture(config, device="cpu"), plan, LONG, CPU)
    assert cost.added == pytest.approx(ranks.run(1, count, config, plan, LONG)[0].peak, rel=0.15)


@pytest.mark.parametrize("family", ["qwen3_moe", slow("deepseek_v3"), slow("gpt_oss"), slow("bamba")])
def test_blocks_are_described_one_by_one_with_their_experts_apart(family):
    with torch.device("meta"):
        real = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**small(family)))
    model = measured(family)
    for block, layer in zip(model.blocks, real.model.layers, strict=True):
        sizes = {name: p.numel() for name, p in layer.named_parameters()}
        assert elements(block.experts) == sum(size for name, size in sizes.items() if ".experts." in name)
        assert elements(block.dense) + elements(block.experts) == sum(sizes.values())
        assert block.attends == any("self_attn" in name for name in sizes)
    assert model.parameters == real.num_parameters()


@pytest.mark.parametrize(("family", "lora"), [("llama", 8), slow("lfm2", None), slow("qwen3_moe", None)])
def test_matrix_products_are_those_that_torch_counts(family, lora):
    import peft

    config = transformers.AutoConfig.for_model(**small(family))
    real = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    real = peft.get_peft_model(real, peft.LoraConfig(r=lora, target_modules="all-linear")) if lora else real
    ids = torch.arange(5 * 40).view(5, 40)
    with FlopCounterMode(display=False) as counter:
        real(input_ids=ids, labels=ids).loss.backward()
    products = sum(flops for name, flops in counter.get_flop_counts()["Global"].items() if str(name).endswith("mm"))
    work = pass_work(Rank(measured(family, lora), Plan(mesh=Mesh(data=1)), Workload(seq_len=40, batch=5), CPU), False)
    assert work["matmul"] + work["matmul_fp32"] == pytest.approx(products, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [True, False])
def test_llama_8b_on_a_gpu_measures_as_the_formulas_say(kernels):
    """The formulas are held to the simulated GPU, and share no arithmetic with the measurement."""
    config, base = MODELS["8B"] | {"dtype": "bfloat16"}, Plan(mesh=Mesh(data=8), zero=3, kernels=kernels)
    models = Architecture.from_config(config), measure_architecture(config, base, tensor=[4])
    for length, changes in (
        (4096, {}),
        (32768, {"checkpointing": True}),
        (2**20, {"fpdt": FPDT()}),
        (8192, {"mesh": Mesh(data=2, tensor=4)}),
    ):
        plan = dataclasses.replace(base, **changes)
        by_formula, by_measure = (predict(model, plan, Workload(seq_len=length)) for model in models)
        assert by_measure.state == by_formula.state
        assert by_measure.added == pytest.approx(by_formula.added, rel=0.1)
        assert by_measure.seconds == pytest.approx(by_formula.seconds, rel=0.1)


def test_a_curve_gives_back_any_count_of_tensor_sizes():
    def size(rows, length):
        return 7 + 3 * length + 5 * length**2 + rows * (11 + 13 * length + 2 * length**2)

    curve = curves.fit([size(*batch) for batch in curves.batches(48)], 48)
    assert [curve.at(*batch) for batch in ((1, 1), (9, 100_000))] == [size(1, 1), size(9, 100_000)]


@pytest.mark.slow
def test_the_search_offers_only_what_the_backend_takes(ranks):
    """Every axis takes OLMo 2, with its norm across heads. Mamba's tokens meet outside attention."""
    hardware = Hardware(devices=2, memory=2**26, kind="cpu")
    olmo, mamba = (measured(family, tensor=2) for family in ("olmo2", "mamba"))
    offered = {cost.plan.mesh: cost for cost in rank_plans(olmo, LONG, hardware)}
    assert set(offered) == {Mesh(**{"data": 1, axis: 2}) for axis in ("data", "sequence", "tensor", "pipeline")}
    for cost in offered.values():
        assert ranks.run(2, count, small("olmo2"), cost.plan, cost.workload)[0].state == dataclasses.asdict(cost.state)
    longest = longest_context(mamba, frugal_plans(mamba, hardware), Workload(seq_len=1), hardware)
    for cost in (longest, *rank_plans(mamba, LONG, hardware)):
        assert cost.plan.fpdt is None and cost.plan.mesh.sequence == 1
    with pytest.raises(EquishardError, match="2 of 2 blocks run on all tokens at once"):
        predict(mamba, Plan(fpdt=FPDT()), LONG, CPU)


@pytest.mark.parametrize(
    ("plan", "hardware", "message"),
    [
        (Plan(precision="fp16"), CPU, "measured for another precision"),
        (Plan(), Hardware(), "measured for another precision"),
        (TENSOR, Hardware(devices=2, kind="cpu"), r"Pass tensor=\[2\]"),
    ],
)
def test_a_measurement_is_not_used_for_other_settings(plan, hardware, message):
    with pytest.raises(EquishardError, match=message):
        predict(measured("llama", 8), plan, LONG, hardware)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "qwen3moe"}, "Did you mean 'qwen3_moe'"),
        ({"model_type": "LLAMA"}, "Did you mean 'llama'"),
        ({"model_type": None}, "does not know the model type None"),
        ({"model_type": "vit"}, "does not predict tokens"),
        ({"num_hidden_layers": 10**9}, "above the limit of 4,096"),
        ({"text_config": {"hidden_size": 10**9}}, "above the limit"),
        ({"hidden_size": "wide"}, "Check config.json"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
    ],
)
def test_a_config_that_cannot_be_measured_is_refused(changes, message):
    with pytest.raises(EquishardError, match=message):
        measure_architecture(small("olmo2") | changes)
