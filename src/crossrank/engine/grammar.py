"""Output constrained to a grammar, through llguidance. The caller checks a grammar, and the ranks follow it."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from crossrank.engine.params import schema_text
from crossrank.engine.request import Grammar
from crossrank.errors import require_extra

# With free white space a small model may write line ends until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance recurses through them, and about 3,000 in a chain of $refs overflow the stack.
MAX_SCHEMA_OBJECTS = 512


class Lexicon(NamedTuple):
    """What it takes to know each token's bytes, without transformers."""

    file: Path
    vocab_size: int
    eos_ids: tuple[int, ...]


def json_rule(schema: Mapping[str, Any]) -> str:
    """An expression of a Lark grammar for the values of this schema."""
    objects: list[None] = []
    json.loads(text := schema_text(schema), object_hook=lambda fields: objects.append(None))
    if len(objects) > MAX_SCHEMA_OBJECTS:
        raise ValueError(f"the schema has {len(objects):,} JSON objects, and the limit is {MAX_SCHEMA_OBJECTS}")
    fields = json.loads(text)
    return f"%json {json.dumps(fields | {'x-guidance': _LAYOUT})}"


def for_schema(schema: Mapping[str, Any], lexicon: Lexicon) -> Grammar:
    return compile_grammar(f"start: {json_rule(schema)}", lexicon)


@functools.lru_cache(maxsize=16)
def compile_grammar(lark: str, lexicon: Lexicon, after: tuple[int, ...] = ()) -> Grammar:
    matcher = _llguidance().LLMatcher
    text = matcher.grammar_from_lark(lark)
    if problem := matcher.validate_grammar(text, _tokenizer(lexicon)):
        raise ValueError(f"the schema can't be used: {problem.splitlines()[0][:500]}")
    return Grammar(text, after)


class Matcher:
    def __init__(self, lexicon: Lexicon, grammar: Grammar, start: int) -> None:
        """`start` is where the output begins among the tokens that `allowed` gets."""
        self._matcher = _llguidance().LLMatcher(_tokenizer(lexicon), grammar.text, log_level=0)
        self._awaited, self._start, self._num_read = list(grammar.after), start, start
        self._num_bytes = -(-lexicon.vocab_size // 8)

    def allowed(self, tokens: list[int]) -> np.ndarray:
        """A bit for each token that may come next. None is set if the grammar has outgrown llguidance's limits."""
        for end in range(self._num_read + 1, len(tokens) + 1):
            if not self._awaited:
                self._matcher.consume_token(tokens[end - 1])
            elif tokens[max(self._start, end - len(self._awaited)) : end] == self._awaited:
                self._awaited = []
        self._num_read = len(tokens)
        if self._awaited:
            return np.full(self._num_bytes, 255, np.uint8)
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)[: self._num_bytes]
        return np.zeros(self._num_bytes, np.uint8) if self._matcher.is_error() else mask


def _llguidance() -> Any:
    return require_extra("llguidance", "models")


@functools.lru_cache(maxsize=2)
def _tokenizer(lexicon: Lexicon) -> Any:
    if not lexicon.file.exists() or not lexicon.eos_ids:
        raise ValueError(f"constrained output needs an end token and {lexicon.file}")
    try:
        text = lexicon.file.read_text(encoding="utf-8")
        return _llguidance().LLTokenizer(text, n_vocab=lexicon.vocab_size, eos_token=list(lexicon.eos_ids))
    except ValueError as error:
        raise ValueError(f"this model's tokenizer can't be used for constrained output: {error}") from None
