"""`python -m equishard.research.simulated_gpu`, as a user runs it."""

import argparse
import inspect
import json
import subprocess
import sys

import pytest

from tests.sampling import slow

SIMULATED = [sys.executable, "-m", "equishard.research.simulated_gpu"]
MAIN_JOB = ["train", "--mesh", "sequence=2", "--zero", "3", "--batch", "2", "--no-export"]


def run(command, folder, status=0):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=3000)
    assert done.returncode == status, done.stderr[-3000:]
    return done.stdout + done.stderr


def compare_with_the_cpu(folder, flags, tolerance, norms=None):
    """Returns what the simulated run printed, and its ranks' reports. `norms` limits the steps whose norm counts."""
    printed = run([*SIMULATED, "--json", "reports.json", *MAIN_JOB, *flags, "--out", "gpu"], folder)
    run([sys.executable, "-m", "equishard", *MAIN_JOB, *flags, "--out", "cpu"], folder)
    gpu, cpu = (list(map(json.loads, (folder / n / "metrics.jsonl").read_text().splitlines())) for n in ("gpu", "cpu"))
    for key, steps in (("loss", None), ("grad_norm", norms)):
        assert [step[key] for step in gpu[:steps]] == pytest.approx([step[key] for step in cpu[:steps]], rel=tolerance)
    assert "Findings: none" in printed and "not used" not in printed
    return printed, json.loads((folder / "reports.json").read_text())


@pytest.mark.parametrize(
    ("precision", "chunk", "operator", "tolerance"),
    [slow("fp32", 32, "efficient", 1e-3), slow("bf16", 32, "flash", 2**-7), slow("bf16", 128, "cuDNN", 2**-7)],
)
def test_the_main_job_follows_the_cpu(tmp_path, precision, chunk, operator, tolerance):
    flags = ["--precision", precision, "--chunk", str(chunk), "--seq-len", str(max(2 * chunk, 128)), "--steps", "3"]
    printed, reports = compare_with_the_cpu(tmp_path, flags, tolerance)
    assert f"whole blocks on {operator}" in printed and len(reports) == 2
    for report in reports:
        launched = {name.split(".")[1] for name in report["operations"] if name.startswith("triton.")}
        assert launched >= {"adamw", "glu", "loss", "merge", "norm", "rope"}


@pytest.mark.hub
@pytest.mark.slow
def test_a_step_of_smollm2(tmp_path):
    flags = ["--model", "HuggingFaceTB/SmolLM2-135M", "--precision", "fp32", "--chunk", "32", "--seq-len", "64"]
    compare_with_the_cpu(tmp_path, [*flags, "--steps", "1"], 1e-3)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_smollm2_on_packed_text_in_bf16_follows_the_cpu(tmp_path):
    """The tuned path: varlen on the documents of a chunk, and the Triton kernels.

    Only the first gradient norm is compared. In bf16 a document's first token is off by up to 1 nat in this model, and
    after an update two CPU runs that differ only in their plan already have norms 5% apart.
    """
    paragraphs = inspect.getdoc(argparse).split("\n\n") + inspect.getdoc(json).split("\n\n")
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in paragraphs))
    flags = ["--model", "HuggingFaceTB/SmolLM2-135M", "--data", "text.jsonl", "--precision", "bf16", "--steps", "3"]
    printed, reports = compare_with_the_cpu(
        tmp_path, [*flags, "--chunk", "128", "--seq-len", "256", "--batch", "1"], 2**-7, norms=1
    )
    assert "whole blocks on cuDNN" in printed
    for report in reports:
        assert {"_flash_attention_backward", "triton.attention_triton.forward_kernel"} <= report["operations"].keys()


@pytest.mark.slow
def test_one_task_of_srun_trains_on_all_the_machines_gpus(tmp_path, monkeypatch):
    for name, value in {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_LOCALID": "0"}.items():
        monkeypatch.setenv(name, value)
    flags = ["--steps", "1", "--seq-len", "16", "--batch", "2", "--no-export", "--out", "run"]
    assert "ranks: 2 on Simulated H100" in run([*SIMULATED, "--gpus", "2", "train", *flags], tmp_path)


def test_a_script_with_a_finding_exits_with_1(tmp_path):
    lines = [
        "import torch",
        "x = torch.ones(4, device='cuda')",
        "with torch.cuda.stream(torch.cuda.Stream()):",
        " x += 1",
    ]
    (tmp_path / "racy.py").write_text("\n".join(lines))
    assert "racy.py:4 does not wait for" in run([*SIMULATED, "racy.py"], tmp_path, status=1)
