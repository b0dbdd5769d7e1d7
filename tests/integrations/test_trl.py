"""TRL's trainers under a plan equal the same script alone."""

import zlib

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import equishard as es
from equishard.backends import torch as backend
from tests.integrations import support
from tests.integrations.support import PLANS, compare_trainers, model_of, planned, settings, texts, tokenizer
from tests.sampling import diagonal, slow, slow_except


def saved_model(folder, family="qwen3", **changes):
    """DPO and GRPO load their reference model from where the model came."""
    path = folder / family
    if dist.get_rank() == 0 and not path.exists():
        model_of(family, **changes).save_pretrained(path)
        tokenizer().save_pretrained(path)
    dist.barrier()
    return str(path)


def dataset(count, seed, **columns):
    import datasets

    datasets.disable_progress_bars()
    found = {name: texts(count, seed + index, *lengths) for index, (name, lengths) in enumerate(columns.items())}
    return datasets.Dataset.from_dict(found)


def lora():
    import peft

    return peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)


def sft(folder, plan, adapter=False, family="qwen3", **changes):
    import trl

    train, held_out = (dataset(count, count, prompt=(1, 6), completion=(1, 9)) for count in (13, 7))
    args = trl.SFTConfig(**settings(folder, plan, eval_strategy="epoch", **changes))
    return planned(trl.SFTTrainer, plan)(
        saved_model(folder, family),
        args,
        train_dataset=train,
        eval_dataset=held_out,
        peft_config=lora() if adapter else None,
    )


def dpo(folder, plan, adapter=False, family="qwen3", **changes):
    import trl

    train, held_out = (dataset(count, count, prompt=(1, 6), chosen=(1, 9), rejected=(1, 9)) for count in (13, 7))
    args = trl.DPOConfig(**settings(folder, plan, eval_strategy="epoch", **changes))
    return planned(trl.DPOTrainer, plan)(
        saved_model(folder, family),
        args=args,
        train_dataset=train,
        eval_dataset=held_out,
        peft_config=lora() if adapter else None,
    )


def reward_model(folder, plan):
    import transformers
    import trl

    path = saved_model(folder)
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(path, num_labels=1)
    args = trl.RewardConfig(**settings(folder, plan, center_rewards_coefficient=0.1))
    return planned(trl.RewardTrainer, plan)(model, args, train_dataset=dataset(13, 0, chosen=(1, 9), rejected=(1, 9)))


def reward(completion_ids, **_):
    return [zlib.crc32(bytes(ids)) % 7 / 7 for ids in completion_ids]


def grpo(folder, plan, adapter=False, fixed=True, family="qwen3", **changes):
    import trl

    class Fixed(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            rows = support.examples(len(prompt_ids), seed=self.state.global_step)
            return [row["input_ids"][:8] for row in rows], None, None

    options = {
        "num_generations": 2,
        "max_completion_length": 8,
        "beta": 0.05,
        "temperature": 0.8,
        "num_train_epochs": 1,
    }
    args = trl.GRPOConfig(
        **settings(folder, plan, per_process=True, include_num_input_tokens_seen="no") | options | changes
    )
    return planned(Fixed if fixed else trl.GRPOTrainer, plan)(
        saved_model(folder, family),
        reward,
        args,
        dataset(12, 0, prompt=(1, 6)),
        peft_config=lora() if adapter else None,
    )


def kto(folder, plan, **changes):
    import trl

    data = dataset(14, 0, prompt=(1, 6), completion=(1, 9)).add_column("label", [n % 3 > 0 for n in range(14)])
    args = trl.KTOConfig(**settings(folder, plan, learning_rate=1.0, **changes))
    return planned(trl.KTOTrainer, plan)(saved_model(folder), args=args, train_dataset=data)


def orpo(folder, plan, **changes):
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    data = dataset(13, 0, prompt=(1, 6), chosen=(1, 9), rejected=(1, 9))
    args = ORPOConfig(**settings(folder, plan, include_num_input_tokens_seen="no", **changes))
    return planned(ORPOTrainer, plan)(model_of(), args, train_dataset=data, processing_class=tokenizer())


def logging_reward(completion_ids, log_metric, log_extra, **_):
    log_metric("first token", sum(ids[0] for ids in completion_ids) / len(completion_ids))
    log_extra("ids", completion_ids)
    return reward(completion_ids)


def rloo(folder, plan, **changes):
    import trl

    options = settings(folder, plan, per_process=True, include_num_input_tokens_seen="no", **changes)
    args = trl.RLOOConfig(**options, num_generations=2, max_completion_length=4, temperature=0.8)
    return planned(trl.RLOOTrainer, plan)(saved_model(folder), logging_reward, args, dataset(8, 0, prompt=(1, 6)))


def teacher():
    model = model_of(num_hidden_layers=3)
    model.lm_head.weight.data *= 2
    return model


def gkd(folder, plan, **changes):
    import datasets
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    words = tokenizer()
    words.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    pairs = zip(texts(13, 0, 1, 6), texts(13, 1, 1, 6), strict=True)
    talks = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in pairs]
    args = GKDConfig(**settings(folder, plan, lmbda=0.5, max_new_tokens=3, learning_rate=1.0, **changes))
    data = datasets.Dataset.from_dict({"messages": talks})
    return planned(GKDTrainer, plan)(model_of(), teacher(), args, train_dataset=data, processing_class=words)


