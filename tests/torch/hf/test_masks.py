"""Packed, padded and windowed rows on whole tokens, and the model's own attention setting under every plan."""

import copy
import inspect
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import modeling_flash_attention_utils as flash_utils

from equishard import FPDT, EquishardError, Mesh, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.hf.attention_kinds import attention_kind, sdpa_ignores_softcap
from equishard.backends.torch.utils.trees import tensors_in
from equishard.research.families.models import tiny_model
from equishard.schedule import visibility
from tests.equivalence.search import seeded
from tests.sampling import diagonal, slow_except
from tests.torch.support import assert_same, build, compare, make_batch, plain_gradients, plain_loss, tolerance_of

TOKENS = 300  # more than a tile of the masked kernel


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen, self.rows_multiplied, self.attentions = set(), set(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.seen |= {tuple(tensor.shape) for tensor in tensors_in(result)}
        self.rows_multiplied |= {len(result)} if operator is torch.ops.aten.addmm.default else set()
        self.attentions += operator is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
        return result


def watched_step(family, batch, plan=None, **changes):
    plain = build(family, **changes)
    model = backend.shard(copy.deepcopy(plain), plan or Plan())
    with Shapes() as shapes:
        loss = model(**batch).loss
        loss.backward()
    (expected := plain_loss(plain, batch)).backward()
    torch.testing.assert_close(loss, expected, rtol=0, atol=tolerance_of(family))
    assert_same(backend.full_gradients(model), plain_gradients(plain), tolerance_of(family))
    return shapes


@pytest.mark.parametrize(
    ("family", "kind"),
    diagonal(["llama", "mistral", "qwen2", "mixtral"], ["packed", "left", "right", "holes", "plain"]),
)
def test_no_tensor_has_tokens_by_tokens(family, kind):
    shapes = watched_step(family, make_batch(2, TOKENS, kind))
    assert not [shape for shape in shapes.seen if sum(size >= TOKENS for size in shape) > 1]


@pytest.mark.parametrize(("family", "kind"), diagonal(["llama", "opt", "gpt2"], ["left", "right"]))
def test_a_loss_leaves_the_padding_out(family, kind):
    batch = make_batch(3, 17, kind)
    assert watched_step(family, batch).rows_multiplied == {int(batch["attention_mask"].sum())}


@pytest.mark.parametrize("family", slow_except(["gpt2", "opt", "mistral"], "gpt2"))
@pytest.mark.parametrize("kind", ["left", "right"])
def test_padding_that_has_a_label_is_computed(family, kind):
    """The first real token is predicted from padding, and many scripts leave the labels of padding in."""
    batch = make_batch(3, 17, kind)
    batch["labels"][0] = batch["input_ids"][0]
    batch["labels"][1] = batch["input_ids"][1].masked_fill(batch["attention_mask"][1] == 0, -100)
    batch["attention_mask"][2], batch["labels"][2] = 0, -100
    watched_step(family, batch)


def test_what_a_script_can_see_keeps_its_rows():
    plain, batch, seen = build("gpt2"), make_batch(3, 17, "left"), []
    model = backend.shard(copy.deepcopy(plain), Plan())
    inputs = {key: batch[key] for key in ("input_ids", "attention_mask")}
    expected = plain(**inputs, output_hidden_states=True)
    torch.testing.assert_close(model(**inputs).logits, expected.logits)
    torch.testing.assert_close(model(**batch, output_hidden_states=True).hidden_states, expected.hidden_states)
    targets = batch["labels"][:, 1:]
    log_probs = -F.cross_entropy(expected.logits[:, :-1].transpose(1, 2), targets, reduction="none")
    torch.testing.assert_close(backend.token_log_probs(model, batch)[:, 1:], log_probs)
    model.transformer.h[1].mlp.register_forward_hook(lambda _, args, result: seen.append(result.shape[:2]))
    model(**batch)
    assert seen == [(3, 17)]


@pytest.mark.parametrize("family", slow_except(["llama4_text", "qwen3_5_text", "lfm2"], "llama4_text"))
def test_rows_are_not_joined_for_a_model_that_counts_its_tokens_or_keeps_state(family):
    model = compare(tiny_model(family, torch.float64), Plan(), [make_batch(2, 17, "right")], 1e-5)
    assert "ours for packed" in backend.describe(model) and "leaves padding out" not in backend.describe(model)


def test_checkpointing_keeps_our_attentions_results():
    batch = make_batch(2, 17, "packed")
    counts = [watched_step("gpt2", batch, Plan(checkpointing=rerun)).attentions for rerun in (False, True)]
    assert counts == [2 * 4] * 2  # layers × documents


@pytest.mark.parametrize("reentrant", [False, True])
def test_transformers_own_checkpointing_reruns_our_attention(reentrant):
    plain = build("gpt2")
    plain.gradient_checkpointing_enable({"use_reentrant": reentrant})
    compare(plain, Plan(), [make_batch(2, 17, kind) for kind in ("packed", "left")], 1e-10)


@pytest.mark.parametrize("kind", ["packed", "holes"])
def test_a_gradient_penalty_differentiates_attention_twice(kind):
    def penalty(model, batch):
        embeddings = model.get_input_embeddings()(batch["input_ids"])
        masks = {key: value for key, value in batch.items() if key not in ("input_ids", "labels")}
        with sdpa_kernel(SDPBackend.MATH):
            score = model(inputs_embeds=embeddings, **masks, use_cache=False).logits.tanh().sum()
        return torch.autograd.grad(score, embeddings, create_graph=True)[0].square().mean()

    compare(build("gpt2"), Plan(), [make_batch(2, 17, kind)], 1e-9, loss_of=penalty, sharded_loss=penalty)


def test_eager_attention_keeps_its_weights_and_its_value_for_a_query_that_sees_nothing():
    plain, batch = build("gpt2", torch.float32), make_batch(2, 17, "left")
    plain.set_attn_implementation("eager")
    model = backend.shard(copy.deepcopy(plain), Plan())
    batch["labels"] = batch["input_ids"]
    torch.testing.assert_close(model(**batch).loss, plain(**batch).loss)
    packed = make_batch(2, 17, "packed") | {"output_attentions": True, "use_cache": False}
    torch.testing.assert_close(model(**packed).attentions, plain(**packed).attentions)


def dense(mask):
    keys = np.arange(mask.start.shape[1])
    seen = (mask.start[..., None] <= keys) & (keys < mask.stop[..., None])
    return seen if mask.valid is None else seen & mask.valid[:, None]


@seeded(100)
@given(st.integers(0, 2**31), st.none() | st.integers(1, 6), st.sampled_from(["documents", "ends", "holes"]))
def test_a_masks_other_forms_hold_the_same_pairs(seed, window, kind):
    random, index = np.random.default_rng(seed), np.arange(9)
    ends = np.sort(random.integers(0, 10, (3, 2)))
    valid = (ends[:, :1] <= index) & (index < ends[:, 1:]) & (random.random((3, 9)) < (0.8 if kind == "holes" else 1))
    given = {"documents": (random.random((3, 9)) < 0.3).cumsum(1)} if kind == "documents" else {"valid": valid}
    mask = visibility(9, window=window, **given)
    assert mask.has_blind_query() == (~dense(mask).any(2)).any()
    if sequences := mask.sequences(range(3, 9)):
        again = visibility(6, window=sequences.window, documents=sequences.first.cumsum(1))
        assert (dense(again) == dense(mask)[:, 3:, 3:]).all()
    assert sequences or kind != "documents"
    if kind != "documents":
        kept = (ends[:, :1] - random.integers(0, 2) <= index) & (index < ends[:, 1:] + random.integers(0, 2))
        blocks = [torch.tensor(pairs[own][:, own]) for pairs, own in zip(dense(mask), kept, strict=True)]
        assert (dense(mask.joined(kept))[0] == torch.block_diag(*blocks).numpy()).all()


def test_transformers_own_attentions_are_known():
    names = "eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3", "unknown"
    assert list(map(attention_kind, names)) == ["eager", "sdpa", "flex", "flash", "flash", None]
    q, sdpa = torch.randn(1, 1, 3, 8), transformers.AttentionInterface()["sdpa"]
    if sdpa_ignores_softcap():
        assert torch.equal(*(sdpa(torch.nn.Module(), q, q, q, None, softcap=cap)[0] for cap in (None, 0.1)))


def sigmoid_attention(module, q, k, v, attention_mask, scaling, **_):
    return ((q @ k.mT * scaling).sigmoid().tril() @ v).transpose(1, 2), None


def registered(plan):
    transformers.AttentionInterface.register("sigmoid", sigmoid_attention)
    plain = build("gpt2")
    plain.config._attn_implementation = "sigmoid"
    with warnings.catch_warnings(action="ignore"):
        return backend.describe(compare(plain, plan, [make_batch(2, 17, kind) for kind in ("plain", "right")], 1e-10))


@pytest.mark.parametrize(
    "plan", [Plan(zero=3), Plan(mesh=Mesh(sequence=2), fpdt=FPDT(chunk=6)), Plan(mesh=Mesh(sequence=2))], ids=range(3)
)
def test_a_registered_attention_is_called(ranks, plan):
    assert "not split" not in ranks.run(2, registered, plan)[0]


def test_a_function_under_a_stock_name_is_called_also_if_it_comes_late(monkeypatch):
    late = backend.shard(build("gpt2"), Plan(fpdt=FPDT(chunk=6)))
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", sigmoid_attention)
    with warnings.catch_warnings(action="ignore"):
        compare(build("gpt2"), Plan(fpdt=FPDT(chunk=6)), [make_batch()], 1e-10)
        torch.testing.assert_close(late(**make_batch()).loss, plain_loss(build("gpt2"), make_batch()))


def flash_kernels():
    """Plain torch takes the place of the two CUDA kernels. transformers' own code still finds the documents."""

    def flash(q, k, v, softmax_scale, window):
        distance = torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1])
        seen = (distance >= 0) & (distance < (window or q.shape[1]))
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, seen, scale=softmax_scale, enable_gqa=True).transpose(1, 2)

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, **settings):
        sequences = zip(*(tensor[None].split(cu_seqlens_q.diff().tolist(), 1) for tensor in (q, k, v)), strict=True)
        return torch.cat([flash(*sequence, **settings)[0] for sequence in sequences])

    def settings(softmax_scale=None, sliding_window=None, **_):
        return {"softmax_scale": softmax_scale, "window": sliding_window}

    functions = flash, varlen, None, flash_utils._pad_input, flash_utils._unpad_input
    one_for_both = "process_flash_kwargs_fn = " in inspect.getsource(flash_utils._flash_attention_forward)  # in 5.17
    loaded = functions, settings if one_for_both else (settings, settings)
    return mock.patch.object(flash_utils, "lazy_import_flash_attention", return_value=loaded)


