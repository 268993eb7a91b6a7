"""What the engine has done, and how full it is."""

import operator
from typing import NamedTuple


class Usage(NamedTuple):
    """A sequence's first new token comes from its prefill, so decode counts the others."""

    prefill_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_tokens: int = 0
    decode_seconds: float = 0.0

    def after_step(self, num_prefilled: int, num_decoded: int, seconds: float) -> "Usage":
        """The time of a step that does both is shared by its tokens."""
        each = seconds / max(num_prefilled + num_decoded, 1)
        return Usage(*map(operator.add, self, (num_prefilled, num_prefilled * each, num_decoded, num_decoded * each)))

    def since(self, earlier: "Usage") -> "Usage":
        return Usage(*map(operator.sub, self, earlier))


class Stats(NamedTuple):
    usage: Usage = Usage()
    num_running: int = 0
    num_waiting: int = 0
    num_used_pages: int = 0  # by running requests, so without those that are only kept for their prefix
    num_pages: int = 0
    num_preemptions: int = 0

    def following(self, earlier: "Stats") -> "Stats":
        """With the counts of a core that this one has replaced."""
        usage = Usage(*map(operator.add, self.usage, earlier.usage))
        return self._replace(usage=usage, num_preemptions=self.num_preemptions + earlier.num_preemptions)
