"""The folders in checkpoints/ were written by DeepSpeed 0.20.3, and expected.safetensors by its zero_to_fp32.py."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from equishard.cli import main

FIXTURES = Path(__file__).parent / "checkpoints"
FROZEN = "model.layers.0.mlp.up_proj.weight"


def export(checkpoint, out, *flags):
    return main(["export", str(checkpoint), str(out), *map(str, flags)])


@pytest.mark.parametrize("name", ["z1_w2_fp32", "z2_w3_bf16", "z3_w2_bf16"])
@pytest.mark.parametrize("inner", ["checkpoint", "checkpoint/global_step3"])
def test_export_is_bit_exact(tmp_path, name, inner):
    assert export(FIXTURES / name / inner, tmp_path) == 0
    expected = load_file(FIXTURES / name / "expected.safetensors")
    if FROZEN not in expected:  # zero_to_fp32.py loses it at stage 1
        states = FIXTURES / name / "checkpoint/global_step3/mp_rank_00_model_states.pt"
        expected[FROZEN] = torch.load(states, weights_only=True)["module"][FROZEN]
    assert load_file(tmp_path / "model.safetensors").keys() == expected.keys() - {"lm_head.weight"}
    found = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(
        {k: found[k] for k in expected}, {k: v.float() for k, v in expected.items()}, rtol=0, atol=0
    )


def write_checkpoint(folder, stage, ranks, groups, buffers):
    """The layout of DeepSpeed's files, for cases that the fixtures lack."""

    def runs(flat, grain):
        return torch.nn.functional.pad(flat, (0, -len(flat) % grain)).chunk(ranks)

    for rank in range(ranks):
        if stage == 3:
            flats = [torch.cat([runs(t.flatten(), ranks)[rank] for t in group.values()]) for group in groups]
        else:
            flats = [runs(torch.cat([t.flatten() for t in group.values()]), 2 * ranks)[rank] for group in groups]
        key = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
        optimizer = {"zero_stage": stage, "partition_count": ranks, key: flats}
        torch.save({"optimizer_state_dict": optimizer}, folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        shapes = [{name: t.shape for name, t in group.items()} for group in groups]
        model = {"module": buffers, "buffer_names": list(buffers), "param_shapes": shapes, "shared_params": {}}
        torch.save(model, folder / f"{f'zero_pp_rank_{rank}_' if stage == 3 else ''}mp_rank_00_model_states.pt")


@pytest.mark.parametrize("stage", [2, 3])
def test_groups_and_buffers_on_twelve_ranks(tmp_path, stage):
    groups = [{"a": torch.randn(7, 5), "b": torch.randn(())}, {"c": torch.randn(3, 2, 11)}]
    buffers = {"mean": torch.randn(3, 4).t(), "count": torch.tensor(2**40)}
    write_checkpoint(tmp_path, stage, 12, groups, buffers)
    assert export(tmp_path, tmp_path / "out") == 0
    found = load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close(found, groups[0] | groups[1] | buffers, rtol=0, atol=0)


class Printer:
    def __reduce__(self):
        return print, ("the pickle ran",)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.unlink(), "lacks the optim_states file of rank 1 of 3"),
        (lambda file: file.write_bytes(file.read_bytes()[:5000]), "truncated"),
        (lambda file: torch.save({"optimizer_state_dict": Printer()}, file), "builtins.print"),
        (lambda file: torch.save({"optimizer_state_dict": {}}, file), "not known"),
        (lambda file: shutil.copy(file, file.with_name("mp_rank_01_model_states.pt")), "tensor, pipeline or expert"),
        (lambda file: shutil.copy(file, str(file).replace("rank_1", "rank_3")), "4 optim_states files for 3 ranks"),
        (lambda file: (file.parent.parent / "latest").write_text("../other"), "not there"),
        (lambda file: (file.parent.parent / "latest").write_text("../other", "utf-16"), "names '../other'"),
        (lambda file: (file.parent.parent / "latest").write_text("étape", "cp1252"), "latest, line 1: this is not"),
    ],
)
def test_a_damaged_or_unknown_checkpoint_is_refused(tmp_path, capsys, damage, message):
    folder = shutil.copytree(FIXTURES / "z2_w3_bf16/checkpoint", tmp_path / "checkpoint")
    damage(folder / "global_step3/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt")
    assert export(folder, tmp_path / "out") == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out and not (tmp_path / "out").exists()


def test_the_config_can_be_named(tmp_path, capsys):
    folder = shutil.copytree(FIXTURES / "z3_w2_bf16/checkpoint", tmp_path / "checkpoint")
    assert export(folder, tmp_path / "bare") == 0 and "--model" in capsys.readouterr().err
    assert "lm_head.weight" in load_file(tmp_path / "bare/model.safetensors")
    assert export(folder, tmp_path / "out", "--model", FIXTURES / "z3_w2_bf16", "--dtype", "bf16") == 0
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.bfloat16
