"""Tool calls: the grammar that forces them, and the ways in which models write them.

Granite     <|tool_call|>[{"name": "f", "arguments": {"x": 1}}]
Qwen3       <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>
Qwen3.5     <tool_call><function=f><parameter=x>1</parameter></function></tool_call>
forced      [{"name": "f", "arguments": {"x": 1}}]
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from crossrank.engine.grammar import json_rule
from crossrank.engine.params import schema_text
from crossrank.server.protocol import Function

TAGS = "<|tool_call|>", "<tool_call>"
BARE = '[{"name":'  # counts only at the start of an answer

_TAG = re.compile("|".join(map(re.escape, TAGS)))
_SPACE, _CLOSING = re.compile(r"\s*"), re.compile(r"\s*(?:</tool_call>)?")
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*?)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


class Call(NamedTuple):
    name: str
    arguments: str  # JSON


def call_rules(functions: Sequence[Function], several: bool) -> str:
    """Lark rules, of which `calls` is the first. Each schema is a rule of its own, so its `$ref`s keep their root."""
    schema_text({function.name: function.parameters for function in functions})  # the limit is for all together
    heads = [json.dumps(f'{{"name": "{function.name}", "arguments": ') for function in functions]
    return "\n".join(
        [
            'calls: "[" call (", " call)* "]"' if several else 'calls: "[" call "]"',
            "call: " + " | ".join(f'{head} arguments{n} "}}"' for n, head in enumerate(heads)),
            *(f"arguments{n}: {json_rule({'type': 'object'} | each.parameters)}" for n, each in enumerate(functions)),
        ]
    )


def read_calls(text: str, functions: Mapping[str, Function]) -> tuple[list[Call], str]:
    """The calls in a text that begins with one, and the rest of it. What isn't a call of these functions stays text."""
    calls, rest, place = [], [], 0
    while True:
        tag = _TAG.match(text, place)
        try:
            found, end = _read(text, _end_of(_SPACE, text, tag.end() if tag else place), functions)
            calls += found
            end = _end_of(_CLOSING, text, end)
        except (ValueError, RecursionError):
            end = place
        following = _TAG.search(text, max(end, place + 1))
        place = following.start() if following else len(text)
        rest.append(text[end:place])
        if not following:
            return calls, "".join(rest).strip() if calls else text


def _read(text: str, start: int, functions: Mapping[str, Function]) -> tuple[list[Call], int]:
    if (tags := _FUNCTION.match(text, start)) and tags[1] in functions:
        schemas = functions[tags[1]].parameters.get("properties")
        value: Any = {"name": tags[1], "arguments": {}}
        for name, written in _PARAMETER.findall(tags[2]):
            value["arguments"][name] = _typed(written, schemas.get(name) if isinstance(schemas, dict) else None)
        end = tags.end()
    else:
        value, end = json.JSONDecoder().raw_decode(text, start)
    calls = []
    for each in value if isinstance(value, list) and value else [value]:
        match each:
            case {"name": str(name), "arguments": dict(arguments)} if name in functions:
                calls.append(Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)))
            case _:
                raise ValueError("not a call")
    return calls, end


def _typed(written: str, schema: Any) -> Any:
    """Tags hold a string as it is, and other values as JSON, or as Python prints them."""
    options = [schema, *schema.get("anyOf", ())] if isinstance(schema, dict) else []
    if any(isinstance(each, dict) and "string" in str(each.get("type")) for each in options):
        return written
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(written, written))
    except ValueError:
        return written


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    return found.end() if (found := pattern.match(text, start)) else start
