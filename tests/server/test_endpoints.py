"""The openai package against a tiny random model, whose tokens and log-probabilities transformers knows."""

import http.client
import json
import socket
from urllib.parse import urlsplit

import pytest
from support.checkpoints import tiny_chat_model
from support.serving import await_metric, client_of, metrics, served

import crossrank as cr
from crossrank.cli import main

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # what openai says of /v1/completions

HI = [{"role": "user", "content": "Hi"}]
ENDLESS = {"model": "tiny", "prompt": [5], "max_tokens": 10**6, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def model():
    return tiny_chat_model(16384)


@pytest.fixture(scope="module")
def llm(model):
    with cr.LLM(model.folder, ranks=1, device="cpu", max_batch=4, prefix_cache=True) as llm:
        yield llm


@pytest.fixture(scope="module")
def url(llm):
    with served(llm, max_body_bytes=1 << 20, max_queue=4) as url:
        yield url


@pytest.fixture(scope="module")
def client(url):
    with client_of(url) as client:
        yield client


def letters(model, alphabet="abcdef"):
    return {"logit_bias": {str(token): 100 for token in model.tokenizer.encode(alphabet)}, "seed": 0, "model": "tiny"}


def request(url, method, path, body=None, **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)
    connection.request(method, path, body, headers)
    with connection.getresponse() as response:
        return response.status, json.load(response)


def test_models_and_health(client, url):
    assert [(each.id, each.max_model_len) for each in client.models.list()] == [("tiny", 16384)]
    assert client.models.retrieve("tiny").id == "tiny" and request(url, "GET", "/health") == (200, {"status": "ok"})


def test_a_chat_whole_and_streamed(model, client):
    ids = model.tokenizer.encode("<user>Hi<assistant>")
    tokens = model.greedy(ids, 12)
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    options = {"model": "tiny", "messages": messages, "temperature": 0, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**options, max_tokens=12)
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (model.tokenizer.decode(tokens), "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (19, 12, 31)
    expected = model.logits(ids + tokens)[18:-1].log_softmax(1).topk(2).values
    for entry, values in zip(choice.logprobs.content, expected.tolist(), strict=True):
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(values, abs=1e-3)
        assert (entry.token, entry.logprob) == (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob)
    assert bytes(b for e in choice.logprobs.content for b in e.bytes).decode(errors="replace") == choice.message.content

    options |= {"max_completion_tokens": 12, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**options)
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(each.delta.content or "" for each in choices) == choice.message.content
    assert [entry for each in choices if each.logprobs for entry in each.logprobs.content] == choice.logprobs.content
    assert [each.finish_reason for each in choices] == [None] * (len(choices) - 1) + ["length"]
    assert (choices[0].delta.role, last.choices, last.usage) == ("assistant", [], whole.usage)


def test_several_samples_of_several_prompts(model, client):
    options = {"prompt": ["ab", "c"], "n": 3, "max_tokens": 20, **letters(model)}
    whole, streamed = client.completions.create(**options), [""] * 6
    for chunk in client.completions.create(**options, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert [choice.text for choice in whole.choices] == streamed and len(set(streamed[:3])) == 3
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (3, 120)
    chat = client.chat.completions.create(messages=HI, n=2, max_tokens=20, **letters(model))
    assert len({choice.message.content for choice in chat.choices}) == 2


def test_stop(model, client):
    text = client.completions.create(prompt="a", max_tokens=40, **letters(model)).choices[0].text
    options = {"prompt": "a", "max_tokens": 9999, "stop": ["zz", text[20:24]], **letters(model)}
    (choice,), chunks = (
        client.completions.create(**options).choices,
        [*client.completions.create(**options, stream=True)],
    )
    assert choice.text == "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(text[20:24])]
    assert choice.finish_reason == chunks[-1].choices[0].finish_reason == "stop"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_a_prompt_of_token_ids(model, client, max_tokens, stream):
    ids = model.tokenizer.encode("hé, you")
    tokens = ids + model.greedy(ids, max_tokens)
    options = {"model": "tiny", "prompt": [ids], "temperature": 0, "max_tokens": max_tokens, "stream": stream}
    answer = client.completions.create(**options, echo=True, logprobs=1)
    choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    found = {name: [x for each in choices for x in getattr(each.logprobs, name)] for name in dict(choices[0].logprobs)}
    rows = model.logits(tokens).log_softmax(1)[:-1]
    assert "".join(choice.text for choice in choices) == "hé, you" + model.tokenizer.decode(tokens[8:])
    assert found["tokens"][:4] == ["h", "bytes:\\xc3", "bytes:\\xa9", ","] and found["text_offset"][:4] == [0, 1, 1, 2]
    assert found["token_logprobs"][0] is found["top_logprobs"][0] is None
    assert found["token_logprobs"][1:] == pytest.approx(rows[range(len(rows)), tokens[1:]].tolist(), abs=1e-3)
    assert [max(top.values()) for top in found["top_logprobs"][1:]] == pytest.approx(rows.amax(1).tolist(), abs=1e-3)


def test_a_second_turn_is_cached_and_counted(client, url):
    messages, before = [{"role": "user", "content": "x" * 150}], metrics(url)
    first = client.chat.completions.create(model="tiny", messages=messages, max_tokens=2, temperature=0)
    messages += [first.choices[0].message, *HI]
    second = client.chat.completions.create(model="tiny", messages=messages, max_tokens=2, temperature=0)
    assert [each.usage.prompt_tokens_details.cached_tokens for each in (first, second)] == [0, 128]
    names = "cached_tokens_total", "generated_tokens_total", "time_to_first_token_seconds_count"
    assert [metrics(url)[name] - before[name] for name in names] == [128, 4, 2]


def test_response_formats(model, client):
    import pydantic

    class Point(pydantic.BaseModel):
        x: int = pydantic.Field(ge=0, le=99)
        seen: bool

    parsed = client.chat.completions.parse(model="tiny", messages=HI, response_format=Point, n=3, seed=0)
    assert all(isinstance(choice.message.parsed, Point) for choice in parsed.choices)
    anything = {"response_format": {"type": "json_object"}, **letters(model, '}"')}
    assert isinstance(
        json.loads(client.chat.completions.create(messages=HI, **anything).choices[0].message.content), dict
    )


def chain(length):
    links = {str(n): {"items": {"$ref": f"#/$defs/{(n + 1) % length}"}} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links}


def test_the_deepest_schema_that_is_allowed(client):
    assert client.chat.completions.create(model="tiny", messages=HI, max_tokens=2, **schema_format(chain(255))).choices


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({"temperature": -1}, 400, "temperature must be 0 or more"),
        ({"temperature": "1"}, 400, "temperature: Input should be a valid number"),
        ({"messages": [{"role": "user", "content": "a" * 20_000}]}, 400, "the context holds 16,384"),
        ({"messages": [{"role": "user", "content": "a" * (1 << 20)}]}, 413, "limit of 1,048,576 bytes"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "a part that isn't"),
        ({"messages": [{"role": "user", "content": None}]}, 400, "message 1 needs"),
        ({"messages": []}, 400, "messages: List should have at least 1"),
        ({"model": "other"}, 404, "'other' isn't here"),
        ({"n": 9}, 400, "9 sequences, and the limit is 8"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"logit_bias": {"999": 1}}, 400, "outside the vocabulary"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        ({"tool_choice": "required"}, 400, "needs tools"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "no place for tools"),
        (schema_format({"title": "a" * 70_000}), 400, "the limit is 65,536"),
        (schema_format(chain(1500)), 400, "3,002 JSON objects, and the limit is 512"),
        (schema_format({"$ref": "#/$defs/absent"}), 400, "the schema can't be used"),
        ({"prompt": [[1], []]}, 400, "the prompt is empty"),
        ({"prompt": [1, "a"]}, 400, "prompt must be"),
        ({"prompt": "a", "suffix": "b"}, 400, "suffix"),
    ],
)
def test_errors_have_openais_shape(client, options, status, message):
    create, fields = (
        (client.completions.create, {}) if "prompt" in options else (client.chat.completions.create, {"messages": HI})
    )
    with pytest.raises(openai.APIStatusError) as caught:
        create(**{"model": "tiny", **fields, **options})
    assert (caught.value.status_code, caught.value.type) == (status, "invalid_request_error")
    assert message in caught.value.body["message"]
    assert (caught.value.code == "context_length_exceeded") == ("context" in message)


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        *(
            ("POST", "/v1/completions", body, 400)
            for body in (b"", b"[1]", b"\xff", b"[" * 9999, b'{"prompt": "\\ud800"}')
        ),
        ("POST", "/v1/completions", b'{"prompt": "a", "temperature": NaN}', 400),
        ("GET", "/v1/completions", None, 405),
        ("GET", "/v1/%0d%0a<b>", None, 404),
    ],
    ids=range(8),
)
def test_what_isnt_a_request(url, method, path, body, status):
    actual, answer = request(url, method, path, body)
    assert actual == status and answer["error"].keys() == {"message", "type", "param", "code"}


