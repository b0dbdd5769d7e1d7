"""Random models, plans and steps."""

import dataclasses

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

from equishard import FPDT, Mesh, Offload, Plan
from equishard.cost import Workload
from equishard.cost.architecture import FAMILIES

MESHES = [
    Mesh(data=1),
    Mesh(data=2),
    Mesh(data=3),
    Mesh(data=1, sequence=2),
    Mesh(data=1, sequence=3),
    Mesh(data=1, tensor=2),
    Mesh(data=1, tensor=3),
    Mesh(data=1, tensor=4),
    Mesh(replica=2, data=2),
    Mesh(data=2, sequence=2),
    Mesh(data=2, tensor=2),
    Mesh(data=1, sequence=2, tensor=2),
]


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=(Phase.explicit, Phase.generate),
        suppress_health_check=list(HealthCheck),
    )


def config_of(family, heads=6, key_value=2, size=4, width=23, layers=2, vocabulary=101, positions=64, **changes):
    hidden = heads * size
    common = {"model_type": family, "vocab_size": vocabulary, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if family == "gpt2":
        sizes = {"n_embd": hidden, "n_head": heads, "n_layer": layers, "n_inner": width, "n_positions": positions}
        return common | sizes | {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0} | changes
    common |= {"hidden_size": hidden, "num_attention_heads": heads, "num_hidden_layers": layers}
    if family == "opt":
        return common | {"ffn_dim": width, "max_position_embeddings": positions, "dropout": 0.0} | changes
    common |= {"intermediate_size": width, "num_key_value_heads": key_value}
    if family not in ("granite", "phi3"):
        common["head_dim"] = size
    if family == "mixtral":  # grouped matmuls need aligned rows
        common |= {"num_local_experts": 3, "intermediate_size": 32 * -(-width // 32)}
    return common | changes


@st.composite
def cases(draw, lengths, sizes, meshes=MESHES):
    """(config, plan, workload), with rows of one of the `lengths` and heads of one of the `sizes`."""
    random = draw(st.randoms(use_true_random=True))  # even draws: Hypothesis's own favour the first choices
    pick, tokens = random.choice, random.choice(lengths)
    heads, key_value = pick([(6, 2), (4, 4), (4, 1), (6, 3)])
    family, size = pick(list(FAMILIES)), pick(sizes)
    extras = {"tie_word_embeddings": pick([True, False])}
    if family == "llama":
        extras |= dict.fromkeys(("attention_bias", "mlp_bias"), pick([True, False]))
    if "sliding_window" in FAMILIES[family]:
        extras["sliding_window"] = pick([tokens // 2, 4096])
    width, layers = pick([2, 3, 4]) * heads * size - 1, pick([1, 2, 3])
    config = config_of(family, heads, key_value, size, width, layers, pick([101, 256]), tokens, **extras)

    zero, mesh = pick(range(4)), pick(meshes)
    offload = Offload(optimizer=pick([None, None, "cpu", "disk"]))
    if zero == 3:
        offload = dataclasses.replace(offload, parameters=pick([None, None, "cpu", "disk"]))
    fpdt = FPDT(chunk=tokens // pick([1, 2, 3]), offload=pick([True, False]), recompute=pick([None, None, True]))
    fpdt = dataclasses.replace(fpdt, device_budget=pick([0, 0, 16 * tokens * heads * size]))
    plan = Plan(
        mesh=mesh,
        zero=zero,
        precision=pick(["fp32", "bf16"]),
        reduce_dtype=pick([None, None, "bf16"]),
        offload=offload,
        fpdt=pick([None, fpdt]),
        checkpointing=pick([False, False, True]),
        sequence_split=pick([True, False]),
    )
    passes = pick([1, 1, 2])
    batch = passes * mesh.size("replica", "data") * pick([1, 2])
    return config, plan, Workload(seq_len=tokens, batch=batch, accumulate=passes, masked=pick([False, False, True]))
