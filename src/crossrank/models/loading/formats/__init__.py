"""The layouts in which quantised checkpoints are published, a file for each writer.

A reader goes by the tensors that a layer has, since every writer leaves some layers plain.
"""

from crossrank.models.loading.config import Config
from crossrank.models.loading.formats.base import Reader
from crossrank.models.loading.formats.compressed import CompressedTensors
from crossrank.models.loading.formats.floats import Fp8, Mxfp4
from crossrank.models.loading.formats.words import Awq, Gptq

_READERS: dict[str, type[Reader]] = {
    "fp8": Fp8,
    "mxfp4": Mxfp4,
    "compressed-tensors": CompressedTensors,
    "gptq": Gptq,
    "awq": Awq,
}


def reader_for(config: Config) -> Reader | None:
    """None for a plain checkpoint."""
    if "quantization_config" not in config:
        return None
    settings = config.section("quantization_config")
    if (method := settings.text("quant_method", "an unnamed method")) not in _READERS:
        raise ValueError(f"the checkpoint is quantised by {method}, and crossrank reads only {', '.join(_READERS)}")
    return _READERS[method](settings)
