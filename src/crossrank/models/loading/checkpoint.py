"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from crossrank.models.families import FAMILIES
from crossrank.models.loading import hub
from crossrank.models.loading.config import Config, read_config, read_json

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: Config
    hub_name: str | None = None

    @classmethod
    def open(cls, name_or_folder: str | os.PathLike[str], revision: str | None = None) -> "Checkpoint":
        """Fetches only the small files, so that a mistake shows before the weights are downloaded."""
        if isinstance(name_or_folder, Checkpoint) and revision is None:  # its snapshot has been chosen
            return name_or_folder
        name = os.fspath(name_or_folder)
        folder, hub_name = Path(name).expanduser(), None
        if not folder.is_dir():
            if folder.exists():
                raise NotADirectoryError(f"{name} is a file; give the folder that holds config.json and the weights")
            if not _HUB_NAME.fullmatch(name):
                raise FileNotFoundError(f"{name!r} is neither a folder nor a Hugging Face name such as owner/model")
            folder, hub_name = hub.open_snapshot(name, revision), name
        elif revision is not None:
            raise ValueError(f"{name} is a folder, and only a model on Hugging Face has a revision")
        config = read_config(folder / "config.json", FAMILIES)
        if "quantization_config" in config:
            raise ValueError(f"{name} is quantised, and crossrank reads only {', '.join(DTYPES)} weights")
        return cls(folder.absolute(), config, hub_name)

    def __fspath__(self) -> str:
        return os.fspath(self.folder)

    @property
    def commit(self) -> str | None:
        """A snapshot's folder is named after it."""
        return self.folder.name if self.hub_name else None

    @property
    def dtype(self) -> torch.dtype:
        name = self.config.text("dtype", "float32")
        if name not in DTYPES:
            raise ValueError(f"config.json asks for {name} weights; choose a dtype from {', '.join(DTYPES)}")
        return DTYPES[name]

    @property
    def eos_ids(self) -> frozenset[int]:
        file = self.folder / "generation_config.json"
        generation = Config(read_json(file) if file.exists() else {})
        return frozenset(generation.items("eos_token_id", int) or self.config.items("eos_token_id", int))

    def weight_files(self) -> list[Path]:
        names = [_SINGLE_FILE]
        if not (self.folder / _SINGLE_FILE).exists() and (self.folder / _INDEX_FILE).exists():
            files = read_json(self.folder / _INDEX_FILE).get("weight_map")
            if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
                raise ValueError(f"{self.folder / _INDEX_FILE} has no weight_map from tensors to files")
            names = sorted(set(files.values()))
        return [self.folder / name for name in names]

    def download_weights(self) -> None:
        if self.hub_name and (missing := [file.name for file in self.weight_files() if not file.exists()]):
            hub.add_to_snapshot(self.hub_name, self.folder, missing)
