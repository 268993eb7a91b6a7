import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import disposable
from support.machine import GIB, addresses_left

from crossrank.models.loading.mapped_file import MappedFile
from crossrank.models.loading.tensors import StoredTensors


def write(file, entries, data=b""):
    """Whatever `data` doesn't cover is a hole, which takes no disk."""
    header = json.dumps(
        {name: dict(zip(("dtype", "shape", "data_offsets"), entry, strict=True)) for name, entry in entries.items()}
    )
    header += " " * (-len(header) % 8)
    with file.open("wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header.encode() + data)
        stream.truncate(8 + len(header) + max(end for *_, (_, end) in entries.values()))
    return file


def test_tensors_are_those_that_the_library_reads(tmp_path):
    dtypes = torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.bool
    shapes = (), (0, 3), (7,), (33, 129)
    tensors = {f"{dtype}{shape}": torch.randn(shape).mul(9).to(dtype) for dtype in dtypes for shape in shapes}
    save_file(tensors, tmp_path / "file", metadata={"format": "pt"})
    file = MappedFile(tmp_path / "file")
    read = {name: file.get_tensor(name) for name in file.keys()}
    del file
    torch.testing.assert_close(read, load_file(tmp_path / "file"), rtol=0, atol=0)


def test_a_misaligned_tensor_and_an_unknown_type(tmp_path):
    entries = {"odd": ("U8", [1], (0, 1)), "after": ("F32", [2], (1, 9)), "wide": ("U16", [1], (9, 11))}
    file = MappedFile(write(tmp_path / "file", entries, b"x" + torch.tensor([1.5, -2]).numpy().tobytes()))
    assert file.get_tensor("after").tolist() == [1.5, -2]
    with pytest.raises(ValueError, match="wide is stored as U16"):
        file.get_tensor("wide")


def read_with(left, files):
    with addresses_left(left):
        try:
            tensors = StoredTensors(files)
        except MemoryError as error:
            return str(error)
        return [tensors.get(file.name, [GIB // 2], None)[-1].item() for file in files]


def test_a_checkpoint_may_be_larger_than_the_address_space(tmp_path):
    files = [write(tmp_path / name, {name: ("BF16", [GIB // 2], (0, GIB))}) for name in "abcd"]
    assert disposable.in_nursery(read_with, 3 * GIB // 2, files) == [0] * 4
    message = disposable.in_nursery(read_with, GIB // 2, files)
    assert str(files[0]) in message and "`ulimit -v`" in message
