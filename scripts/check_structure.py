"""What `make lint` checks beyond the layers: no circle of imports, and no reaching into what is private."""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import grimp

SOURCE = Path(__file__).parents[1] / "src" / "crossrank"
# A pattern, the only files that may hold it, and what the others use instead.
PRIVATE = [
    (r"(?:group|Group|llm)\._[a-z]", "runtime/", "`.internals`"),
    (r"\b(?:torch|dist)(?:\.\w+)*?(?:\.| import )_(?!_)\w+(?![\w\"`])", "toolchain/torch_private.py", "that adapter"),
]


def circles() -> Iterator[str]:
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("crossrank", cache_dir=None)
    try:
        graphlib.TopologicalSorter({m: graph.find_modules_directly_imported_by(m) for m in graph.modules}).prepare()
    except graphlib.CycleError as error:
        yield f"these import each other in a circle: {' <- '.join(error.args[1])}"


def trespasses() -> Iterator[str]:
    for file in sorted(SOURCE.rglob("*.py")):
        name = file.relative_to(SOURCE).as_posix()
        for number, line in enumerate(file.read_text().splitlines(), 1):
            for pattern, owner, instead in PRIVATE:
                if not name.startswith(owner) and (found := re.search(pattern, line)):
                    yield f"{name}:{number}: only {owner} may use `{found[0]}`; use {instead}"


if __name__ == "__main__":
    sys.exit("\n".join([*circles(), *trespasses()]) or None)
