"""Which of a plain checkpoint's matrices are converted while loading, and to what."""

from typing import Literal

# "sensitive" layers are small, and their errors reach the output almost undamped. A "gate" is never converted.
Role = Literal["layer", "expert", "sensitive", "vocabulary", "gate"]
Policy = dict[Role, str]

POLICIES: dict[str, Policy] = {
    "int8": {"layer": "int8", "expert": "int8", "sensitive": "int8", "vocabulary": "int8"},
    "int4": {"layer": "int4", "expert": "int4", "sensitive": "int8", "vocabulary": "int8"},
    "fp8": {"layer": "fp8", "expert": "fp8", "sensitive": "fp8", "vocabulary": "fp8"},
}


def as_published(format: str) -> Policy:
    """For random weights in the place of a quantised checkpoint's."""
    return {"expert": format} if format == "mxfp4" else {"layer": format, "expert": format, "sensitive": format}
