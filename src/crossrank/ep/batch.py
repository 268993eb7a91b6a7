"""What dispatch returns, and what a combine that doesn't wait returns."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from crossrank.ep.exchange import Exchange
from crossrank.ep.jobs import Dispatch
from crossrank.ep.placement import Placement
from crossrank.ep.routing import NUM_TOKENS
from crossrank.ep.traffic import Traffic


class Batch:
    """The tokens that a dispatch brought to this rank, and their routing. Reading any of it waits for a pending one."""

    def __init__(self, traffic: Traffic, exchange: Exchange, job: Dispatch) -> None:
        self._traffic, self._routing = traffic, job.routing
        self._exchange: Exchange | None = exchange if job.zero_copy else None  # set while this holds a lane's view
        self._lane, self._is_view = job.lane, job.zero_copy
        self._finish: Callable[[], None] | None = None
        self._tokens: Any = None
        self._rows: tuple[int, ...] = ()  # the tokens' leading sizes
        self._scales: Tensor | None = None
        self._weights: Tensor | None = None  # beside the rows here
        self._own_weights: Tensor | None = None  # [B, K], of this rank's own tokens
        self._placement: Placement | None = None  # that its routing followed

    @property
    def tokens(self) -> Tensor:
        """[L, capacity, H] in low-latency mode; [rows, H] in high-throughput mode and in the packed layout."""
        self._check_held()
        return self._tokens

    @property
    def scales(self) -> Tensor | None:
        """For FP8 tokens, float32 [..., ⌈H / 128⌉], indexed like them."""
        self._check_held()
        return self._scales

    @property
    def counts(self) -> Tensor:
        """int32 [L]: the slots that chose each local expert."""
        return self.wait()._routing.counts()

    @property
    def num_tokens(self) -> Tensor:
        """How many rows hold a token, as a 0-dimensional int32 tensor on the device."""
        return self.wait()._routing.word(NUM_TOKENS)

    @property
    def offsets(self) -> Tensor | None:
        """In the packed layout, int32 [L + 1]: each expert's first row, then the aligned end of the last one's."""
        return self.wait()._routing.offsets() if self._traffic.settings.layout == "packed" else None

    @property
    def topk_ids(self) -> Tensor | None:
        """With a row for each token and rank, int32 [rows, K]: local ids, ascending, then -1."""
        return None if self._traffic.settings.by_expert else self.wait()._routing.ids(self._rows[0])

    @property
    def topk_weights(self) -> Tensor | None:
        """In high-throughput mode, float32 [rows, K] in the order of `topk_ids`, then 0; [rows] if packed."""
        return self.wait()._weights

    def wait(self) -> "Batch":
        """Receive what `dispatch(..., wait=False)` has sent. On CUDA this doesn't wait on the host."""
        if self._finish is not None:
            finish, self._finish = self._finish, None
            finish()
        return self

    def release(self) -> None:
        """Give up a zero-copy batch's view without combining it. The routing stays usable."""
        if self.wait()._exchange is not None:
            self._traffic.release(self._lane)
            self._exchange = None

    def _take(self, job: Dispatch, out: Tensor | None, like: "Batch | None", weights: Tensor | None) -> None:
        """Keep what a job has received. The others are the dispatch's arguments."""
        tokens = job.tokens
        assert tokens is not None
        self._tokens = tokens if out is None or out is tokens else out.copy_(tokens)
        self._rows, self._scales = tuple(tokens.shape[:-1]), job.token_scales
        if weights is None:
            if like is not None:
                self._own_weights, self._weights = like._own_weights, like._weights
        elif job.token_weights is not None:
            self._weights = job.token_weights
        else:
            self._own_weights = weights if job.kept_weights is None else job.kept_weights
        if self._weights is not None and self._weights.shape[0] != self._rows[0]:
            self._weights = self._weights[: self._rows[0]]

    def _keep_rows(self, count: int) -> None:
        """In a 2-D layout, once the caller knows that no more have arrived."""
        self._rows = (count,)
        self._tokens, self._scales, self._weights = (
            None if tensor is None else tensor[:count] for tensor in (self._tokens, self._scales, self._weights)
        )

    def _check_held(self) -> None:
        if self.wait()._is_view and self._exchange is None:
            raise ValueError("this zero-copy batch has been combined or released, so its tokens are gone")


class PendingCombine:
    """A combine that has been sent and holds a lane."""

    def __init__(self, finish: Callable[[], Any]) -> None:
        self._finish, self._result = finish, None

    def wait(self) -> Any:
        """Receive, and return what a waiting combine would have."""
        if self._result is None:
            self._result = self._finish()
        return self._result
