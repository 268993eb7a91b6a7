"""Check the Spin models in proofs/, or those named: each must hold, and each of its broken variants must fail.

A model's variants are the macros that its #if lines, or those of a file that it includes, test. One named BROKEN_...
must end in a failed assertion or a deadlock. One named CASE_... sets other bounds, and must hold like the model itself.
So must one named LONG_..., which is searched only with --long.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROOFS = Path(__file__).parents[1] / "proofs"
MEMORY_MB, DEPTH, SECONDS = 3000, 100_000, 600
TRUNCATED = re.compile(r"max search depth too small|reached -DMEMLIM bound|out of memory|Search not completed")
# Spin reports an index out of bounds as an assertion too, but that is a fault of the model.
CAUGHT = re.compile(r"^pan:\d+: (assertion violated(?!.*invalid array index)|invalid end state)", re.MULTILINE)


class Failure(Exception):
    pass


def variants(model: Path, kinds: list[str]) -> list[str]:
    text = model.read_text()
    text += "".join((model.parent / name).read_text() for name in re.findall(r'#\s*include "(.+)"', text))
    conditions = " ".join(re.findall(r"^\s*#\s*(?:el)?if.*", text, re.MULTILINE))
    return [name for kind in kinds for name in sorted(set(re.findall(rf"\b{kind}_\w+", conditions)))]


def run(folder: Path, *command: str) -> str:
    try:
        done = subprocess.run(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=SECONDS
        )
    except subprocess.TimeoutExpired:
        raise Failure(f"{command[0]} took more than {SECONDS} s") from None
    if done.returncode:
        raise Failure(f"{command[0]} ended with status {done.returncode}:\n{done.stdout}")
    return done.stdout


def check(model: Path, variant: str | None, folder: Path) -> str:
    """Search one variant in an empty folder, and say what was found."""
    is_broken = variant is not None and variant.startswith("BROKEN_")
    spin = ["spin", f"-D{variant}"] if variant else ["spin"]
    run(folder, *spin, "-a", str(model))
    # A broken variant's search is shorter than optimising it would be.
    run(folder, "gcc", "-O0" if is_broken else "-O1", "-w", "-DSAFETY", f"-DMEMLIM={MEMORY_MB}", "-o", "pan", "pan.c")
    output = run(folder, "./pan", "-n", f"-m{DEPTH}", "-w22")
    errors, states = re.search(r"errors: (\d+)", output), re.search(r"(\S+) states, stored", output)
    if not errors or not states:
        raise Failure(f"the search gave no result:\n{output}")
    explored, caught = f"{int(float(states[1])):>10,} states", CAUGHT.search(output)
    if caught and is_broken:
        return f"{explored}  caught: {'deadlock' if caught[1] == 'invalid end state' else 'assertion'}"
    if caught:
        steps = run(folder, *spin, "-k", f"{model.name}.trail", "-p", str(model)).splitlines()
        raise Failure("\n".join([output.splitlines()[0], "The steps that lead there:", *steps]))
    if int(errors[1]):
        raise Failure(f"the model itself is faulty:\n{output}")
    if truncated := TRUNCATED.search(output):
        raise Failure(f"the search was cut short: {truncated[0]}")
    if not re.search(r"invalid end states\s+\+", output):
        raise Failure("the search didn't look for deadlocks, which a never claim or an ltl formula turns off")
    if is_broken:
        raise Failure("this variant is meant to fail, but holds")
    return f"{explored}  holds"


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--long", action="store_true", help="also search the wider bounds, which takes minutes")
    options = parser.parse_args()
    if missing := [tool for tool in ("spin", "gcc") if not shutil.which(tool)]:
        return f"the proofs need {' and '.join(missing)}; on Debian or Ubuntu: apt-get install {' '.join(missing)}"
    models = [model.resolve() for model in options.models] or sorted(PROOFS.glob("*.pml"))
    if not models or not all(model.is_file() for model in models):
        return f"expected .pml files, but didn't find {[str(m) for m in models if not m.is_file()] or PROOFS}"
    failed = []
    for model in models:
        found = variants(model, ["CASE", "LONG", "BROKEN"] if options.long else ["CASE", "BROKEN"])
        if not any(name.startswith("BROKEN_") for name in found):
            failed.append(f"{model.stem}, which has no BROKEN_ variant")
        for variant in (None, *found):
            label, start = f"{model.stem} {variant or ''}".strip(), time.monotonic()
            with tempfile.TemporaryDirectory() as folder:
                try:
                    result = check(model, variant, Path(folder))
                except Failure as failure:
                    result = f"FAILED: {failure}"
                    failed.append(label)
            print(f"{label:<44}{time.monotonic() - start:5.1f} s {result}", flush=True)
    return f"failed: {'; '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
