"""Between prompts and token ids. Only the calling process does this, so ranks never import transformers."""

import functools
import itertools
import operator
import reprlib
from collections.abc import Mapping, Sequence, Set, Sized
from pathlib import Path
from typing import Any

from torch import Tensor

from crossrank.checks import check_memory
from crossrank.engine.chat import MAX_PROMPT_CHARACTERS, ChatOptions, fit_to_template, plain_messages
from crossrank.engine.params import SamplingParams
from crossrank.errors import require_extra

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

_TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "vocab.json"


class PromptTooLong(ValueError):
    """For the context."""


class Codec:
    def __init__(self, folder: Path, vocab_size: int, context: int) -> None:
        self.context = context
        self._folder, self.vocab_size = folder, vocab_size
        self.has_tokenizer = any((folder / name).exists() for name in _TOKENIZER_FILES)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tokenizer"}

    def encode(self, prompt: Prompt, *, raw: bool = False, chat: ChatOptions | None = None) -> list[int]:
        """A text becomes a user's turn in the model's chat template, unless it is `raw` or there is no template."""
        (chat := chat or ChatOptions()).check()
        if isinstance(prompt, str) and prompt and not raw and self._tokenizer.chat_template:
            prompt = [{"role": "user", "content": check_length(prompt)}]
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            ids = self._encode_chat(prompt, chat)
        elif any(chat):
            raise ValueError("tools and chat_template_kwargs are for the chat template, which this prompt doesn't use")
        elif isinstance(prompt, str):
            ids = self._encode_text(prompt)
        else:
            ids = _integers(prompt, self.context)
        if not ids:
            raise ValueError("the prompt is empty")
        _check_fits(len(ids), self.context)
        self._check_known(ids, "token id")
        return ids

    def check_settings(self, params: SamplingParams) -> None:
        self._check_known(params.stop_token_ids, "the stop token")
        self._check_known(list(params.logit_bias or ()), "logit_bias's token")
        if max(params.logprobs or 0, params.prompt_logprobs or 0) > self.vocab_size:
            raise ValueError(f"more log-probabilities are asked for than the vocabulary's {self.vocab_size} tokens")
        if params.stop and not self.has_tokenizer:
            raise ValueError(f"{self._folder} has no tokenizer, so stop strings can't be found; use stop_token_ids")

    def chat_template(self, tools: Sequence[Any] | None = None) -> str:
        if not self._tokenizer.chat_template:
            raise ValueError(f"{self._folder} has no chat template, so it can't take messages")
        return self._tokenizer.get_chat_template(None, tools)

    def unused_variables(self, chat: ChatOptions) -> list[str]:
        """Those of `chat_template_kwargs` that the template never names."""
        names = [name for name in chat.chat_template_kwargs or () if name != "continue_final_message"]
        return [name for name in names if name not in self.chat_template(chat.tools)]

    @property
    def eos_ids(self) -> list[int]:
        known = self.has_tokenizer and self._tokenizer.eos_token_id is not None
        return [self._tokenizer.eos_token_id] if known else []

    def decode(self, ids: Sequence[int], params: SamplingParams | None = None) -> str:
        """With the special tokens, unless `params` skip them."""
        if not self.has_tokenizer or not ids:
            return ""
        skips = params is not None and params.skip_special_tokens
        return self._tokenizer.decode(ids, skip_special_tokens=skips, clean_up_tokenization_spaces=False)

    def spelling(self, token: int) -> str | None:
        """As the tokenizer's vocabulary writes it."""
        return self._tokenizer.convert_ids_to_tokens(token) if self.has_tokenizer else None

    def _check_known(self, tokens: Sequence[int], name: str) -> None:
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self.vocab_size:
                raise ValueError(f"{name} {token} is outside the vocabulary of {self.vocab_size:,}")

    @functools.cached_property
    def _tokenizer(self) -> Any:
        if not self.has_tokenizer:
            raise ValueError(f"{self._folder} has no tokenizer, so prompts must be lists of token ids")
        return _load_tokenizer(self._folder)

    def _encode_text(self, text: str) -> list[int]:
        if not text:
            return []
        # A text that a chat template has rendered already begins with the token that the tokenizer adds.
        ids, first = self.tokenize(text, add_special_tokens=True), self._tokenizer.bos_token_id
        is_doubled = ids[:2] == [first, first] and self._tokenizer.encode("")[:1] == [first]
        return ids[1:] if is_doubled else ids

    def _encode_chat(self, messages: Sequence[Any], chat: ChatOptions) -> list[int]:
        messages, tools = plain_messages(messages), [dict(tool) for tool in chat.tools or ()] or None
        fit_to_template(messages, template := self.chat_template(tools))
        if tools and "tools" not in template:
            raise ValueError("the model's chat template has no place for tools")
        variables = {"add_generation_prompt": True, **(chat.chat_template_kwargs or {})}
        refusal = require_extra("jinja2", "models").TemplateError
        try:
            text = self._tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **variables)
        except (refusal, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise ValueError(f"the model's chat template refused the messages: {error}") from None
        return self.tokenize(text)

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[int]:
        try:
            check_length(text).encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt isn't valid Unicode: it holds {text[error.start]!r}") from None
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)


def check_length(text: str) -> str:
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise ValueError(f"the prompt has {len(text):,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}")
    return text


def _check_fits(num_tokens: int, context: int) -> None:
    if num_tokens > context:
        raise PromptTooLong(f"the prompt has {num_tokens:,} tokens, and the context holds {context:,}")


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
        raise PromptTooLong(f"the prompt has more tokens than the context's {context:,}")
    return ids


@functools.lru_cache(maxsize=1)
def _load_tokenizer(folder: Path) -> Any:
    tokenizers = require_extra("transformers", "models").AutoTokenizer
    try:
        return tokenizers.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises a bare Exception for a damaged file
        raise ValueError(f"the tokenizer in {folder} can't be read: {' '.join(str(error).split())}") from error
