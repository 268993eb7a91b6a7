"""/v1/completions"""

from typing import Any

from crossrank.engine.client import Client
from crossrank.server.order import Order, Progress, samples
from crossrank.server.protocol import CompletionBody
from crossrank.server.tokens import CompletionLogprobs, Spellings


def prompts_of(body: CompletionBody) -> list[Any]:
    is_list = isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
    return body.prompt if is_list else [body.prompt]


def prepare(body: CompletionBody, client: Client, spellings: Spellings) -> Order:
    if body.suffix or body.best_of not in (None, body.n):
        raise ValueError("suffix isn't supported" if body.suffix else "a best_of other than n isn't supported")
    params = body.params(
        max_new_tokens=body.max_tokens,
        logprobs=body.logprobs,
        prompt_logprobs=body.logprobs if body.echo else None,
        json_schema=body.output_schema(),
    )
    jobs, choices = [], []
    for prompt in prompts_of(body):
        if not (isinstance(prompt, str) or isinstance(prompt, list) and all(type(token) is int for token in prompt)):
            raise ValueError("prompt must be a text, a list of token ids, or a list of either")
        ids = client.codec.encode(prompt, raw=True)
        echo = None if not body.echo else prompt if isinstance(prompt, str) else client.codec.decode(ids, params)
        jobs += samples(client.make_job(ids, params), body.n)
        choices += [_Choice(ids, echo, spellings) for _ in range(body.n)]
    return Order(body, jobs, choices, "cmpl", "text_completion", body.ignored())


class _Choice:
    def __init__(self, prompt: list[int], echo: str | None, spellings: Spellings) -> None:
        self._prompt, self._echo, self._logprobs = prompt, echo, CompletionLogprobs(spellings)

    def chunks(self, progress: Progress) -> list[dict[str, Any]]:
        return [self.whole(progress)]

    def whole(self, progress: Progress) -> dict[str, Any]:
        echo, self._echo, logprobs = self._echo, None, None
        if progress.logprobs is not None:
            tokens = [*(() if echo is None else self._prompt), *(entry.token_id for entry in progress.logprobs)]
            entries = [*(() if echo is None else progress.prompt_logprobs or ()), *progress.logprobs]
            logprobs = self._logprobs.next(tokens, entries)
        return {"text": (echo or "") + progress.text, "logprobs": logprobs, "finish_reason": progress.finish_reason}
