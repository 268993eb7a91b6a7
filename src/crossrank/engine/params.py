"""The settings of one request."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from reprlib import repr as brief
from typing import Any

MAX_LOGPROBS = 20
MAX_STOPS, MAX_STOP_CHARACTERS = 64, 1024
MAX_SCHEMA_BYTES = 64 << 10
_MOST_SEED_BITS = 2048


@dataclass(frozen=True)
class SamplingParams:
    """How one request's tokens are chosen, when it ends, and what comes back with it.

    The logits get the penalties, `logit_bias` and the schema's mask. A `temperature` of 0 then takes the best token.
    Any other samples from those that `min_p`, `top_k` (0 for all) and `top_p` leave, in that order.

    `logprobs` and `prompt_logprobs` are the number of alternatives to list with each token's log-probability, which is
    the model's own, before any of these settings. With `max_new_tokens=0` the prompt is only scored.
    """

    max_new_tokens: int = 64
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    _: KW_ONLY
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    json_schema: Mapping[str, Any] | None = None
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        """Keeps plain copies, so that a caller's later changes to a list don't reach a running request."""
        values: dict[str, Any] = {
            "max_new_tokens": _integer("max_new_tokens", self.max_new_tokens, 0),
            "temperature": _number("temperature", self.temperature, "0 or more", lambda x: x >= 0),
            "top_k": 0 if self.top_k is None else max(0, _integer("top_k", self.top_k, -1)),
            "top_p": _number("top_p", self.top_p, "above 0 and at most 1", lambda x: 0 < x <= 1),
            "min_p": _number("min_p", self.min_p, "from 0 to 1", lambda x: 0 <= x <= 1),
            "seed": None if self.seed is None else _integer("seed", self.seed),
            "stop": _stops(self.stop),
            "stop_token_ids": tuple(
                _integer("each of stop_token_ids", token, 0) for token in _list("stop_token_ids", self.stop_token_ids)
            ),
            "repetition_penalty": _number(
                "repetition_penalty", self.repetition_penalty, "from 0.01 to 100", lambda x: 0.01 <= x <= 100
            ),
            "logit_bias": _biases(self.logit_bias),
            "json_schema": None if self.json_schema is None else json.loads(schema_text(self.json_schema)),
        }
        for name in "presence_penalty", "frequency_penalty":
            values[name] = _number(name, getattr(self, name), "from -2 to 2", lambda x: abs(x) <= 2)
        for name in "logprobs", "prompt_logprobs":
            if getattr(self, name) is not None:
                values[name] = _integer(name, getattr(self, name), 0, MAX_LOGPROBS)
        for name in "ignore_eos", "skip_special_tokens":
            if getattr(self, name) not in (True, False):
                raise TypeError(f"{name} must be true or false, not {brief(getattr(self, name))}")
        if (values["seed"] or 0).bit_length() > _MOST_SEED_BITS:
            raise ValueError(f"seed must have at most {_MOST_SEED_BITS} bits")
        if self.json_schema is not None and self.ignore_eos:
            raise ValueError("ignore_eos can't go with a JSON schema, since nothing may follow the finished value")
        vars(self).update(values)


def schema_text(schema: object) -> str:
    if not isinstance(schema, Mapping):
        raise TypeError(f"a JSON schema must be a mapping, not {brief(schema)}")
    try:
        text = json.dumps(dict(schema), separators=(",", ":"), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the schema isn't JSON: {error}") from None
    if len(text) > MAX_SCHEMA_BYTES:
        raise ValueError(f"the schema has {len(text):,} bytes, and the limit is {MAX_SCHEMA_BYTES:,}")
    return text


def _integer(name: str, value: object, least: float = -math.inf, most: float = math.inf) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {brief(value)}")
    if not least <= int(value) <= most:
        allowed = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {allowed}, not {brief(value)}")
    return int(value)


def _number(name: str, value: Any, allowed: str, is_allowed: Callable[[Any], bool]) -> float:
    is_number = isinstance(value, Real)
    if not (is_number and is_allowed(value) and abs(value) < 1e308):
        raise ValueError(f"{name} must be {allowed}, not {brief(value)}")
    return float(value)


def _list(name: str, values: Any) -> Iterable[Any]:
    if not isinstance(values, list | tuple | set | frozenset | None):
        raise TypeError(f"{name} must be a list, not {brief(values)}")
    return values or ()


def _stops(stop: object) -> tuple[str, ...]:
    stops = (stop,) if isinstance(stop, str) else tuple(_list("stop", stop))
    if not all(isinstance(each, str) for each in stops):
        raise TypeError(f"stop must be a string or a list of strings, not {brief(stop)}")
    if len(stops) > MAX_STOPS or not all(0 < len(each) <= MAX_STOP_CHARACTERS for each in stops):
        raise ValueError(f"stop takes up to {MAX_STOPS} strings, each of 1 to {MAX_STOP_CHARACTERS:,} characters")
    return stops


def _biases(biases: object) -> dict[int, float] | None:
    if biases is None:
        return None
    if not isinstance(biases, Mapping):
        raise TypeError(f"logit_bias must map token ids to numbers, not {brief(biases)}")
    return {
        _integer("each token of logit_bias", token, 0): _number(
            "each logit_bias", bias, "from -100 to 100", lambda x: abs(x) <= 100
        )
        for token, bias in biases.items()
    }
