"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import os
import re
import warnings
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
        if (folder / "adapter_config.json").exists():
            warnings.warn(f"{name} also holds an adapter, which crossrank leaves out; merge it first", stacklevel=2)
        return cls(folder.absolute(), config, hub_name)

    def __fspath__(self) -> str:
        return os.fspath(self.folder)

    @property
    def commit(self) -> str | None:
        """A snapshot's folder is named after it."""
        return self.folder.name if self.hub_name else None

    @property
    def dtype(self) -> torch.dtype:
        name = self.config.text("dtype", "bfloat16" if "quantization_config" in self.config else "float32")
        if name not in DTYPES:
            raise ValueError(f"config.json asks for {name} weights; choose a dtype from {', '.join(DTYPES)}")
        return DTYPES[name]

    @property
    def generation_config(self) -> Config:
        file = self.folder / "generation_config.json"
        return Config(read_json(file) if file.exists() else {})

    def weight_files(self) -> list[Path]:
        """As in transformers, a file that the config names comes first, then a single file, and then an index."""
        is_sharded = not (self.folder / _SINGLE_FILE).exists() and (self.folder / _INDEX_FILE).exists()
        first = self._inside(self.config.text("transformers_weights", _INDEX_FILE if is_sharded else _SINGLE_FILE))
        if first.suffix != ".json":
            return [first]
        files = read_json(first).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise ValueError(f"{first} has no weight_map from tensors to files")
        return [self._inside(name) for name in sorted(set(files.values()))]

    def _inside(self, name: str) -> Path:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"the checkpoint in {self.folder} names weights outside that folder: {name}")
        return self.folder / name

    def download_weights(self) -> None:
        if self.hub_name and (missing := [file.name for file in self.weight_files() if not file.exists()]):
            hub.add_to_snapshot(self.hub_name, self.folder, missing)
