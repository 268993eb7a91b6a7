"""Commands in a network namespace with only a loopback, whose processes all end with them."""

import os
import subprocess

import pytest

_UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_START = ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


def run(*command, env=None, seconds=240):
    """The output of a command that must succeed. Skips the test where namespaces can't be made."""
    try:
        subprocess.run([*_UNSHARE, *_START, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs unshare and ip, as root")
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | (env or {})
    words = [*_UNSHARE, *_START, *map(str, command)]
    done = subprocess.run(
        words, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=seconds
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
