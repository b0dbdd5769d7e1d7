"""The activations of a measured model under a plan. They were measured on whole tokens, without checkpointing."""

from equishard.cost.activations import Activations, Formulas, Held
from equishard.cost.blocks import Block, Curve
from equishard.cost.rank import Rank


def measured_activations(rank: Rank) -> Activations:
    measured, formulas = rank.model.measured, Formulas(rank)
    assert measured is not None
    before, after, hidden = rank.usage(measured.before), rank.after_blocks, formulas.hidden
    split_saved, split_backward = formulas.split_attention() if rank.our_attention else (0, 0)

    def most(*curves: Curve) -> int:
        return max((rank.count(curve, formulas.tokens) for curve in curves), default=0)

    def held(block: Block) -> tuple[Held, int]:
        """Also what its forward holds beyond what it saves."""
        if block.usage is None:
            return Held(0, 0), 0
        usage = rank.usage(block.usage, block)
        given, saved, forward = most(usage.given), most(usage.saved), most(*usage.forward)
        working = max(most(*usage.backward), forward * rank.reruns)
        added = 0
        if rank.runs_our_attention(block):
            added = split_saved
            working = max(working, most(*usage.attending) + split_backward) + added
        # Beside that are its output's gradient, and what a rerun starts from: the input, under FPDT the output too.
        working += given * (1 + rank.reruns + (rank.fpdt is not None))
        waiting = given + most(usage.kept) if rank.reruns else saved + added
        return Held(block.calls * waiting, (block.calls - 1) * waiting + working), forward - saved + given

    kinds = {block: held(block) for block in dict.fromkeys(block for _, block in rank.model.runs)}
    # The blocks' arguments, such as masks, last through forward. Checkpoints hold them until backward.
    arguments = max(most(before.kept) - hidden, 0)
    around = arguments * rank.chunks if rank.reruns else most(before.saved)
    last_output, table = hidden * rank.reruns, rank.model.vocabulary * rank.model.embedding * rank.itemsize
    tail = most(after.saved) + hidden if rank.tiled_loss else most(*after.forward)
    return Activations(
        blocks=[kinds[block][0] for _, block in rank.model.runs],
        around=around + 16 * rank.rows * rank.workload.seq_len,  # with the ids and labels
        forward_end=kinds[rank.model.blocks[-1]][1] + most(before.kept) - most(before.saved),
        tail=tail + last_output,
        tail_backward=most(*after.backward) + last_output,
        logits=formulas.logits(),
        embedding=hidden + max(most(*before.backward) - table * (1 + rank.model.tied) - around, 0),
    )
