"""Log-probabilities as OpenAI's two endpoints write them."""

import codecs
import functools
import re
from collections.abc import Sequence
from typing import Any

from crossrank.engine import Logprob
from crossrank.engine.text import Codec

_LEAST = -9999.0  # JSON has no infinity

# A byte-level vocabulary writes a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Spellings:
    """Each token's bytes, and its name: its text, or `bytes:\\xe4\\xb8` for a part of a character."""

    def __init__(self, codec: Codec) -> None:
        self.of = functools.cache(functools.partial(_spell, codec))

    def for_chat(self, entries: Sequence[Logprob]) -> dict[str, Any]:
        def one(token: int, logprob: float) -> dict[str, Any]:
            name, data = self.of(token)
            return {"token": name, "logprob": max(_LEAST, logprob), "bytes": list(data)}

        content = [
            one(entry.token_id, entry.logprob) | {"top_logprobs": [one(*each) for each in entry.top.items()]}
            for entry in entries
        ]
        return {"content": content, "refusal": None}


class CompletionLogprobs:
    """For one choice, whose offsets run on from one call to the next."""

    def __init__(self, spellings: Spellings) -> None:
        self._spell, self._offset = spellings.of, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def next(self, tokens: Sequence[int], entries: Sequence[Logprob | None]) -> dict[str, Any]:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(self._spell(token)[1]))
        return {
            "tokens": [self._spell(token)[0] for token in tokens],
            "token_logprobs": [entry and max(_LEAST, entry.logprob) for entry in entries],
            "top_logprobs": [entry and self._top(entry) for entry in entries],
            "text_offset": offsets,
        }

    def _top(self, entry: Logprob) -> dict[str, float]:
        """With the token itself. Of two that have one name, the likelier stays."""
        top: dict[str, float] = {}
        for token, logprob in *entry.top.items(), (entry.token_id, entry.logprob):
            top.setdefault(self._spell(token)[0], max(_LEAST, logprob))
        return top


def _spell(codec: Codec, token: int) -> tuple[str, bytes]:
    if (spelling := codec.spelling(token)) is None:
        return f"token_id:{token}", b""
    text = codec.decode([token])
    if "\N{REPLACEMENT CHARACTER}" not in text:
        return text, text.encode()
    if re.fullmatch("<0x[0-9A-F]{2}>", spelling):
        data = bytes.fromhex(spelling[3:5])
    else:
        data = bytes(map(_BYTES.__getitem__, spelling)) if _BYTES.keys() >= set(spelling) else text.encode()
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data
