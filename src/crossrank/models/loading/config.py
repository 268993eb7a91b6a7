"""A checkpoint's config.json, read field by field so that a bad value is named."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any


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


class Config:
    """A field that is absent or null takes its default; without a default it is an error."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = {name: value for name, value in fields.items() if value is not None}
        # Checkpoints with a vision tower nest the language model's fields, and newer ones nest the rotary fields.
        self._fields.update(self._section("text_config"))
        self._fields.update(self._section("rope_scaling") or self._section("rope_parameters"))

    def __repr__(self) -> str:
        return f"Config({self._fields})"

    def __contains__(self, name: str) -> bool:
        return name in self._fields

    def count(self, name: str, default: int | None = None) -> int:
        value = self._fields.get(name, default)
        return self._accept(name, value, type(value) is int and value > 0, "a positive integer")

    def number(self, name: str, default: float | None = None) -> float:
        value: Any = self._fields.get(name, default)
        return float(self._accept(name, value, type(value) in (int, float) and 0 < value < math.inf, "positive"))

    def flag(self, name: str) -> bool:
        value = self._fields.get(name, False)
        return self._accept(name, value, type(value) is bool, "true or false")

    def text(self, name: str, default: str | None = None) -> str:
        value = self._fields.get(name, default)
        return self._accept(name, value, type(value) is str, "a string")

    def items(self, name: str, kind: type) -> list[Any]:
        """A list, empty by default. One bare value counts as a list of one."""
        value = self._fields.get(name, [])
        values = value if isinstance(value, list) else [value]
        return self._accept(name, values, all(type(item) is kind for item in values), f"a list of {kind.__name__}")

    def require(self, name: str, supported: object) -> None:
        """Refuse a variant of the model that would otherwise be computed wrongly."""
        if (value := self._fields.get(name, supported)) != supported:
            raise ValueError(f"config.json sets {name} to {value!r}, and crossrank supports only {supported!r}")

    def _section(self, name: str) -> dict[str, Any]:
        section = self._fields.get(name, {})
        self._accept(name, section, isinstance(section, dict), "an object")
        return {key: value for key, value in section.items() if value is not None}

    @staticmethod
    def _accept(name: str, value: Any, valid: bool, expected: str) -> Any:
        if value is None:
            raise ValueError(f"config.json lacks {name}")
        if not valid:
            raise ValueError(f"{name} in config.json should be {expected}, not {value!r}")
        return value
