"""Tool calls and reasoning, through the openai package, from a model that recites what real ones write."""

import json

import pytest
from support.checkpoints import SCRIPTS, scripted_model
from support.serving import client_of, served

import crossrank as cr

pytest.importorskip("openai")
jsonschema = pytest.importorskip("jsonschema")

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "days": {"$ref": "#/$defs/days"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"days": {"type": "integer", "minimum": 1, "maximum": 7}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "A forecast", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "clock"}},
]
ZURICH = "weather", {"city": "Zürich"}


@pytest.fixture(scope="module")
def client():
    with cr.LLM(scripted_model().folder, 1, "cpu") as llm, served(llm) as url, client_of(url) as client:
        yield client


def ask(client, variables, **options):
    """Reasoning, content, calls and the finish reason, which must be the same in a stream."""
    options = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 200} | options
    options |= {"model": "tiny", "extra_body": {"chat_template_kwargs": variables}}
    (choice,) = client.chat.completions.create(**options).choices
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**options, stream=True)]

    def gathered(parts):
        calls = [call for part in parts for call in part.tool_calls or ()]
        assert len({call.id for call in calls}) == len(calls)
        assert [getattr(call, "index", n) for n, call in enumerate(calls)] == [*range(len(calls))]
        texts = ("".join(getattr(p, name, "") or "" for p in parts) for name in ("reasoning_content", "content"))
        return *texts, [(call.function.name, json.loads(call.function.arguments)) for call in calls]

    assert gathered([choice.message]) == gathered([chunk.delta for chunk in chunks])
    assert choice.finish_reason == chunks[-1].finish_reason
    return *gathered([choice.message]), choice.finish_reason


CASES = {
    "plain": ("", "Sunny and mild.", [], "stop"),
    "thinks": ("Let me see.", "It is 4.", [], "stop"),
    "json": ("", "I will look.", [ZURICH, ("clock", {})], "tool_calls"),
    "list": ("", "", [ZURICH], "tool_calls"),
    "xml": ("", "", [("weather", {"city": "1984", "days": 3})], "tool_calls"),
    "broken": ("", "Write <tool_call> and then {", [], "stop"),
}


@pytest.mark.parametrize("cue", CASES)
def test_each_way_of_answering(client, cue):
    assert ask(client, {"cue": cue}, tools=TOOLS) == CASES[cue]


@pytest.mark.parametrize("cue", CASES)
def test_pieces_of_any_size_give_the_same(cue):
    from crossrank.server.answer import Answer
    from crossrank.server.protocol import Function

    text, functions = "".join(SCRIPTS[cue]), {t["function"]["name"]: Function(**t["function"]) for t in TOOLS}
    for size in range(1, 14):
        answer = Answer(True, False, functions)
        parts = [answer.add(text[n : n + size], False) for n in range(0, len(text), size)] + [answer.add("", True)]
        calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
        assert ("".join(p.reasoning for p in parts), "".join(p.content for p in parts), calls) == CASES[cue][:3]


def test_reasoning_that_the_prompt_has_opened(client):
    opened = {"opening": "<think>"}
    assert ask(client, opened) == CASES["thinks"]
    assert ask(client, opened, max_tokens=1) == ("Let me", "", [], "length")
    shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [4]}}}
    assert ask(client, opened, response_format=shape) == ("Let me see.", "4", [], "stop")


def test_calls_that_arent_allowed(client):
    assert ask(client, {"cue": "xml"}, tools=TOOLS, tool_choice="none")[1:3] == ("".join(SCRIPTS["xml"]), [])
    assert ask(client, {"cue": "xml"}, tools=TOOLS[1:])[1:3] == ("".join(SCRIPTS["xml"]), [])
    assert ask(client, {"cue": "json"}, tools=TOOLS, parallel_tool_calls=False)[2] == [ZURICH]


def test_a_call_is_forced(client):
    closing = {str(scripted_model().tokenizer.encode("]")[0]): 100}
    *texts, calls, reason = ask(client, {}, tools=TOOLS, tool_choice="required", logit_bias=closing)
    assert (texts, reason, len(calls)) == (["", ""], "tool_calls", 1)
    for tool in TOOLS:
        named = {"type": "function", "function": {"name": tool["function"]["name"]}}
        ((name, arguments),) = ask(client, {}, tools=TOOLS, tool_choice=named)[2]
        assert name == tool["function"]["name"]
        jsonschema.validate(arguments, tool["function"].get("parameters", {"maxProperties": 0}))


def test_a_call_and_its_result_go_back_in(client):
    options = {"model": "tiny", "tools": TOOLS, "temperature": 0}
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    first = client.chat.completions.create(
        **options, messages=messages, extra_body={"chat_template_kwargs": {"cue": "list"}}
    )
    assert (message := first.choices[0].message).content is None
    messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "20"}]
    second = client.chat.completions.create(**options, messages=messages)
    prompt = f"<tools>{json.dumps(TOOLS)}<system>Be brief<user>Hi<assistant>"
    prompt += '{"arguments": {"city": "Zürich"}, "name": "weather"}<tool>20<assistant>[plain]'
    assert second.usage.prompt_tokens == len(scripted_model().tokenizer.encode(prompt))
    assert second.choices[0].message.content == "Sunny and mild."
