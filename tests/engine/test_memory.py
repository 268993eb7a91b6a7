"""How the memory plan shares the room between layers with a window and layers without."""

from types import SimpleNamespace

import pytest
import torch

from crossrank.engine.cache.storage import Storage
from crossrank.engine.memory import Room, choose_capacity
from crossrank.engine.setup import Limits
from crossrank.models.batch import CacheSpec, Form

FULL = CacheSpec(token=(Form((256,), torch.float32),))
WINDOWED = FULL._replace(window=128)
PAGE_BYTES = 64 * 1024


def plan(specs, num_pages_of_room, **limits):
    """The capacity, whose tensors fit the two thirds of the room that are the cache's."""
    model, room = SimpleNamespace(cache_specs=specs), Room(num_pages_of_room * PAGE_BYTES * 3 // 2)
    capacity = choose_capacity(model, 64_000, Limits(4, 256, **limits), room, torch.device("cpu"))
    layers = Storage(specs, capacity, torch.device("meta")).layers
    assert sum(tensor.nbytes for layer in layers for tensor in layer) <= num_pages_of_room * PAGE_BYTES
    return capacity.num_pages, capacity.num_window_pages, capacity.context


@pytest.mark.parametrize(
    ("specs", "room", "limits", "expected"),
    [
        ([FULL, FULL], 1020, {}, (510, 0, 510 * 64)),
        ([WINDOWED, FULL], 1020, {}, (1000, 20, 64_000)),
        ([WINDOWED, FULL], 1020, {"prefix_cache": True}, (980, 40, 980 * 64)),
        ([WINDOWED, FULL], 1020, {"cache_tokens": 640}, (10, 10, 640)),
        ([WINDOWED, FULL], 20, {}, (10, 10, 640)),
        ([WINDOWED, WINDOWED], 7, {}, (1000, 3, 64_000)),
        ([WINDOWED, WINDOWED], 5, {}, (2, 2, 128)),
    ],
)
def test_layers_with_a_window_get_room_for_windows_and_a_chunk(specs, room, limits, expected):
    assert plan(specs, room, **limits) == expected