def distillation(folder, plan, **changes):
    import trl

    options = settings(folder, plan, include_num_input_tokens_seen="no", learning_rate=1.0, **changes)
    args, data = trl.DistillationConfig(**options, max_completion_length=4), dataset(16, 0, prompt=(1, 6))
    return planned(trl.DistillationTrainer, plan)(
        model_of(), teacher(), args=args, train_dataset=data, processing_class=tokenizer()
    )


def _compare_and_resume(make, folder, first, second):
    ours, *_ = compare_trainers(make, folder, first, save_strategy="epoch", tolerance=2e-4)
    halfway = f"checkpoint-{ours.state.global_step // 2}"
    with support.alone():  # some of these trainers shuffle anew when they resume
        plain = make(folder, None)
        plain.train(str(folder / f"alone-{dist.get_rank()}" / halfway))
    with support.as_under_torchrun():
        resumed = make(folder, second)
        resumed.train(str(folder / "planned" / halfway))
    support.assert_same_update(
        support.weights_of(resumed.model), plain.model.state_dict(), model_of().state_dict(), 2e-4
    )


@pytest.mark.parametrize("make", [kto, slow(rloo), slow(gkd), slow(orpo), slow(distillation)])
@pytest.mark.parametrize(("first", "second"), [("zero3", "tensor"), slow("tensor", "zero3")])
def test_the_other_trainers_equal_the_lone_script_and_resume_on_another_mesh(ranks, tmp_path, make, first, second):
    ranks.run(2, _compare_and_resume, make, tmp_path, PLANS[first], PLANS[second])


def _compare(make, folder, plan, options):
    ours, *_ = compare_trainers(make, folder, plan, **options)
    if getattr(ours, "ref_model", None) is not None:
        assert f"ZeRO stage {plan.zero}" in backend.describe(ours.ref_model)


def _mixture(make, folder, plan):
    sizes = {"hidden_size": 24, "intermediate_size": 32, "num_local_experts": 5}
    saved_model(folder, "mixtral", output_router_logits=True, router_aux_loss_coef=0.5, **sizes)
    _compare(make, folder, plan, {"family": "mixtral"})


@pytest.mark.slow
@pytest.mark.parametrize("make", [sft, dpo])
@pytest.mark.parametrize("fpdt", [None, es.FPDT(chunk=6)])
def test_divided_experts_with_a_balancing_loss(ranks, tmp_path, make, fpdt):
    ranks.run(2, _mixture, make, tmp_path, es.Plan(mesh=es.Mesh(expert=2), zero=3, fpdt=fpdt))


@pytest.mark.parametrize(("make", "plan"), diagonal([sft, dpo, grpo], ["fpdt", "zero3", "tensor"]))
def test_weights_and_logs_are_the_lone_scripts(ranks, tmp_path, make, plan):
    ranks.run(2, _compare, make, tmp_path, PLANS[plan], {})


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (sft, {"packing": True, "max_length": 16, "adapter": True}),
        slow(sft, {"padding_free": True, "max_length": None}),
        slow(sft, {"loss_type": "dft", "learning_rate": 1.0}),
        slow(sft, {"family": "gemma3_text"}),
        slow(sft, {"torch_compile": True, "torch_compile_backend": "eager"}),
        slow(dpo, {"adapter": True}),
        slow(dpo, {"loss_type": ["aot", "sft"]}),
        slow(dpo, {"use_weighting": True, "learning_rate": 1e3}),
        slow(dpo, {"precompute_ref_log_probs": True}),
        slow(dpo, {"sync_ref_model": True, "ref_model_sync_steps": 1}),
        slow(grpo, {"adapter": True, "loss_type": "bnpo", "scale_rewards": "batch", "num_iterations": 2}),
        slow(grpo, {"entropy_coef": 0.5, "top_entropy_quantile": 0.5, "steps_per_generation": 4}),
    ],
    ids=lambda value: getattr(value, "__name__", None) or "-".join(value),
)
@pytest.mark.parametrize("plan", slow_except(PLANS, "zero3"))
def test_options_keep_their_meaning(ranks, tmp_path, make, options, plan):
    ranks.run(2, _compare, make, tmp_path, PLANS[plan], options)


