"""/v1/chat/completions"""

import secrets
from typing import Any

from crossrank.engine import SamplingParams
from crossrank.engine.chat import ChatOptions
from crossrank.engine.client import Client
from crossrank.engine.grammar import compile_grammar, json_rule
from crossrank.server import tools
from crossrank.server.answer import END_THINK, THINK, Answer
from crossrank.server.order import Order, Progress, samples
from crossrank.server.protocol import ChatBody, Function, Tool
from crossrank.server.tokens import Spellings


def prepare(body: ChatBody, client: Client, spellings: Spellings) -> Order:
    codec, functions, is_forced = client.codec, _callable(body), body.tool_choice not in ("none", "auto")
    shown = [tool.model_dump(exclude_unset=True) for tool in body.tools] if functions else None
    ids = codec.encode(body.messages, chat=(options := ChatOptions(shown, body.chat_template_kwargs)))
    may_think = END_THINK in codec.chat_template(shown)
    is_thinking = may_think and codec.decode(ids[-16:]).rstrip().endswith(THINK)

    schema, several = body.output_schema(), body.parallel_tool_calls and not isinstance(body.tool_choice, Tool)
    rules = {"value": f"value: {json_rule(schema)}"} if schema is not None and not is_forced else {}
    if is_forced or (rules and functions):
        rules["calls"] = tools.call_rules(list(functions.values()), several)
    grammar = None
    if rules:
        if body.ignore_eos:
            raise ValueError("ignore_eos can't go with a response_format or a forced tool call")
        lark = "\n".join([f"start: {' | '.join(rules)}", *rules.values()])
        grammar = compile_grammar(lark, client.lexicon, tuple(codec.tokenize(END_THINK) if is_thinking else ()))

    if body.top_logprobs and not body.logprobs:
        raise ValueError("top_logprobs needs logprobs to be true")
    markers = [*(tools.TAGS if functions else ()), *((THINK, END_THINK) if may_think else ())]
    are_plain = all(codec.decode(codec.tokenize(marker), SamplingParams()) == marker for marker in markers)
    params = body.params(
        max_new_tokens=body.max_completion_tokens or body.max_tokens or codec.context,
        logprobs=body.top_logprobs if body.logprobs else None,
        skip_special_tokens=body.skip_special_tokens and are_plain,
    )
    jobs = samples(client.make_job(ids, params, grammar=grammar), body.n)
    choices = [_Choice(Answer(may_think, is_thinking, functions), several, spellings) for _ in jobs]
    ignored = body.ignored() + [f"chat_template_kwargs.{name}" for name in codec.unused_variables(options)]
    if "calls" not in rules and any(function.strict for function in functions.values()):
        ignored.append("tools.function.strict")
    if is_forced and schema is not None:
        ignored.append("response_format")
    return Order(body, jobs, choices, "chatcmpl", "chat.completion" + ".chunk" * body.stream, ignored)


def _callable(body: ChatBody) -> dict[str, Function]:
    """The functions that the answer may call."""
    functions = {tool.function.name: tool.function for tool in body.tools}
    if len(functions) < len(body.tools):
        raise ValueError("two of the tools have the same name")
    if isinstance(body.tool_choice, Tool):
        if (name := body.tool_choice.function.name) not in functions:
            raise ValueError(f"tool_choice names {name!r}, which isn't among the tools")
        return {name: functions[name]}
    if body.tool_choice == "required" and not functions:
        raise ValueError('a tool_choice of "required" needs tools')
    return {} if body.tool_choice == "none" else functions


class _Choice:
    def __init__(self, answer: Answer, several_calls: bool, spellings: Spellings) -> None:
        self._answer, self._several_calls, self._spellings = answer, several_calls, spellings
        self._has_begun = False

    def chunks(self, progress: Progress) -> list[dict[str, Any]]:
        delta, others = self._next(progress)
        for index, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = index
        if not self._has_begun:
            self._has_begun, delta = True, {"role": "assistant", "content": ""} | delta
        chunks = [{"delta": delta, **others, "finish_reason": None}] if delta or progress.logprobs else []
        return chunks + [{"delta": {}, **others, "logprobs": None}] * (progress.finish_reason is not None)

    def whole(self, progress: Progress) -> dict[str, Any]:
        message, others = self._next(progress)
        return {"message": {"role": "assistant", "content": None if message else ""} | message, **others}

    def _next(self, progress: Progress) -> tuple[dict[str, Any], dict[str, Any]]:
        reasoning, content, calls = self._answer.add(progress.text, last=progress.finish_reason is not None)
        written = [
            {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": call._asdict()}
            for call in (calls if self._several_calls else calls[:1])
        ]
        # Clients know the reasoning under one name or the other.
        parts = {"content": content, "reasoning_content": reasoning, "reasoning": reasoning, "tool_calls": written}
        return {name: part for name, part in parts.items() if part}, {
            "logprobs": None if progress.logprobs is None else self._spellings.for_chat(progress.logprobs),
            "finish_reason": "tool_calls" if calls and progress.finish_reason == "stop" else progress.finish_reason,
        }
