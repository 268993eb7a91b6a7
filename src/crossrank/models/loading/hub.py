"""Snapshots of models on the Hugging Face hub. A cached one loads without it."""

import contextlib
import fnmatch
import os
import queue
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from crossrank.errors import require_extra
from crossrank.runtime import logs

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_GLANCE_SECONDS = 1.5  # for the hub to say whether a cached model is still current


def open_snapshot(name: str, revision: str | None) -> Path:
    """The folder of the revision's commit, with all but the weights."""
    if revision is not None and not isinstance(revision, str):
        raise TypeError(f"revision must be a string, not {revision!r}")
    if revision is not None and (not revision.strip() or revision.startswith("/") or ".." in revision):
        raise ValueError(f"revision must be a branch, a tag or a commit, not {revision!r}")
    hub = _library()
    config = hub.try_to_load_from_cache(name, "config.json", revision=revision)
    cached = Path(config).parent if isinstance(config, str) else None
    lacking = _lacking(name, cached) if cached else None
    if cached and cached.name == revision and lacking == []:  # a commit never changes
        return cached
    error = _ask(name, revision, _GLANCE_SECONDS if cached else hub.constants.HF_HUB_ETAG_TIMEOUT)
    if error is None:
        with _without_progress_bars():
            return _download(name, revision, _SMALL_FILES)
    if not cached or isinstance(error, hub.errors.RevisionNotFoundError):
        raise _failure(name, revision, error) from error
    if lacking or not (hub.constants.HF_HUB_OFFLINE or cached.name == revision):
        without = f", which lacks {', '.join(lacking)}" if lacking else ""
        logs.warning("using the cached commit %s of %s%s. Hugging Face: %s", cached.name, name, without, _reason(error))
    return cached


def add_to_snapshot(name: str, folder: Path, files: list[str]) -> None:
    if error := _ask(name, folder.name, _library().constants.HF_HUB_ETAG_TIMEOUT):
        raise OSError(f"the cache lacks {files[0]} of {name}, and fetching it failed: {_reason(error)}") from error
    _download(name, folder.name, files)


def _ask(name: str, revision: str | None, seconds: float) -> Exception | None:
    """Why the hub can't serve the revision, if it can't.

    A download would wait without end where packets are dropped. This takes a thread, since no timeout of the client's
    covers looking up the host's name.
    """
    api, answers = _library().HfApi(), queue.SimpleQueue[Exception | None]()

    def ask() -> None:
        try:
            api.model_info(name, revision=revision, timeout=2 * seconds)
            answers.put(None)
        except Exception as error:
            answers.put(error)

    threading.Thread(target=ask, name="crossrank hub", daemon=True).start()
    try:
        return answers.get(timeout=seconds)
    except queue.Empty:
        return TimeoutError(f"no answer within {seconds:g} s")


def _lacking(name: str, folder: Path) -> list[str] | None:
    """The small files that a snapshot lacks, or None without a cached list of them, which older clients don't keep."""
    hub = _library()
    if hasattr(hub, "get_cached_repo_tree"):
        with contextlib.suppress(hub.errors.CachedRepoTreeNotFoundError):
            paths = [file.path for file in hub.get_cached_repo_tree(name, revision=folder.name)]
            small = [path for pattern in _SMALL_FILES for path in fnmatch.filter(paths, pattern)]
            return [path for path in small if not (folder / path).exists()]
    return None


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(_library().snapshot_download(name, allow_patterns=patterns, revision=revision))
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        raise _failure(name, revision, error) from error


def _failure(name: str, revision: str | None, error: Exception) -> OSError:
    what = "it" if revision is None else f"its revision {revision}"
    return OSError(f"{name} isn't a folder here, and fetching {what} from Hugging Face failed: {_reason(error)}")


def _reason(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def _library() -> Any:
    for part in "constants", "errors":
        require_extra(f"huggingface_hub.{part}", "models")
    return require_extra("huggingface_hub", "models")


@contextlib.contextmanager
def _without_progress_bars() -> Iterator[None]:
    bars = require_extra("huggingface_hub.utils", "models")
    with contextlib.ExitStack() as stack:
        if not bars.are_progress_bars_disabled() and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
            bars.disable_progress_bars()
            stack.callback(bars.enable_progress_bars)
        yield
