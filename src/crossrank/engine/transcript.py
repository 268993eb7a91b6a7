"""The text of a growing sequence of tokens."""

from collections.abc import Iterable, Sequence

from crossrank.engine.params import SamplingParams
from crossrank.engine.text import Codec

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Transcript:
    """Gives out only text that is certain: no half of a character, and nothing that a stop string may yet claim."""

    def __init__(self, codec: Codec, params: SamplingParams) -> None:
        self.stopped = False
        self._codec, self._params = codec, params
        self._shown: list[int] = []  # the last whole piece's tokens: a word's leading space may depend on them
        self._recent: list[int] = []  # those since, which end in an unfinished character
        self._num_seen = 0  # characters of their text
        self._pieces: list[str] = []
        self._held = ""

    @property
    def text(self) -> str:
        """All that has been given out. Once `stopped`, that is all before the stop string."""
        return "".join(self._pieces)

    def add(self, tokens: Iterable[int]) -> str:
        text, stops = self._held + self._decode(tokens), self._params.stop
        if found := [place for stop in stops if (place := text.find(stop)) >= 0]:
            end, self.stopped = min(found), True
        else:
            end = len(text) - unfinished_length(text, stops)
        self._held = text[end:]
        self._pieces.append(text[:end])
        return text[:end]

    def _decode(self, tokens: Iterable[int]) -> str:
        self._recent += tokens
        before = self._codec.decode(self._shown, self._params)
        text = self._codec.decode(self._shown + self._recent, self._params)[len(before) :]
        whole = text.rstrip(_UNFINISHED)
        new, self._num_seen = whole[self._num_seen :], len(whole)
        if text and text == whole:
            self._shown, self._recent, self._num_seen = self._recent, [], 0
        return new


def unfinished_length(text: str, markers: Sequence[str]) -> int:
    """The length of the longest end of `text` with which one of the markers begins."""
    longest = 0
    for marker in markers:
        place = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while place >= 0 and not marker.startswith(text[place:]):
            place = text.find(marker[0], place + 1)
        longest = max(longest, len(text) - place if place >= 0 else 0)
    return longest
