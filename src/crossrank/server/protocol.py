"""The bodies of requests. Types are checked here, and ranges by `SamplingParams`."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from crossrank.engine import SamplingParams
from crossrank.server.errors import ApiError

MAX_CHOICES = 128

_AS_IN_PARAMS = (
    "temperature top_k top_p min_p seed stop stop_token_ids ignore_eos presence_penalty frequency_penalty "
    "repetition_penalty skip_special_tokens"
).split()


class _Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        return {k: v for k, v in fields.items() if v is not None} if isinstance(fields, dict) else fields

    def ignored(self) -> list[str]:
        """The names that the client sent and that have no effect here."""
        inner = [f"{name}.{each}" for name, value in self if isinstance(value, _Fields) for each in value.ignored()]
        return [*(self.model_extra or ()), *inner]


class StreamOptions(_Fields):
    include_usage: bool = False


class JsonSchema(_Fields):
    value: dict[str, Any] = Field(alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True  # every schema is followed strictly


class ResponseFormat(_Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Body(_Fields):
    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    user: str = ""
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    stop: Any = ()
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], float] = {}
    skip_special_tokens: bool = True

    def output_schema(self) -> dict[str, Any] | None:
        match self.response_format:
            case ResponseFormat(type="json_schema", json_schema=given):
                if given is None:
                    raise ValueError('a response_format of type "json_schema" needs a "json_schema"')
                return given.value
            case ResponseFormat(type="json_object"):
                return {"type": "object"}
        return None

    def params(self, **others: Any) -> SamplingParams:
        biases = {int(token): bias for token, bias in self.logit_bias.items()} or None
        return SamplingParams(**{name: getattr(self, name) for name in _AS_IN_PARAMS} | others, logit_bias=biases)


class CompletionBody(Body):
    prompt: Any
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: int | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: str = ""


class Function(_Fields):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False


class Tool(_Fields):
    type: Literal["function"]
    function: Function


class ChatBody(Body):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: Annotated[list[Tool], Field(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None


SomeBody = TypeVar("SomeBody", bound=Body)


def parse(kind: type[SomeBody], content: bytes) -> SomeBody:
    try:
        return kind.model_validate_json(content)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        place = ".".join(str(part)[:80] for part in first["loc"])
        param = str(first["loc"][0])[:80] if place else None
        raise ApiError(400, f"{place or 'the body'}: {first['msg']}", param=param) from None