def flash_batches():
    documents = [{"input_ids": list(range(3, 13))}, {"input_ids": list(range(40, 49))}]
    packed = transformers.DataCollatorWithFlattening()(documents)
    edges = transformers.DataCollatorWithFlattening(return_position_ids=False, return_flash_attn_kwargs=True)(documents)
    padded = [make_batch(2, 17, kind) for kind in ("right", "holes")]
    return [
        packed,
        packed | {"attention_mask": torch.ones_like(packed["input_ids"])},
        packed | {"position_ids": torch.arange(19)[None] + 5 * (torch.arange(19) > 9)},  # a gap is no new document
        edges,
        make_batch(2, 17, "packed"),  # it reads the positions of a lone row only
        *padded,
        padded[0] | {"labels": padded[0]["input_ids"]},  # padding attends to nothing
    ]


@pytest.mark.parametrize(("family", "fpdt"), diagonal(["opt", "mistral", "gpt2"], [FPDT(chunk=8), None]))
def test_flash_attentions_rules_for_documents_and_padding_hold(family, fpdt):
    plain = build(family)
    plain.config._attn_implementation_internal = "flash_attention_2"
    with flash_kernels():
        compare(plain, Plan(fpdt=fpdt), flash_batches(), tolerance_of(family), lr=0.01)


