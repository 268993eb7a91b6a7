"""The examples and the README's code run as a user would run them. Each asserts its own result."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.checkpoints import tiny_chat_model

ROOT = Path(__file__).parents[1]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]


def python(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("name", "launcher", "printed"),
    [
        ("all_reduce", [], "[10.0, 12.0, 14.0, 16.0]"),
        ("fp8", [], "accumulating in torch.float32"),
        ("fused_mlp", [], "rank 1: largest errors"),
        ("ddp", TORCHRUN, "rank 1: loss"),
    ],
)
def test_example(name, launcher, printed):
    assert printed in python(*launcher, ROOT / "examples" / f"{name}.py")


def test_generation_example():
    assert "Name three rivers." in python(ROOT / "examples" / "generate.py", tiny_chat_model().folder)


def test_the_readme(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (tmp_path / "readme.py").write_text(code)
    assert python(tmp_path / "readme.py").strip() == code.rpartition("# ")[2].strip()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_between_the_pages():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {name}#{anchor}"
