"""Runs the tests of what has changed since the last commit, or else of what that commit changed: `make quick`.

The tests mirror the source, so a file's tests are those named after it or one of its folders, or else all in the
nearest folder. Unless a CUDA kernel has changed, the cases for Triton's interpreter are left out, since they are slow.
"""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE, TESTS = Path("src/crossrank"), Path("tests")


def git(*words: str) -> list[Path]:
    output = subprocess.run(["git", *words, "-z"], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    return [Path(name) for name in output.split("\0") if name.endswith(".py") and (ROOT / name).exists()]


def tests_of(file: Path) -> list[Path]:
    if file.name.startswith("test_"):
        return [file]
    if not file.is_relative_to(SOURCE):
        return []
    *folders, stem = file.relative_to(SOURCE).with_suffix("").parts
    if not folders:
        return [TESTS / "test_package.py"]
    for name in stem, *reversed(folders[1:]):
        if named := sorted((ROOT / TESTS / folders[0]).rglob(f"test_{name.strip('_')}.py")):
            return [each.relative_to(ROOT) for each in named]
    mirrors = (TESTS.joinpath(*folders[:depth]) for depth in range(len(folders), -1, -1))
    return [next(folder for folder in mirrors if (ROOT / folder).is_dir())]


def main() -> int:
    changed = git("diff", "--name-only", "HEAD") + git("ls-files", "--others", "--exclude-standard")
    changed = changed or git("diff", "--name-only", "HEAD~1")
    if not (tests := sorted({str(test) for file in changed for test in tests_of(file)})):
        print("No test belongs to what has changed. `make test` runs them all.")
        return 0
    print("Running", *tests, flush=True)
    is_cuda = ["cuda" in file.with_suffix("").parts for file in changed]
    cases = "not numba" if all(is_cuda) else "" if any(is_cuda) else "not triton"
    options = ["-q", "-x", "-n", "2", "--dist", "loadfile", "-m", "not slow", "-k", cases]
    return subprocess.run([sys.executable, "-m", "pytest", *options, *tests], cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(main())
