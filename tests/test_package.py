"""The project as users install it: from a wheel or a git URL, and outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LINKED = ("backends", "kernels", "research", "papers")


def run(*command, cwd, **environment):
    own = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    return subprocess.run(list(map(str, command)), cwd=cwd, env=own | environment, capture_output=True, text=True)


def check(*command, cwd, **environment):
    done = run(*command, cwd=cwd, **environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The working tree's package, committed to a repository of its own."""
    if not shutil.which("git"):
        pytest.skip("needs git")
    folder = tmp_path_factory.mktemp("project")
    for name in ("equishard", *LINKED):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in (ROOT / "pyproject.toml", ROOT / "README.md", *ROOT.glob("LICENSE*")):
        shutil.copy(file, folder)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for command in ("init",), ("add", "."), ("commit", "-m", "Copy"):
        check("git", *identity, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(project, tmp_path_factory):
    """Built from the sdist, where some build backends lose the linked folders."""
    folder = tmp_path_factory.mktemp("dist")
    check(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, project, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.mark.slow
def test_the_wheel_holds_every_module_under_one_name(project, wheel):
    tracked = check("git", "ls-files", "*.py", cwd=project).split()
    expected = {name if name.startswith("equishard/") else f"equishard/{name}" for name in tracked}
    assert {name.split("/")[1] for name in expected} >= set(LINKED)
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected | {"equishard/py.typed"}
    with tarfile.open(next(wheel.parent.glob("*.tar.gz"))) as archive:
        assert all(member.isfile() or member.isdir() for member in archive)


def install(source, folder):
    """The new environment borrows this one's packages, but not its editable equishard, which a .pth file adds."""
    check(sys.executable, "-m", "venv", "--without-pip", "env", cwd=folder)
    python, packages = folder / "env/bin/python", next(folder.glob("env/lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = ("--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed", "--no-compile")
    check(python, "-m", "pip", "install", *options, source, cwd=folder)
    where = check(python, "-c", "import equishard.research as r; print(r.__file__)", cwd=folder)
    assert Path(where.strip()).resolve().is_relative_to(packages.resolve())
    return python


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param("fine_tune", marks=pytest.mark.hub), "own_model", "new_technique"])
def test_a_tutorial_runs_from_the_wheel(wheel, tmp_path, name):
    python, script = install(wheel, tmp_path), shutil.copy(ROOT / "examples" / f"{name}.py", tmp_path)
    if name == "new_technique":
        assert len(re.findall(r"^torch .* equal$", check(python, script, cwd=tmp_path), re.M)) == 2
        return
    torchrun = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    )
    output = check(python, *torchrun, "--local-addr=127.0.0.1", script, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    first, last = json.loads(re.search(r"\[[\d., ]+\]", output.partition("losses:")[2])[0])
    assert last < first


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_trains_outside_the_checkout(origin, project, request, tmp_path):
    install(request.getfixturevalue("wheel") if origin == "wheel" else f"git+{project.as_uri()}", tmp_path)
    flags = ("--steps", 3, "--seq-len", 32, "--mesh", "data=2", "--zero", 3, "--chunk", 16)
    check(tmp_path / "env/bin/equishard", "train", *flags, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    first, _, last = map(json.loads, (tmp_path / "runs/train-1/metrics.jsonl").read_text().splitlines())
    assert last["loss"] < first["loss"]


def test_a_clone_without_symlinks_says_so(project, tmp_path):
    check("git", "clone", "-c", "core.symlinks=false", project, tmp_path, cwd=tmp_path)
    done = run(sys.executable, "-S", "-c", "import equishard", cwd=tmp_path)
    assert done.returncode == 1 and "git clone -c core.symlinks=true" in done.stderr


def test_help_imports_neither_torch_nor_jax():
    done = run(sys.executable, "-X", "importtime", "-m", "equishard", "--help", cwd=ROOT)
    assert done.returncode == 0 and all(name in done.stdout for name in ("train", "verify", "plan", "export", "bench"))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "equishard.plan" in imported and imported.isdisjoint({"torch", "jax", "transformers"})


def test_the_floors_that_are_tested_are_those_that_the_package_declares():
    declared = (ROOT / "pyproject.toml").read_text()
    pins = [line.removesuffix(".*").split("==") for line in (ROOT / "floors.txt").read_text().splitlines()[1:]]
    assert pins and all(re.search(rf'"{name}>={re.escape(version)}[",;]', declared) for name, version in pins)
