"""A request as the caller sends it, as the ranks keep it, and what they send back."""

from dataclasses import dataclass, field
from typing import NamedTuple

from crossrank.engine.params import SamplingParams

Score = tuple[int, float, dict[int, float]]  # the fields of a `Logprob`


class Grammar(NamedTuple):
    """In llguidance's format. It binds the output from its start, or else from the first `after`."""

    text: str
    after: tuple[int, ...] = ()


class Job(NamedTuple):
    """All that the ranks need to know, already checked."""

    prompt: list[int]
    params: SamplingParams
    max_new_tokens: int  # as many as the context has room for
    stop_ids: frozenset[int] = frozenset()
    seed: tuple[int, int] = (0, 0)  # the second tells apart the samples that share one seed
    grammar: Grammar | None = None
    live: bool = False  # whether someone waits for each token, or only for the last
    delivered: tuple[int, ...] = ()  # new tokens that the caller had before a rank was lost


class Update(NamedTuple):
    """What is new for one request. Unless its job is live, there is one for its first token and one for the rest."""

    id: int
    tokens: list[int]
    scores: list[Score]
    prompt_scores: list[Score]
    num_cached: int
    finish_reason: str | None  # "error" if no token could be chosen


@dataclass(eq=False)
class Request:
    id: int
    job: Job
    tokens: list[int] = field(init=False)  # the prompt, and the new tokens that the host has read
    max_fed: int = field(init=False)  # the last new token is never fed back
    finish_reason: str | None = None
    num_cached: int = 0  # of the prompt, when it first joined
    num_scored: int = 0  # positions whose logits have scored the prompt's next token
    num_reported: int = 0  # of its new tokens
    scores: list[Score] = field(default_factory=list)  # not yet reported, like the next
    prompt_scores: list[Score] = field(default_factory=list)

    server: int | None = None  # chosen when it first joins
    keys: list[bytes] = field(default_factory=list)  # of its full pages
    # While it runs:
    seat: int = -1  # its row of the server's recurrent states and last tokens
    pages: list[int] = field(default_factory=list)
    window_pages: list[int] = field(default_factory=list)  # numbered like `pages`, with -1 for those it has passed
    num_fed: int = 0  # tokens in the cache once every planned step has run
    num_known: int = 0  # tokens when it last joined. These are prefilled, and later ones decoded

    def __post_init__(self) -> None:
        self.tokens = list(self.job.prompt)
        self.max_fed = len(self.tokens) + max(self.job.max_new_tokens - 1, 0)
        if self.job.delivered:  # the prompt's scores came with the first of them
            self.num_scored, self.num_reported = len(self.tokens), len(self.job.delivered)
            self.tokens += self.job.delivered

    def take_update(self) -> Update:
        tokens = self.tokens[len(self.job.prompt) + self.num_reported :]
        update = Update(self.id, tokens, self.scores, self.prompt_scores, self.num_cached, self.finish_reason)
        self.num_reported, self.scores, self.prompt_scores = self.num_reported + len(tokens), [], []
        return update

    @property
    def unscored(self) -> range:
        """The positions whose logits must still score the prompt."""
        return range(self.num_scored, 0 if self.job.params.prompt_logprobs is None else len(self.job.prompt) - 1)


class Chunk(NamedTuple):
    """Positions `start` to `stop` of one request, which may lose its seat and pages before the step's end."""

    request: Request
    start: int
    stop: int
    seat: int
    pages: list[int]
    decodes: bool  # its one token is the seat's last, which is on the device
    samples: bool
    scored: range
    window_pages: list[int]


class Share(NamedTuple):
    """One server's part of a step. States are copied, as {to: from}, before it and after it."""

    chunks: list[Chunk]
    restores: dict[int, int]
    saves: dict[int, int]


class Step(NamedTuple):
    prefill: bool  # whether any server has a chunk that doesn't decode
    shares: list[Share]