def _generates(folder, plan):
    """With one token to choose from, sampling is greedy, so the completions must be the lone script's too."""
    compare_trainers(grpo, folder, plan, fixed=False, top_k=1, entropy_coef=0.5, max_steps=2)
    with support.as_under_torchrun():
        trainer = grpo(folder, plan, fixed=False, max_steps=2)
        trainer.train()
    assert len(set(trainer._logs["completion"])) == 8 and trainer.state.log_history[0]["grad_norm"] > 0
    return list(trainer._logs["completion"])


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.slow
def test_grpo_with_real_generation(ranks, tmp_path, plan):
    first, second = ranks.run(2, _generates, tmp_path, PLANS[plan])
    assert first == second


class Largest(TorchDispatchMode):
    """The most tokens in any tensor that has the vocabulary as its last dimension."""

    tokens = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.ndim > 1 and result.shape[-1] == 101:
            self.tokens = max(self.tokens, result.numel() // 101)
        return result


def _largest_logits(make, folder):
    trainer = make(folder, es.Plan(fpdt=es.FPDT(chunk=2)), max_steps=1)
    trainer.shard_model(trainer.model)  # its probes run a few tokens whole
    with Largest() as largest:
        trainer.train()
        trainer.evaluate()
    return largest.tokens


@pytest.mark.parametrize("make", [sft, slow(dpo)])
def test_fpdt_never_holds_the_logits(ranks, tmp_path, make):
    """The head's transposed weight has 20 rows, a chunk at most 16 tokens, and a batch over 40."""
    assert ranks.run(1, _largest_logits, make, tmp_path)[0] <= 20


def _peak(kind, folder, tokens):
    """Of the second step."""
    import datasets
    import transformers
    import trl

    from equishard.research.simulated_gpu import current

    class Restart(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            current().take_report()

    plan = es.Plan(precision="bf16", fpdt=es.FPDT(chunk=64, device_budget=0))
    shape = {"hidden_size": 64, "head_dim": 16, "vocab_size": 4096, "num_hidden_layers": 1}
    path = saved_model(folder, "llama", num_attention_heads=4, **shape)
    options = settings(folder, plan, rows=1, max_steps=2, gradient_accumulation_steps=1, use_cpu=False, max_length=None)
    options["model_init_kwargs"] = {"use_kernels": False}  # on a GPU, transformers would download some
    given = {"callbacks": [Restart()]}
    if kind == "sft":
        data = datasets.Dataset.from_dict({"input_ids": [[5] * tokens] * 2})
        planned(trl.SFTTrainer, plan)(path, trl.SFTConfig(**options), train_dataset=data, **given).train()
    else:
        data = datasets.Dataset.from_list([{"prompt": "w5 ", "chosen": "w6 " * tokens, "rejected": "w7 " * tokens}] * 2)
        planned(trl.DPOTrainer, plan)(path, args=trl.DPOConfig(**options), train_dataset=data, **given).train()
    return current().take_report().peak_device_bytes


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "rows"), [("sft", 1), ("dpo", 2)])
def test_device_memory_grows_by_a_few_numbers_a_token(simulated, tmp_path, kind, rows):
    """A token's logits would take 8 KiB, and its hidden states 128 bytes in each layer."""
    short, long = (simulated().run(1, _peak, kind, tmp_path, tokens)[0] for tokens in (255, 511))
    print(f"bytes a token: {(long - short) / (256 * rows):.0f}")
    assert long - short <= 256 * rows * 256


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["zero3", "tensor"])
def test_a_reward_model(ranks, tmp_path, plan):
    ranks.run(2, _compare, reward_model, tmp_path, PLANS[plan], {})


def _stops_and_resumes(make, folder, options):
    plan = PLANS["zero3"]
    with support.as_under_torchrun():
        whole = make(folder, plan, **options)
        whole.shard_model(whole.model)
        support.signal_in_block(whole.model, lambda: False)  # with code of one's own, padding is computed too
        whole.train()
        stopped = make(folder, plan, enable_jit_checkpoint=True, **options)
        stopped.shard_model(stopped.model)
        support.signal_in_block(stopped.model, lambda: stopped.state.global_step == 1, ranks=(1,))
        with support.every_step_is_slow():
            assert stopped.train().global_step == 1
        resumed = make(folder, plan, **options)
        resumed.shard_model(resumed.model)
        support.signal_in_block(resumed.model, lambda: False)
        resumed.train(True)
    torch.testing.assert_close(support.weights_of(resumed.model), support.weights_of(whole.model), rtol=0, atol=0)
    assert make is not grpo or (folder / "planned/checkpoint-1/entropy_ctrl_state.json").is_file()


@pytest.mark.slow
@pytest.mark.parametrize(("make", "options"), [(dpo, {}), (grpo, {"use_adaptive_entropy": True, "entropy_coef": 0.5})])
def test_a_signal_saves_the_last_step(ranks, tmp_path, make, options):
    ranks.run(2, _stops_and_resumes, make, tmp_path, options)
