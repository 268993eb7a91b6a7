"""A request that has been understood: its jobs, and how their output is written for the client."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from crossrank.engine import Logprob, Output
from crossrank.engine.request import Job
from crossrank.server.protocol import Body


@dataclass(frozen=True)
class Progress:
    """What is new for one choice."""

    text: str
    logprobs: Sequence[Logprob] | None
    prompt_logprobs: Sequence[Logprob | None] | None
    finish_reason: str | None


class Choice(Protocol):
    def chunks(self, progress: Progress) -> list[dict[str, Any]]:
        """For a stream."""

    def whole(self, progress: Progress) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Order:
    body: Body
    jobs: list[Job]  # `body.n` for each prompt
    choices: Sequence[Choice]
    id_prefix: str
    object: str  # OpenAI's name for the kind of answer
    ignored: list[str]
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))

    def envelope(self, model: str, choices: list[dict[str, Any]], outputs: Sequence[Output] = ()) -> dict[str, Any]:
        fields = {"id": f"{self.id_prefix}-{self.id}", "object": self.object, "created": self.created, "model": model}
        return fields | {"choices": choices, "usage": self._usage(outputs) if outputs else None}

    def _usage(self, outputs: Sequence[Output]) -> dict[str, Any]:
        firsts, num_new = outputs[:: self.body.n], sum(len(output.token_ids) for output in outputs)
        num_prompt = sum(output.num_prompt_tokens for output in firsts)
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_new,
            "total_tokens": num_prompt + num_new,
            "prompt_tokens_details": {"cached_tokens": sum(output.num_cached_tokens for output in firsts)},
        }


def samples(job: Job, count: int) -> list[Job]:
    return [job._replace(seed=(job.seed[0], sample)) for sample in range(count)]