def test_a_body_past_the_limit_is_refused_unread(url):
    assert request(url, "POST", "/v1/completions", **{"Content-Length": str(1 << 40)})[0] == 413
    assert request(url, "POST", "/v1/completions", iter([b" " * (1 << 19)] * 3))[0] == 413


def test_fields_without_effect_are_named(client):
    extra = {"store": True, "a\r\nSet-Cookie: b": 1, "nothing": None}
    answer = client.completions.with_raw_response.create(model="tiny", prompt="a", max_tokens=1, extra_body=extra)
    assert answer.headers["X-Ignored-Fields"] == "store, a%0D%0ASet-Cookie%3A%20b"


def test_the_api_key(llm):
    with served(llm, api_key="secret") as url:
        assert client_of(url, "secret").completions.create(model="tiny", prompt="a", max_tokens=1).choices
        for call in lambda c: c.models.list(), lambda c: c.completions.create(model="tiny", prompt="a"):
            with pytest.raises(openai.AuthenticationError):
                call(client_of(url, "secre"))
        assert request(url, "GET", "/v1/models", Authorization="Bearer é")[0] == 401
        assert request(url, "GET", "/health")[0] == 200


def test_a_full_queue_refuses_and_leaving_cancels(client, url):
    before = metrics(url).get("requests_total cancelled", 0)
    with client.completions.create(**ENDLESS, n=8, stream=True):
        await_metric(url, "requests_waiting", 4)
        with pytest.raises(openai.RateLimitError, match="the queue is full"):
            client.completions.create(model="tiny", prompt="a")
    await_metric(url, "requests_total cancelled", before + 8)
    with pytest.raises(openai.APITimeoutError):
        client.completions.create(**ENDLESS, timeout=0.2)
    await_metric(url, "requests_total cancelled", before + 9)
    await_metric(url, "cache_pages_used", 0)


