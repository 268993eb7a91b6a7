"""What a request gives back."""

from dataclasses import KW_ONLY, dataclass, field


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability. `top` maps the likeliest tokens in its place to theirs, from the likeliest down."""

    token_id: int
    logprob: float
    top: dict[int, float]


@dataclass(frozen=True)
class Output:
    """The new tokens only.

    `finish_reason` is "stop" after an end token or a stop string, which `text` leaves out, or else "length" or
    "cancelled". The lists of log-probabilities are there if they were asked for. The prompt's first token has None.
    """

    text: str
    token_ids: list[int]
    finish_reason: str
    num_prompt_tokens: int
    _: KW_ONLY
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob | None] | None = None
    num_cached_tokens: int = field(default=0, compare=False)


class Piece(str):
    """The text that has been added since the last piece, with the tokens that have arrived since then.

    It may be empty: text is held back while it might be half of a character or the start of a stop string.
    """

    token_ids: list[int]
    logprobs: list[Logprob] | None
