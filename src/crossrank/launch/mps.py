"""NVIDIA's Multi-Process Service, under which ranks that share a GPU run at once instead of taking turns."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from crossrank.runtime import settings

_CONTROL = "nvidia-cuda-mps-control"
# Runs the service, and ends it and removes its folder when standard input closes, so even after a SIGKILL of the job.
_KEEPER = """
exec 3<&0
(read -r _ <&3; until echo quit | "$0" || [ ! -d "$1" ]; do sleep 0.1; done) &
"$0" -f </dev/null
rm -r "$1"
"""


def check_available() -> None:
    if not shutil.which(_CONTROL):
        raise ValueError(f"MPS needs {_CONTROL}, which comes with NVIDIA's driver, on the PATH")


def is_running() -> bool:
    folder = os.environ.get("CUDA_MPS_PIPE_DIRECTORY")
    return bool(folder and Path(folder, "control").exists())


@contextlib.contextmanager
def private_service() -> Iterator[None]:
    """Run a service for the processes started inside, unless one is running. No setting of the GPU changes."""
    if is_running():
        yield
        return
    folder, quiet = tempfile.mkdtemp(prefix="crossrank-mps-"), subprocess.DEVNULL
    with settings.environment(CUDA_MPS_PIPE_DIRECTORY=folder, CUDA_MPS_LOG_DIRECTORY=folder):
        # Its own session keeps a terminal's Ctrl-C from it until the ranks' kernels have ended.
        command = ["sh", "-c", _KEEPER, _CONTROL, folder]
        keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)
        try:
            deadline = time.monotonic() + 10
            while not is_running():
                if keeper.poll() is not None or time.monotonic() > deadline:
                    raise OSError(f"{_CONTROL} didn't start")
                time.sleep(0.01)
            yield
        finally:
            with contextlib.suppress(subprocess.TimeoutExpired):
                keeper.communicate(timeout=30)