@pytest.mark.slow
def test_a_client_that_doesnt_read_holds_up_nobody(model, client, url):
    before = metrics(url)["generated_tokens_total"]
    body = {"messages": HI, "max_tokens": 1500, "ignore_eos": True, "logprobs": True, "top_logprobs": 20, "n": 3}
    slow = http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)
    slow.connect()
    slow.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    slow.request("POST", "/v1/chat/completions", json.dumps(body | {"stream": True}))
    await_metric(url, "requests_running", 3)
    await_metric(url, "requests_running", 0)
    assert metrics(url)["generated_tokens_total"] == before  # its answer is stuck on the way
    answer = client.completions.create(model="tiny", prompt=[5], max_tokens=4, temperature=0)
    assert answer.choices[0].text == model.tokenizer.decode(model.greedy([5], 4))
    events = [json.loads(line[6:]) for line in slow.getresponse() if line.startswith(b"data: {")]
    assert sum(len((event["choices"][0]["logprobs"] or {"content": ()})["content"]) for event in events) == 4500


@pytest.mark.parametrize("words", [[], ["--chat", "--rate", "100"]])
def test_the_benchmark(url, capsys, words):
    pytest.importorskip("aiohttp")
    start = ["bench", "serve", "--url", url.removesuffix("v1"), "--prompt-words", "3", "--max-tokens", "9", *words]
    assert main([*start, "--num-requests", "10", "--concurrency", "4", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert (figures["completed"], figures["failed"], figures["output_tokens"]) == (10, 0, 90)
    assert all(
        0 < times["median"] <= times["max"] < 1000 * figures["seconds"] for times in figures["milliseconds"].values()
    )
    assert main([*start, "--num-requests", "2"]) == 0 and "time to first token" in capsys.readouterr().out
    assert main([*start, "--model", "other"]) == 1 and "status 404" in capsys.readouterr().err
