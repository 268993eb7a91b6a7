"""What users install, and what they may rely on."""

import importlib
import importlib.metadata
import inspect
import os
import re
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from support.checkpoints import tiny_chat_model

ROOT = Path(__file__).parents[1]
PUBLIC = ["crossrank", "crossrank.ep", "crossrank.engine", "crossrank.kernels"]
NOT_CONSTRUCTED = {"Batch", "Group", "Handle", "PendingCombine"}  # users get these from calls


def signature(function):
    """Without annotations, which may be refined."""
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(parameters)))


def public_signatures():
    for module in map(importlib.import_module, PUBLIC):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path + (signature(value) if inspect.isfunction(value) else "")
            for member, item in vars(value).items() if inspect.isclass(value) else ():
                item = item.__func__ if isinstance(item, staticmethod | classmethod) else item
                constructs = member == "__init__" and name not in NOT_CONSTRUCTED
                if (constructs or not member.startswith("_")) and inspect.isfunction(item):
                    yield f"{path}.{member}{signature(item)}"
                elif isinstance(item, property) and not member.startswith("_"):
                    yield f"{path}.{member}"


def test_the_public_interface_is_the_recorded_one():
    """A line of the record may gain optional keywords, and lines may be added. Nothing else may change."""
    assert sorted(public_signatures()) == (ROOT / "tests" / "public_interface.txt").read_text().splitlines()


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_importing_loads_no_compiler_and_torch_alone_knows_the_backend():
    code = """
import sys, torch
print("crossrank" in sys.modules, torch.distributed.is_backend_available("crossrank"))
before = set(sys.modules)
import crossrank
print([name for name in ("numba", "triton", "transformers", "cuda.bindings") if name in set(sys.modules) - before])
"""
    if not any(importlib.metadata.distributions(name="crossrank")):
        pytest.skip("crossrank is on the path, but not installed")
    assert run(sys.executable, "-c", code).splitlines() == ["False True", "[]"]


def test_a_missing_extra_is_named_with_its_command(monkeypatch):
    from crossrank.errors import require_extra

    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ModuleNotFoundError, match=r'matplotlib.*pip install "\.\[plots\]"'):
        require_extra("matplotlib", "plots")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_elsewhere(source, tmp_path):
    """The new environment borrows this one's dependencies, but not its crossrank."""
    requirement = f"git+file://{ROOT}"
    if source == "wheel":
        shutil.copytree(ROOT, tmp_path / "clone", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, tmp_path / "clone")
        (requirement,) = tmp_path.glob("crossrank-*-py3-none-any.whl")
        assert "crossrank/py.typed" in zipfile.ZipFile(requirement).namelist()
    venv.create(tmp_path / "env", with_pip=True)
    run(tmp_path / "env/bin/pip", "install", "--no-deps", "--no-compile", requirement)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    installed = sorted(packages.rglob("*"))
    # Root ignores permissions, so it is also checked that nothing is written.
    run("chmod", "-R", "a-w", packages)
    environment = {**os.environ, "PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": "1", "TRITON_INTERPRET": "0"}
    options = {"cwd": tmp_path, "env": environment}
    try:
        assert str(packages) in run(tmp_path / "env/bin/python", "-c", "import crossrank; print(crossrank)", **options)
        command = tmp_path / "env/bin/crossrank"
        assert run(command, "generate", tiny_chat_model().folder, "--ranks", "2", "--prompt", "Hello", **options)
        assert "P2P" in run(command, "doctor", **options)
        assert sorted(packages.rglob("*")) == installed
    finally:
        run("chmod", "-R", "u+w", packages)


if __name__ == "__main__":
    print("\n".join(sorted(public_signatures())))
