"""Reads a file of prompts: plain text with a prompt a line, or JSON Lines with "prompt" or "messages"."""

import codecs
import dataclasses
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from crossrank.engine.chat import MAX_PROMPT_CHARACTERS, ChatOptions, plain_messages
from crossrank.engine.params import SamplingParams
from crossrank.engine.text import check_length

MAX_FILE_BYTES = 1 << 30

_PARAMS = [field.name for field in dataclasses.fields(SamplingParams)]
_KEYS = dict.fromkeys(["id", "prompt", "messages", "raw", *ChatOptions._fields, "max_tokens", *_PARAMS])
_MOST_UNKNOWN_KEYS = 10
_DEFAULTS = SamplingParams()

# JSON may spell one character in six.
_MAX_LINE_CHARACTERS = 6 * MAX_PROMPT_CHARACTERS
_PADDING = " \t\n\x1a\ufeff"  # joined files have byte-order marks inside, and DOS tools end a file with Ctrl-Z
_UNREADABLE = "\udcff"
_NOT_TEXT = re.compile(f"[{_UNREADABLE}\0\u0a00]")  # the last is a line end in UTF-16, read with the wrong byte order
_JSON_RECORD = re.compile(r'\[?\s*\{.*"(prompt|messages)"\s*:')

codecs.register_error("crossrank-mark", lambda error: (_UNREADABLE, getattr(error, "end", 0)))


class PromptFile:
    """Every line is checked at once. Records then come from a private copy, any number of times, in fixed memory."""

    def __init__(self, path: str) -> None:
        self.name = "standard input" if path == "-" else path
        self.unknown_keys: dict[str, int] = {}  # the first few, each with its first line
        self._copy = tempfile.TemporaryFile()
        try:
            with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
                self._fill(file)
            self._encoding = json.detect_encoding(os.pread(self._copy.fileno(), 4, 0))
            self._is_json = path.lower().endswith((".jsonl", ".ndjson", ".json")) or self._starts_with_a_record()
            self.count = sum(1 for _ in self.records())
            if not self.count:
                raise ValueError(f"{self.name} holds no prompts")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._copy.close()

    def records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each line's number and its record, which has "prompt" or "messages", and any "id" and settings."""
        for number, line in self._lines():
            try:
                record, unknown = _parse_record(line) if self._is_json else ({"prompt": check_length(line)}, [])
            except (TypeError, ValueError) as error:
                raise self.error(number, error) from None
            self.note_unknown(unknown, number)
            yield number, record

    def note_unknown(self, keys: list[str], number: int) -> None:
        for key in keys:
            if len(self.unknown_keys) < _MOST_UNKNOWN_KEYS:
                self.unknown_keys.setdefault(key, number)

    def error(self, number: int, reason: object) -> ValueError:
        return ValueError(f"{self.name}, line {number}: {reason}")

    def _fill(self, file: IO[bytes]) -> None:
        size = os.fstat(file.fileno()).st_size
        while size <= MAX_FILE_BYTES and (block := file.read(1 << 20)):
            self._copy.write(block)
            size = max(size, self._copy.tell())
        if size > MAX_FILE_BYTES:
            raise ValueError(f"{self.name} is larger than the limit of {MAX_FILE_BYTES >> 20:,} MiB; split it")
        self._copy.flush()

    def _starts_with_a_record(self) -> bool:
        _, line = next(self._lines(), (0, ""))
        return bool(_JSON_RECORD.match(line))

    def _lines(self) -> Iterator[tuple[int, str]]:
        # Opening the copy afresh gives each reader a position of its own.
        path = f"/proc/self/fd/{self._copy.fileno()}"
        with open(path, encoding=self._encoding, errors="crossrank-mark") as text:
            for number, line in enumerate(iter(lambda: text.readline(_MAX_LINE_CHARACTERS + 1), ""), 1):
                if len(line) > _MAX_LINE_CHARACTERS:
                    raise self.error(number, f"longer than the limit of {MAX_PROMPT_CHARACTERS:,} characters a prompt")
                if _NOT_TEXT.search(line):
                    name = self._encoding.upper().removesuffix("-SIG")
                    raise self.error(number, f"this isn't {name} text; save it as UTF-8, or with a byte-order mark")
                if (line := line.strip(_PADDING)) and not line.isspace():
                    yield number, line


def params_of(record: dict[str, Any], defaults: SamplingParams) -> SamplingParams:
    """The line's own settings over those of the command."""
    own = {name: record[name] for name in _PARAMS if name in record}
    if "max_tokens" in record:  # as OpenAI's interface spells it
        if own.setdefault("max_new_tokens", record["max_tokens"]) != record["max_tokens"]:
            raise ValueError('"max_tokens" and "max_new_tokens" differ')
    if isinstance(biases := own.get("logit_bias"), dict):
        own["logit_bias"] = {int(token) if token.isdecimal() else token: bias for token, bias in biases.items()}
    return dataclasses.replace(defaults, **own) if own else defaults


def chat_options_of(record: dict[str, Any]) -> ChatOptions:
    return ChatOptions(record.get("tools"), record.get("chat_template_kwargs"))


def _parse_record(line: str) -> tuple[dict[str, Any], list[str]]:
    """The record, and the keys that were left out of it."""
    expected = 'each line must be one JSON object with either "prompt" or "messages"'
    try:
        fields = json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(f"invalid JSON at column {error.colno} ({error.msg}); {expected}") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    if not isinstance(fields, dict):
        raise ValueError(expected)
    record = {key: fields[key] for key in _KEYS if fields.get(key) is not None}
    match record:
        case {"prompt": _, "messages": _}:
            raise ValueError(f"{expected}, not both")
        case {"prompt": str(text)} if text:
            check_length(text)
        case {"prompt": [_, *_] as ids} if all(type(token) is int for token in ids):
            pass
        case {"prompt": _}:
            raise ValueError('"prompt" must be a text or a list of token ids, and not empty')
        case {"messages": [_, *_] as messages}:
            plain_messages(messages)
        case {"messages": _}:
            raise ValueError('"messages" must be a list, and not empty')
        case _:
            raise ValueError(expected)
    if not isinstance(record.get("raw", False), bool):
        raise ValueError('"raw" must be true or false')
    params_of(record, _DEFAULTS)
    chat_options_of(record).check()
    return record, [key for key in fields if key not in _KEYS]