def flash_on_single_rows(plan):
    plain, batch = build("mistral"), make_batch(2, 17, "packed")
    plain.config._attn_implementation_internal = "flash_attention_2"
    with flash_kernels():
        model = backend.shard(copy.deepcopy(plain), plan)
        expected = plain_loss(plain, batch)
        torch.testing.assert_close(backend.forward_backward(model, batch), expected, rtol=0, atol=1e-5)
        torch.testing.assert_close(model(**backend.local_batch(model, batch)).loss, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "plan",
    [Plan(), Plan(fpdt=FPDT(chunk=8)), Plan(mesh=Mesh(pipeline=2)), Plan(mesh=Mesh(tensor=2), microbatches=2)],
    ids=range(4),
)
def test_flash_attention_does_not_take_one_row_of_several_for_a_packed_batch(ranks, plan):
    ranks.run(2, flash_on_single_rows, plan)


@pytest.mark.parametrize("family", slow_except(["lfm2", "qwen3_5_text"], "lfm2"))
def test_a_hybrid_refuses_to_carry_state_across_named_documents(family):
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    documents = [{"input_ids": list(range(3, 13))}, {"input_ids": list(range(40, 49))}]
    plain = tiny_model(family)
    model = backend.shard(copy.deepcopy(plain), Plan(fpdt=FPDT(chunk=8)))
    both, one = collate(documents), collate(documents[:1])
    for left_out in ("seq_idx", "cu_seq_lens_q"):
        with pytest.raises(EquishardError, match="reset its recurrent state"):
            model(**{key: value for key, value in both.items() if key != left_out})
    torch.testing.assert_close(model(**one).loss, plain(one["input_ids"], labels=one["labels"]).loss)
