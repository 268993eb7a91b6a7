"""With CROSSRANK_MAX_SHARED_MEMORY set, fails any test that launches a kernel which needs more.

Every kernel passes through Triton's cache before its first launch, whichever launcher starts it. The environment names
the cache's class, so the check reaches the ranks and every other child process.
"""

import json
import os
from pathlib import Path

from triton.runtime.cache import FileCacheManager

_LOG = "SHARED_MEMORY_LOG"


def checking_environment(log):
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])])
    return {"TRITON_CACHE_MANAGER": f"{__name__}:CheckingCache", _LOG: str(log), "PYTHONPATH": os.pathsep.join(paths)}


def read_log(log):
    """Each distinct (bytes, limit, kernel's name), largest first."""
    return sorted({tuple(json.loads(line)) for line in Path(log).read_text().splitlines()}, reverse=True)


class CheckingCache(FileCacheManager):
    def get_group(self, filename):
        group = super().get_group(filename)
        if group and filename in group:
            _check(group[filename])
        return group

    def put_group(self, filename, group):
        path = super().put_group(filename, group)
        _check(group[filename])
        return path


def _check(metadata_file):
    if limit := int(os.environ.get("CROSSRANK_MAX_SHARED_MEMORY") or 0):
        kernel = json.loads(Path(metadata_file).read_text())
        with open(os.environ[_LOG], "a") as log:
            log.write(json.dumps([kernel["shared"], limit, kernel["name"]]) + "\n")
        assert kernel["shared"] <= limit, f"{kernel['name']} needs {kernel['shared']} bytes, but the limit is {limit}"
