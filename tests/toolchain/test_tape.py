import gc
import threading
import weakref

import pytest
import torch

from crossrank.numerics.pointers import float32s, int64s
from crossrank.toolchain.cpu import tape
from crossrank.toolchain.cpu.jit import jit


@jit
def add(address, amount):
    """Returns the sum as a status once it passes 100."""
    counter = int64s(address)
    counter[0] += amount
    if counter[0] > 1000:
        raise OverflowError("too much")
    return counter[0] if counter[0] > 100 else 0


@jit
def mix(a, x, b, c, d, e, flag, f, y, g, h, address):
    float32s(address)[0] = (a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g + 8 * h) * x + (y if flag else -y)


def counter(value=0):
    return torch.tensor([value])


def test_recording_runs_the_step_and_a_replay_repeats_it_in_order():
    total, seen, recorded = counter(), [], tape.Tape()
    with recorded.record():
        tape.run(add, tape.address(total), 1)
        tape.call(lambda: seen.append(int(total)))
        tape.run(add, tape.address(total), 2)
        total.mul_(2)
        tape.run(add, tape.address(total), 3)
    recorded.replay()
    assert (seen, int(total)) == ([1, 10], 27)


def test_a_replay_passes_integers_floats_and_flags_in_any_order():
    out, recorded = torch.zeros(1), tape.Tape()
    with recorded.record():
        tape.run(mix, 1, 0.5, -2, 3, 4, 5, True, 6, 0.25, 7, 8, tape.address(out))
    out.zero_()
    recorded.replay()
    assert float(out) == 98.25


def test_pytorch_results_are_refreshed_and_fresh_buffers_are_left_alone():
    x, recorded = torch.arange(6).view(2, 3), tape.Tape()
    with recorded.record():
        dense = x.T.contiguous()
        untouched = torch.empty(3)
        tape.run(add, tape.address(dense), 50)
    x.neg_()
    untouched.fill_(7)
    recorded.replay()
    assert dense.tolist() == [[50, -3], [-1, -4], [-2, -5]]
    assert untouched.tolist() == [7, 7, 7]


def test_a_status_is_handled_and_the_replay_goes_on():
    total, statuses, recorded = counter(), [], tape.Tape()
    with recorded.record():
        tape.run(add, tape.address(total), 40, on_status=statuses.append)
        tape.run(add, tape.address(total), 30)
    recorded.replay()
    assert (statuses, int(total)) == ([110], 140)


def test_a_kernels_exception_ends_the_replay():
    total, after, recorded = counter(), counter(), tape.Tape()
    with recorded.record():
        tape.run(add, tape.address(total), 600)
        tape.run(add, tape.address(after), 1)
    with pytest.raises(OverflowError, match="too much"):
        recorded.replay()
    assert int(after) == 1


def test_a_recording_that_fails_leaves_nothing():
    total, recorded = counter(), tape.Tape()
    with pytest.raises(ValueError, match="already recording"), recorded.record():
        tape.run(add, tape.address(total), 1)
        with tape.Tape().record():
            pass
    recorded.replay()
    assert int(total) == 1 and not tape.recording()


def test_a_tape_keeps_its_tensors_until_it_goes():
    total, recorded = counter(), tape.Tape()
    storage = weakref.ref(total.untyped_storage())
    with recorded.record():
        tape.run(add, tape.address(total), 1)
    del total
    recorded.replay()
    assert storage() is not None
    del recorded
    gc.collect()
    assert storage() is None


def test_other_threads_are_not_recorded_and_replays_nest():
    total, inner, outer = counter(), tape.Tape(), tape.Tape()
    with inner.record():
        tape.run(add, tape.address(total), 1)
    with outer.record():
        thread = threading.Thread(target=tape.run, args=(add, total.data_ptr(), 10))
        thread.start()
        thread.join()
        inner.replay()
    outer.replay()
    assert int(total) == 13


def test_scratch_is_reused_but_never_shared_with_a_tape():
    address, recorded = tape.scratch("test", 1000), tape.Tape()
    assert tape.scratch("test", 500) == address and address % 64 == 0
    with recorded.record():
        assert tape.scratch("test", 500) != address
