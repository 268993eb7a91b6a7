"""Chats as clients send them, put in the form that chat templates expect."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# About a million tokens. Tokenising more would take many seconds, only to find that it doesn't fit.
MAX_PROMPT_CHARACTERS = 4 << 20

# The names that transformers takes for itself, and doesn't hand to the template.
_RESERVED = {"messages", "conversation", "conversations", "tools", "chat_template", "tokenize", "tokenizer_kwargs"}
_RESERVED |= {"padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"}


class ChatOptions(NamedTuple):
    tools: Sequence[Mapping[str, Any]] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None

    def check(self) -> None:
        tools, variables = self
        if tools is not None and not (_is_list(tools) and all(isinstance(tool, Mapping) for tool in tools)):
            raise ValueError("tools must be a list of objects, each the description of a function")
        if variables is not None and not (isinstance(variables, Mapping) and all(type(k) is str for k in variables)):
            raise ValueError("chat_template_kwargs must map names to values")
        if reserved := _RESERVED.intersection(variables or ()):
            raise ValueError(f"chat_template_kwargs can't set {min(reserved)!r}")


def plain_messages(messages: Sequence[Any]) -> list[dict[str, Any]]:
    """Checked copies, in which each content is one string, and a tool call's arguments are an object."""
    plain, length = [], 0
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str):
            raise ValueError(f'message {number} needs a "role" and a "content"')
        # Templates write a role they don't know into the prompt as it is, and the model then answers badly.
        if not re.fullmatch(r"[a-z_]+", role):
            raise ValueError(f'message {number} has the role {role[:40]!r}; write it in lower case, like "user"')
        fields = {name: value for name, value in message.items() if value is not None}
        if calls := fields.pop("tool_calls", None):
            fields["tool_calls"] = _plain_calls(calls, number)
        has_other_parts = role == "assistant" and fields.keys() & {"tool_calls", "reasoning_content", "reasoning"}
        fields["content"] = _text(fields.get("content", "" if has_other_parts else None), number)
        if (length := length + len(role) + len(fields["content"])) > MAX_PROMPT_CHARACTERS:
            raise ValueError(f"{number:,} of the messages pass the limit of {MAX_PROMPT_CHARACTERS:,} characters")
        plain.append(fields)
    return plain


def fit_to_template(messages: list[dict[str, Any]], template: str) -> None:
    """Rewrite what this template would drop or garble."""
    for message in messages:
        if message["role"] == "developer" and "developer" not in template:
            message["role"] = "system"
        if "tool_calls" in message and not re.search(r"[.'\"]tool_calls\b", template):
            # As Granite writes them itself.
            marker = "<|tool_call|>" if "<|tool_call|>" in template else ""
            calls = [{key: call["function"][key] for key in ("name", "arguments")} for call in message["tool_calls"]]
            message["content"] += marker + json.dumps(calls, ensure_ascii=False)


def _text(content: object, number: int) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise ValueError(f'message {number} needs a "content": a string, or a list of text parts')
    for part in content:
        if not (isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise ValueError(f'message {number} has a part that isn\'t {{"type": "text", "text": ...}}')
    return "\n".join(part["text"] for part in content)


def _plain_calls(calls: Any, number: int) -> list[dict[str, Any]]:
    plain = []
    for call in calls if _is_list(calls) else [{}]:
        match call:
            case {"function": {"name": str(), **rest} as function}:
                arguments = rest.get("arguments") or {}
            case _:
                raise ValueError(f'message {number} has a tool call without a "function" that has a "name"')
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, Mapping):
            raise ValueError(f"message {number} has a tool call whose arguments aren't a JSON object")
        plain.append({**call, "function": {**function, "arguments": arguments}})
    return plain


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)
