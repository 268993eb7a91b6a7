"""A checkpoint's config.json, read field by field so that a bad value is named."""

import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from crossrank.errors import require_extra

SCALED_ROTARIES = "linear", "llama3", "yarn"  # those whose frequencies don't change with a sequence's length

_OF_THE_WHOLE = "model_type", "dtype", "torch_dtype", "tie_word_embeddings", "quantization_config"
_OUTER_FIRST = "eos_token_id", "transformers_weights"  # as transformers reads them
_NULL_IS_OFF = "sliding_window", "q_lora_rank", "norm_topk_prob", "rope_interleave"  # whatever their defaults are


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except FileNotFoundError:
        raise FileNotFoundError(f"{file} is missing") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} isn't valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{file} should hold a JSON object")
    return content


def read_config(file: Path, families: Collection[str]) -> "Config":
    """The language model's fields, as transformers' class for its family understands them, old spellings included."""
    outer = Config(content := read_json(file))
    # A checkpoint with a vision tower nests the language model's fields, but for a few that hold for the whole.
    inner = outer.section("text_config") if "text_config" in outer else outer
    stated = {name: outer.fields[name] for name in _OF_THE_WHOLE if name in outer} | inner.fields
    stated |= {name: outer.fields[name] for name in _OUTER_FIRST if name in outer}
    own = outer.fields.get("text_config", content)
    stated |= {name: None for name in _NULL_IS_OFF if name in own and own[name] is None}
    family = Config(stated).text("model_type").removesuffix("_text")
    if family not in families:
        raise ValueError(f"the model family {family!r} is unknown; crossrank runs {', '.join(families)}")
    classes = require_extra("transformers", "models").CONFIG_MAPPING
    if family not in classes:
        raise ValueError(f"this version of transformers doesn't know {family}; upgrade it")
    kind = classes[family].sub_configs.get("text_config", classes[family])
    try:
        parsed = kind(**{name: value for name, value in stated.items() if name != "model_type"})
        fields = parsed.to_dict() | _scaled_rotary(parsed)
    except Exception as error:  # its checks raise many kinds
        raise ValueError(f"{file} isn't a valid config: {' '.join(str(error).split())}") from None
    fields |= {name: stated[name] for name in _OUTER_FIRST if name in stated}
    return Config(fields | {"model_type": family}, {kind.attribute_map.get(name, name) for name in stated})


def _scaled_rotary(parsed: Any) -> dict[str, Any]:
    """transformers works out the frequencies, which then travel to the ranks among the fields."""
    rotary = parsed.rope_parameters
    if (kind := rotary.get("rope_type")) not in SCALED_ROTARIES:
        return {}
    frequencies, amplitude = require_extra("transformers", "models").ROPE_INIT_FUNCTIONS[kind](parsed, "cpu")
    if not frequencies.isfinite().all():
        raise ValueError(f"its {kind} rotary embedding has frequencies that aren't finite")
    fields = {"rope_parameters": rotary | {"frequencies": frequencies.tolist(), "amplitude": amplitude}}
    if kind == "yarn" and rotary.get("factor"):  # Qwen's instructions add this and leave the stated context as it was
        stretched = int(rotary["original_max_position_embeddings"] * rotary["factor"])
        fields["max_position_embeddings"] = max(parsed.max_position_embeddings, stretched)
    return fields


class Config:
    """A field that is absent or null takes its default; without a default it is an error."""

    def __init__(self, fields: Mapping[str, Any], stated: Collection[str] | None = None) -> None:
        """`stated` names the fields that the file itself holds, if the others are defaults."""
        self.fields = {name: value for name, value in fields.items() if value is not None}
        self._stated = self.fields if stated is None else stated

    def __repr__(self) -> str:
        return f"Config({self.fields})"

    def __contains__(self, name: str) -> bool:
        return name in self.fields

    def section(self, name: str) -> "Config":
        section = self.fields.get(name, {})
        return Config(self._accept(name, section, isinstance(section, dict), "an object"))

    def count(self, name: str, default: int | None = None, *, least: int = 1) -> int:
        """Without a `default` the file must state it: transformers' own are the sizes of some other model."""
        value = self.fields.get(name, default) if default is not None or name in self._stated else None
        expected = "a positive integer" if least == 1 else f"an integer of at least {least}"
        return self._accept(name, value, type(value) is int and value >= least, expected)

    def number(self, name: str, default: float | None = None) -> float:
        value: Any = self.fields.get(name, default)
        return float(self._accept(name, value, type(value) in (int, float) and 0 < value < math.inf, "positive"))

    def flag(self, name: str) -> bool:
        value = self.fields.get(name, False)
        return self._accept(name, value, type(value) is bool, "true or false")

    def text(self, name: str, default: str | None = None) -> str:
        value = self.fields.get(name, default)
        return self._accept(name, value, type(value) is str, "a string")

    def items(self, name: str, kind: type) -> list[Any]:
        """A list, empty by default. One bare value counts as a list of one."""
        value = self.fields.get(name, [])
        values = value if isinstance(value, list) else [value]
        return self._accept(name, values, all(type(item) is kind for item in values), f"a list of {kind.__name__}")

    def require(self, name: str, supported: object) -> None:
        """Refuse a variant of the model that would otherwise be computed wrongly."""
        if (value := self.fields.get(name, supported)) != supported:
            raise ValueError(f"config.json sets {name} to {value!r}, and crossrank supports only {supported!r}")

    def require_one_of(self, name: str, supported: tuple[object, ...], *, required: bool = False) -> Any:
        """The value, which is by default the first."""
        if (value := self.fields.get(name, None if required else supported[0])) not in supported:
            choices = " or ".join(map(repr, supported))
            raise ValueError(f"config.json sets {name} to {value!r}, and crossrank supports only {choices}")
        return value

    @staticmethod
    def _accept(name: str, value: Any, valid: bool, expected: str) -> Any:
        if value is None:
            raise ValueError(f"config.json lacks {name}")
        if not valid:
            raise ValueError(f"{name} in config.json should be {expected}, not {value!r}")
        return value
