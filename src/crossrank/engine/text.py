"""Between prompts and token ids. Only the calling process does this, so ranks never import transformers."""

import functools
import itertools
import operator
import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set, Sized
from pathlib import Path
from typing import Any

from torch import Tensor

from crossrank.checks import check_memory
from crossrank.errors import require_extra

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

# About a million tokens. Tokenising more would take many seconds, only to find that it doesn't fit.
MAX_PROMPT_CHARACTERS = 4 << 20

_TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "vocab.json"


class Codec:
    def __init__(self, folder: Path, vocab_size: int, context: int) -> None:
        self.context = context
        self._folder, self._vocab_size = folder, vocab_size
        self.has_tokenizer = any((folder / name).exists() for name in _TOKENIZER_FILES)

    def encode(self, prompt: Prompt, *, raw: bool = False) -> list[int]:
        """A text becomes a user's turn in the model's chat template, unless it is `raw` or there is no template."""
        if isinstance(prompt, str):
            ids = self._encode_text(prompt, raw)
        elif isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            ids = self._encode_chat(prompt)
        else:
            ids = _integers(prompt, self.context)
        if not ids:
            raise ValueError("the prompt is empty")
        _check_fits(len(ids), self.context)
        for token in min(ids), max(ids):
            if not 0 <= token < self._vocab_size:
                raise ValueError(f"token id {token} is outside the vocabulary of {self._vocab_size:,}")
        return ids

    @property
    def eos_ids(self) -> list[int]:
        known = self.has_tokenizer and self._tokenizer.eos_token_id is not None
        return [self._tokenizer.eos_token_id] if known else []

    def decode(self, ids: Sequence[int]) -> str:
        if not self.has_tokenizer:
            return ""
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    @property
    def _tokenizer(self) -> Any:
        if not self.has_tokenizer:
            raise ValueError(f"{self._folder} has no tokenizer, so prompts must be lists of token ids")
        return _load_tokenizer(self._folder)

    def _encode_text(self, text: str, raw: bool) -> list[int]:
        if not text:
            return []
        if self._tokenizer.chat_template and not raw:
            return self._encode_chat([{"role": "user", "content": text}])
        # A text that a chat template has rendered already begins with the token that the tokenizer adds.
        ids, first = self._tokenize(text, add_special_tokens=True), self._tokenizer.bos_token_id
        is_doubled = ids[:2] == [first, first] and self._tokenizer.encode("")[:1] == [first]
        return ids[1:] if is_doubled else ids

    def _encode_chat(self, messages: Sequence[Any]) -> list[int]:
        check_messages(messages)
        if not self._tokenizer.chat_template:
            raise ValueError(f"{self._folder} has no chat template, so it can't take messages")
        refusal = require_extra("jinja2", "models").TemplateError
        try:
            text = self._tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)
        except (refusal, TypeError) as error:
            raise ValueError(f"the model's chat template refused the messages: {error}") from None
        return self._tokenize(text, add_special_tokens=False)

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            check_length(text).encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt isn't valid Unicode: it holds {text[error.start]!r}") from None
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)


class TextStreams:
    """Decodes growing sequences piece by piece, holding back the bytes of an unfinished character."""

    def __init__(self, codec: Codec, stop_ids: Collection[int], on_text: Callable[[int, str], object]) -> None:
        self._codec, self._stop_ids, self._on_text = codec, stop_ids, on_text
        self._shown: dict[int, list[int]] = {}  # the last piece's ids: a word's leading space may depend on them
        self._held: dict[int, list[int]] = {}

    def push(self, tokens: Iterable[tuple[int, int]]) -> None:
        for index, token in tokens:
            if token not in self._stop_ids:
                self._held.setdefault(index, []).append(token)
                if (piece := self._piece(index)) and not piece.endswith("\N{REPLACEMENT CHARACTER}"):
                    self._shown[index] = self._held.pop(index)
                    self._on_text(index, piece)

    def finish(self, index: int) -> None:
        if piece := self._piece(index):
            self._on_text(index, piece)
        self._shown.pop(index, None)
        self._held.pop(index, None)

    def _piece(self, index: int) -> str:
        shown = self._shown.get(index, [])
        return self._codec.decode(shown + self._held.get(index, []))[len(self._codec.decode(shown)) :]


def check_length(text: str) -> str:
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise ValueError(f"the prompt has {len(text):,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}")
    return text


def check_messages(messages: Sequence[Any]) -> None:
    length = 0
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not all(isinstance(message.get(k), str) for k in ("role", "content")):
            raise ValueError(f'message {number} needs a "role" and a "content", both strings')
        # Templates write a role they don't know into the prompt as it is, and the model then answers badly.
        if not re.fullmatch(r"[a-z_]+", message["role"]):
            raise ValueError(f'message {number} has the role {message["role"]!r}; write it in lower case, like "user"')
        if (length := length + len(message["role"]) + len(message["content"])) > MAX_PROMPT_CHARACTERS:
            raise ValueError(f"{number:,} of the messages pass the limit of {MAX_PROMPT_CHARACTERS:,} characters")


def _check_fits(num_tokens: int, context: int) -> None:
    if num_tokens > context:
        raise ValueError(f"the prompt has {num_tokens:,} tokens, and the context holds {context:,}")


def _integers(prompt: Any, context: int) -> list[int]:
    """No more of them are read than could fit."""
    if isinstance(prompt, Tensor):
        check_memory("the prompt", prompt)
    try:
        if isinstance(prompt, bytes | bytearray | Mapping | Set):
            raise TypeError
        if isinstance(prompt, Sized):
            _check_fits(len(prompt), context)
        ids = [operator.index(token) for token in itertools.islice(prompt, context + 1)]
    except TypeError:
        shown = reprlib.repr(prompt)
        raise TypeError(f"a prompt is a text, a list of token ids or a list of messages, not {shown}") from None
    except OverflowError:
        ids = [0] * (context + 1)
    if len(ids) > context:
        raise ValueError(f"the prompt has more tokens than the context's {context:,}")
    return ids


@functools.lru_cache(maxsize=1)
def _load_tokenizer(folder: Path) -> Any:
    tokenizers = require_extra("transformers", "models").AutoTokenizer
    try:
        return tokenizers.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises a bare Exception for a damaged file
        raise ValueError(f"the tokenizer in {folder} can't be read: {' '.join(str(error).split())}") from error
