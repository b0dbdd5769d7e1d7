"""Every function gives on a part what it gives on the whole tensor, on torch's own operator samples."""

import itertools
import warnings

import pytest
import torch
import torch.distributed as dist

from equishard import EquishardError, Mesh
from equishard.backends.torch import parts
from equishard.backends.torch.comm.world import World, find_process_groups
from equishard.backends.torch.parts.part import FUNCTION_RULES, OPERATOR_RULES
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from tests.sampling import slow_except

GROUPS = 12
SAMPLES = 8
# These give no values to compare, or draw them from each piece's own stream.
UNDEFINED = ("empty", "dropout", "resize", "rrelu", "jiterator", "sparse", "as_strided")
ADDRESSES = ("is_set_to", "tensor_split", "histogramdd")  # they read an argument's memory, past the dispatcher


def peers():
    return parts.Peers(World(find_process_groups(torch.device("cpu"), 60), Mesh()))


def samples_of(group, only_with_rules):
    from torch.testing._internal.common_methods_invocations import op_db

    ruled = {getattr(key, "__name__", "") for key in (*FUNCTION_RULES, *OPERATOR_RULES)}
    operators = [op for op in op_db if op.supports_dtype(torch.float64, "cpu")]
    operators = [op for op in operators if not any(word in op.name for word in (*UNDEFINED, *ADDRESSES))]
    operators = [op for op in operators if not only_with_rules or op.name.rpartition(".")[2] in ruled]
    for op in operators[group::GROUPS]:
        torch.manual_seed(0)
        samples = list(itertools.islice(op.sample_inputs("cpu", torch.float64, requires_grad=op.supports_autograd), 64))
        for sample in samples[:: len(samples) // SAMPLES + 1]:
            if not sample.kwargs.get("dropout_p") and not (op.name.endswith("attention_forward") and sample.args[9]):
                yield op, (sample.input, *sample.args), sample.kwargs


def results_and_gradients(op, args, kwargs, convert):
    leaves = map_tensors(lambda t: t.detach().clone().requires_grad_(t.requires_grad), args)
    torch.manual_seed(0)
    results = parts.whole(tensors_in(op(*convert(leaves), **map_tensors(torch.clone, kwargs))))
    terms = [
        (result * torch.arange(result.numel()).cos().view(result.shape)).real.sum()
        for result in results
        if result.requires_grad
    ]
    wanted = [leaf for leaf in tensors_in(leaves) if leaf.requires_grad]
    gradients = torch.autograd.grad(sum(terms), wanted, materialize_grads=True) if terms and wanted else []
    return [result.detach() for result in results], parts.whole(list(gradients))


def cutting(axis, ranks, every):
    """Cuts the first tensor, or `every` one of its length. An odd length gives the last rank nothing."""

    def convert(args):
        first = tensors_in(args)[0]
        length = first.shape[axis]
        cut = ranks.even(length) if every or length % 2 == 0 else parts.Cut((length, *[0] * (ranks.count - 1)), ranks)

        def as_part(tensor):
            fits = tensor is first or (every and tensor.ndim > axis and tensor.shape[axis] == length)
            return parts.cut_from(tensor, axis, cut) if fits else tensor

        return map_tensors(as_part, args)

    return convert


def check_samples(group, only_with_rules):
    ranks, wrong, compared = peers(), {}, 0
    warnings.simplefilter("ignore")
    for op, args, kwargs in samples_of(group, only_with_rules):
        tensors = tensors_in(args)
        if not tensors or any(t.layout is not torch.strided for t in tensors):
            continue
        try:
            expected = results_and_gradients(op, args, kwargs, lambda same: same)
        except (RuntimeError, NotImplementedError):  # torch has no gradient for this sample
            continue
        for axis, every in itertools.product(sorted({0, 1, tensors[0].ndim - 1}), (False, True)):
            if not 0 <= axis < tensors[0].ndim:
                continue
            compared += 1
            try:
                got = results_and_gradients(op, args, kwargs, cutting(axis, ranks, every))
                torch.testing.assert_close(got, expected, equal_nan=True, rtol=1e-6, atol=1e-7)
            except Exception as error:
                shapes = map_tensors(lambda t: list(t.shape), (args, kwargs))
                wrong.setdefault(op.full_name, f"axis {axis}, {every}, {shapes}: {error!r}"[:400])
    assert compared > 100
    return wrong


@pytest.mark.parametrize("group", slow_except(range(GROUPS), 0))
def test_the_operators_that_have_rules(ranks, group):
    assert ranks.run(2, check_samples, group, True) == [{}, {}]


@pytest.mark.slow
@pytest.mark.parametrize("group", range(GROUPS))
def test_all_operators_on_one_piece(ranks, group):
    assert ranks.run(1, check_samples, group, False) == [{}]


def edits(x):
    y = x * 1
    y[0] = 5.0
    y[1].mul_(2)
    y.view(-1)[::4].zero_()
    y[:, 1] += y[:, 0].sum()
    y[y > 3] = -1.0
    y[torch.arange(5), torch.tensor([0, 2, 1, 1, 0])] = x[:, 0]
    y[:, [0, 2]] = x[:, 1:].sin()
    row = y[4]
    y.add_(1)
    shifted = y[:, 1:].contiguous()
    shifted.zero_()
    turned = (y * 2).unsqueeze_(0).transpose_(0, 2).squeeze_(2).t_()
    return y + row + shifted.sum() + turned


def routing(x):
    out = torch.zeros_like(x)
    chosen = x.argmax(-1)
    for expert in range(3):
        (picked,) = torch.where(chosen == expert)
        out.index_add_(0, picked, x[picked] * (expert + 1))
        out[chosen == expert] += x[chosen == expert].cos()
    return out


def second_order(x):
    (slope,) = torch.autograd.grad((x @ x.new_ones(3, 2)).sin().mean(), x, create_graph=True)
    return slope.square()


def in_python(x):
    values = [
        x.tolist(),
        x.detach().numpy().sum(),
        len(x),
        int((x > 0).sum()),
        f"{x.detach()[2, 1]:.3f}",
        str(x.detach()),
    ]
    return x * len(str(values)) + torch.stack([row.sum() for row in x])[:, None]


def noise(x):
    torch.manual_seed(1)
    return x + torch.randn_like(x) + torch.empty_like(x).uniform_() + torch.rand(())


def inference(x):
    with torch.inference_mode():
        found = torch.nn.functional.layer_norm(x.reshape(5, 1, 3).flatten(1), [3]).T.chunk(3)[1].mean(1)
    return x * found.clone()


def same_as_whole(script):
    whole = torch.randn(5, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    found = []
    for convert in (lambda x: x, lambda x: parts.cut_from(x, 0, peers().even(5))):
        leaf = whole.clone().requires_grad_()
        result = script(convert(leaf))
        result.square().sum().backward()
        found.append((parts.whole(result), leaf.grad))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("script", [edits, routing, second_order, in_python, noise, inference])
def test_a_script_on_a_part(ranks, script):
    ranks.run(2, same_as_whole, script)


def read_alone():
    ranks = peers()
    x = parts.cut_from(torch.arange(4.0), 0, ranks.even(4))
    assert parts.local(x).tolist() == [[0, 1], [2, 3]][dist.get_rank()]
    with pytest.raises(EquishardError, match=r"out of step.*backend\.local"):
        x.mean() if dist.get_rank() == 0 else ranks.world.control.meet("the next step")
    with pytest.raises(EquishardError, match=r"data_ptr.*backend\.local"):
        x.data_ptr()


def test_a_rank_that_reads_a_part_alone_is_told_of_local(ranks):
    ranks.run(2, read_alone)
