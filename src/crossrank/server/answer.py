"""Sorts a chat's answer, as it grows, into reasoning, content and tool calls."""

from collections.abc import Mapping
from typing import NamedTuple

from crossrank.engine.transcript import unfinished_length
from crossrank.server import tools
from crossrank.server.protocol import Function

THINK, END_THINK = "<think>", "</think>"


class Parts(NamedTuple):
    reasoning: str
    content: str
    calls: list[tools.Call]


class Answer:
    """The parts are the same however the text is cut into pieces. Calls come whole, with the last piece."""

    def __init__(self, may_think: bool, is_thinking: bool, functions: Mapping[str, Function]) -> None:
        self._phase = "reasoning" if is_thinking else "start" if may_think else "content"
        self._functions, self._held = functions, ""
        self._trims, self._is_empty = is_thinking, True  # whether white space before the phase's text goes; no text yet

    def add(self, piece: str, last: bool) -> Parts:
        self._held += piece
        if self._phase == "start":
            if (text := self._held.lstrip()).startswith(THINK):
                self._phase, self._held, self._trims = "reasoning", text.removeprefix(THINK), True
            elif last or not THINK.startswith(text):
                self._phase = "content"
        reasoning = self._reasoning(last) if self._phase == "reasoning" else ""
        content = self._content(last) if self._phase == "content" else ""
        if self._phase == "calls" and last:
            calls, rest = tools.read_calls(self._held.lstrip(), self._functions)
            rest = self._held if not calls else rest if self._is_empty or not rest else "\n" + rest
            return Parts(reasoning, content + rest, calls)
        return Parts(reasoning, content, [])

    def _reasoning(self, last: bool) -> str:
        text, found = self._take_until((END_THINK,), last)
        if found:
            self._phase, self._held, self._is_empty = "content", self._held.lstrip().removeprefix(END_THINK), True
        return text

    def _content(self, last: bool) -> str:
        if self._functions and self._is_empty:
            if (text := self._held.lstrip()).startswith(tools.BARE):
                self._phase, self._held = "calls", text if self._trims else self._held
                return ""
            if not last and tools.BARE.startswith(text):
                return ""
        text, found = self._take_until(tools.TAGS if self._functions else (), last)
        self._phase = "calls" if found else "content"
        return text

    def _take_until(self, markers: tuple[str, ...], last: bool) -> tuple[str, bool]:
        """The text that certainly comes before any marker and the white space in front of it, and if one has come."""
        text = self._held.lstrip() if self._trims and self._is_empty else self._held
        found = [place for marker in markers if (place := text.find(marker)) >= 0]
        end = len(text)
        if found or (markers and not last):
            end = len(text[: min(found, default=end - unfinished_length(text, markers))].rstrip())
        self._held, self._is_empty = text[end:], self._is_empty and not end
        return text[:end], bool(found)
