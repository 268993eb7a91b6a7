"""One rank of the program that Ascend SHMEM's fused matmul test drives.

Rank i reads rank_i_a.bin (M × K) and rank_i_b.bin (K × N) from DIR, as raw row-major float16. Rank 0 writes the sum
of the ranks' products there, as aclshmem_output.bin.
"""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import torch

from crossrank.errors import Error
from crossrank.fused import matmul_all_reduce
from crossrank.runtime import devices
from crossrank.runtime.connect import rendezvous
from crossrank.runtime.group import Group, check_settings, form

_OUTPUT = "aclshmem_output.bin"
_TIMEOUT = 600.0


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status, which is 0 only if every rank has done its part."""
    options = _parse(arguments)
    try:
        with _join(options) as group:
            problems = _run(group, options.m, options.k, options.n, options.dir)
    except (Error, ValueError, OSError) as error:
        problems = [str(error)]
    for problem in problems:
        print(f"matmul_allreduce, rank {options.rank}: {problem}", file=sys.stderr)
    return 1 if problems else 0


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m crossrank.compat.matmul_allreduce", description=__doc__)
    parser.add_argument("world", metavar="WORLD", type=int, help="the number of ranks")
    parser.add_argument("rank", metavar="RANK", type=int)
    parser.add_argument("address", metavar="tcp://HOST:PORT", type=_address, help="where rank 0 listens")
    parser.add_argument("first_device", metavar="FIRST_DEVICE", type=int, help="rank 0's GPU; the others follow it")
    for name in "mkn":
        parser.add_argument(name, metavar=name.upper(), type=int)
    parser.add_argument("dir", metavar="DIR", type=Path)
    options = parser.parse_args(arguments)
    try:
        check_settings(options.world, _TIMEOUT)
    except ValueError as error:
        parser.error(str(error))
    if not 0 <= options.rank < options.world:
        parser.error(f"RANK must be from 0 to {options.world - 1}, not {options.rank}")
    if options.first_device < 0 or min(options.m, options.k, options.n) < 1:
        parser.error("FIRST_DEVICE must be at least 0, and M, K and N at least 1")
    return options


def _address(text: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        url = urlsplit(text)
        if url.scheme == "tcp" and url.hostname and url.port:
            return url.hostname, url.port
    raise argparse.ArgumentTypeError(f"{text!r} isn't of that form")


def _join(options: argparse.Namespace) -> Group:
    device = devices.claim(devices.resolve(None), options.first_device + options.rank)
    host, port = options.address
    store = rendezvous.find_store(host, port, options.rank, _TIMEOUT)
    with rendezvous.through_store(store, options.rank, options.world, _TIMEOUT) as meet:
        return form(options.rank, options.world, device, _TIMEOUT, meet)


def _run(group: Group, m: int, k: int, n: int, folder: Path) -> list[str]:
    """Returns what went wrong on any rank."""
    operands, problems = [], []
    for name, shape in ("a", (m, k)), ("b", (k, n)):
        try:
            operands.append(_read(folder / f"rank_{group.rank}_{name}.bin", shape).to(group.device))
        except (OSError, ValueError) as error:
            problems.append(str(error))
    if problems := _of_all_ranks(group, problems):
        return problems
    total = matmul_all_reduce(operands[0], operands[1], group)
    group.synchronize()
    if group.rank == 0:
        try:
            (folder / _OUTPUT).write_bytes(total.cpu().numpy().tobytes())
        except OSError as error:
            problems.append(f"can't write {folder / _OUTPUT}: {error.strerror}")
    return _of_all_ranks(group, problems)


def _read(file: Path, shape: tuple[int, int]) -> torch.Tensor:
    size, expected = file.stat().st_size, 2 * shape[0] * shape[1]
    if size != expected:
        raise ValueError(f"{file} has {size:,} bytes, but {shape[0]} × {shape[1]} float16 values take {expected:,}")
    return torch.from_numpy(np.fromfile(file, np.float16).reshape(shape))


def _of_all_ranks(group: Group, problems: list[str]) -> list[str]:
    return [problem for theirs in group.internals.control.gather(problems, "matmul_allreduce") for problem in theirs]


if __name__ == "__main__":
    sys.exit(main())
