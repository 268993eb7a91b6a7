"""The core's loop over a pretended model, which checks every place that a step reads."""

import random
from types import SimpleNamespace
from unittest import mock

import pytest

from crossrank.engine import SamplingParams, core
from crossrank.engine.request import Job
from crossrank.models.batch import Capacity

STOP, PAGE = 0, 4


def next_token(history):
    return random.Random(str(history)).randrange(16)


def alone(prompt, count):
    tokens = []
    while len(tokens) < count and STOP not in tokens:
        tokens.append(next_token((*prompt, *tokens)))
    return tokens


class PretendedRunner:
    """A location holds all the tokens up to its own, and so does a state."""

    sampler = SimpleNamespace(forget=lambda request: None)

    def __init__(self, capacity, num_servers):
        self.capacity, self.num_servers, self.steps = capacity, num_servers, []
        self.windows = [{} for _ in range(num_servers)]
        self.servers = [({}, {}, {}) for _ in range(num_servers)]

    def forward(self, step):
        self.steps.append([[(c.request.id, c.start, c.stop) for c in share.chunks] for share in step.shares])
        for (locations, states, last_tokens), (chunks, restores, saves) in zip(self.servers, step.shares, strict=True):
            assert sum(c.stop - c.start for c in chunks if not c.decodes) <= self.capacity.prefill_chunk
            assert sum(c.stop - c.start for c in chunks) <= self.capacity.step_tokens
            assert step.prefill or all(chunk.decodes for chunk in chunks)
            states.update({seat: states[row] for seat, row in restores.items()})
            for request, start, stop, seat, pages, decodes, *_ in chunks:
                history = (*request.tokens[:start], last_tokens[seat]) if decodes else tuple(request.tokens[:stop])
                assert not (self.capacity.num_snapshots and start) or states[seat] == history[:start]
                locations.update({(pages[n // PAGE], n % PAGE): history[: n + 1] for n in range(start, stop)})
                assert all(locations[pages[n // PAGE], n % PAGE] == history[: n + 1] for n in range(stop))
                states[seat] = history
            states.update({row: states[seat] for row, seat in saves.items()})
        for locations, (_, states, _), share in zip(self.windows, self.servers, step.shares, strict=True):
            self.check_window(locations, states, share.chunks if self.capacity.window else [])

    def check_window(self, locations, states, chunks):
        """A layer writes all of a step's tokens before it reads any."""
        for chunk in chunks:
            for n in range(chunk.start, chunk.stop):
                assert 0 <= chunk.window_pages[n // PAGE] < self.capacity.num_window_pages
                locations[chunk.window_pages[n // PAGE], n % PAGE] = states[chunk.seat][: n + 1]
        for chunk in chunks:
            first = max(chunk.start + 1 - self.capacity.window, 0)
            assert set(chunk.window_pages[: first // PAGE]) <= {-1}
            for n in range(first, chunk.stop):
                assert locations[chunk.window_pages[n // PAGE], n % PAGE] == states[chunk.seat][: n + 1]

    def sample(self, step, forward):
        results = []
        for (_, states, last_tokens), (chunks, *_) in zip(self.servers, step.shares, strict=True):
            last_tokens.update({c.seat: next_token(states[c.seat]) for c in chunks if c.samples})
            results.append([(last_tokens[c.seat] if c.samples else None, None, [*c.scored]) for c in chunks])
        return lambda: results


def make_core(capacity, num_servers=1, runs_ahead=False):
    with (
        mock.patch.object(core, "memory", choose_capacity=lambda *_: capacity),
        mock.patch.object(core, "Runner", lambda *_: PretendedRunner(capacity, num_servers)),
    ):
        model = mock.Mock(dispatched_experts=[])
        engine = core.Core(mock.Mock(), mock.MagicMock(load=lambda *_: (model, 0)), None)
    engine.runs_ahead = runs_ahead
    return engine


def run(engine, *prompts, count=1):
    """How many of each prompt's tokens were cached."""
    for id, prompt in enumerate(prompts):
        engine.add(id, Job(prompt, SamplingParams(), count))
    cached = {}
    while engine.busy:
        cached |= {update.id: update.num_cached for update in engine.step()}
    return [cached[id] for id in range(len(prompts))]


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("num_servers", [1, 3])
@pytest.mark.parametrize(("prefix_cache", "num_snapshots"), [(False, 0), (True, 0), (True, 2), (True, 20)])
def test_random_arrivals_cancellations_and_preemptions(num_servers, runs_ahead, prefix_cache, num_snapshots):
    check_random_requests(Capacity(8, 20, PAGE, 10, 80, prefix_cache, num_snapshots), num_servers, runs_ahead)


@pytest.mark.parametrize(("num_servers", "runs_ahead"), [(1, False), (1, True), (3, True)])
@pytest.mark.parametrize(("prefix_cache", "num_snapshots"), [(False, 0), (True, 0), (True, 20)])
@pytest.mark.parametrize(("window", "num_window_pages"), [(1, 2), (4, 20), (6, 3), (9, 7)])
def test_random_requests_with_a_window(num_servers, runs_ahead, prefix_cache, num_snapshots, window, num_window_pages):
    capacity = Capacity(8, 20, PAGE, 10, 80, prefix_cache, num_snapshots, window, num_window_pages)
    engine = check_random_requests(capacity, num_servers, runs_ahead, preempts=num_window_pages > 3)
    assert not any(server.cache.window.pages.num_used for server in engine.scheduler.servers)


def check_random_requests(capacity, num_servers, runs_ahead, preempts=True):
    engine = make_core(capacity, num_servers, runs_ahead)
    rng, jobs, updates, cancelled, texts = random.Random(0), [], {}, set(), [[1]]
    while len(jobs) < 400 or engine.busy:
        for _ in range(rng.choice([0, 0, 0, 0, 0, 1, 3]) * (len(jobs) < 400)):
            prompt = rng.choice(texts[-8:])[: rng.randint(1, 40)] + rng.choices([1, 2], k=rng.randint(0, 12))
            params = SamplingParams(prompt_logprobs=0 if rng.random() < 0.2 else None)
            jobs.append(Job(prompt, params, rng.randint(0, 25), frozenset([STOP]), live=rng.random() < 0.5))
            engine.add(len(jobs) - 1, jobs[-1])
            texts.append(prompt + alone(prompt, jobs[-1].max_new_tokens))
        if jobs and rng.random() < 0.15:
            cancelled.add(id := rng.randrange(len(jobs)))
            engine.cancel(id)
        for update in engine.step():
            updates.setdefault(update.id, []).append(update)
    for id, job in enumerate(jobs):
        own, expected = updates.get(id, []), alone(job.prompt, job.max_new_tokens)
        tokens = [token for update in own for token in update.tokens]
        assert tokens == (expected[: len(tokens)] if id in cancelled else expected)
        if id not in cancelled:
            assert own[-1].finish_reason == ("stop" if STOP in tokens else "length")
            scored = [position for update in own for position in update.prompt_scores]
            assert scored == [*range(len(job.prompt) - 1 if job.params.prompt_logprobs == 0 else 0)]
    stats = engine.stats()
    assert stats.num_preemptions > 5 or not preempts
    assert (stats.num_running, stats.num_waiting, stats.num_used_pages) == (0, 0, 0)
    assert all(sorted(server.cache.seats) == [*range(8)] for server in engine.scheduler.servers)
    assert any(own[-1].num_cached for own in updates.values()) == capacity.prefix_cache
    return engine


def test_a_long_prompt_shares_its_steps_with_decoding():
    engine = make_core(Capacity(2, 20, PAGE, 8, 80))
    run(engine, [1], [2] * 20, [3], count=3)
    assert [chunks for (chunks,) in engine.runner.steps][:4] == [
        [(0, 0, 1), (1, 0, 7)],
        [(0, 1, 2), (1, 7, 15)],
        [(0, 2, 3), (1, 15, 20)],
        [(1, 20, 21), (2, 0, 1)],
    ]


def test_a_free_seat_is_soon_refilled_though_the_others_go_on():
    engine = make_core(Capacity(16, 400, PAGE, 64, 80))
    for id, count in enumerate([70] * 15 + [1] * 4):
        engine.add(id, Job([1], SamplingParams(), count))
    for _ in range(30):
        engine.step()
    assert engine.stats()[1:3] == (15, 0)


def test_pages_are_taken_as_a_sequence_grows():
    engine, used = make_core(Capacity(2, 20, PAGE, 8, 80)), []
    engine.add(0, Job([1] * 3, SamplingParams(), 70))
    for _ in range(7):
        engine.step()
        used.append(engine.stats().num_used_pages)
    assert used == [1, 1, 2, 2, 2, 2, 3]


@pytest.mark.parametrize("num_snapshots", [0, 8])
@pytest.mark.parametrize("runs_ahead", [False, True])
def test_what_is_reused(num_snapshots, runs_ahead):
    engine = make_core(Capacity(4, 40, PAGE, 64, 160, True, num_snapshots), runs_ahead=runs_ahead)
    prompt = [*range(1, 19)]
    assert run(engine, prompt, prompt, prompt, count=12) == [0, 16, 16]
    assert run(engine, prompt + alone(prompt, 12) + [1, 2])[0] >= 16 + PAGE * (STOP not in alone(prompt, 12))
    # A recurrent state is kept where two prompts have parted, for the third.
    assert [run(engine, prompt[:9] + [token] * 9) for token in (20, 21)] == [[0 if num_snapshots else 8], [8]]


def test_a_request_goes_to_the_server_that_has_its_prefix():
    engine, prompts = make_core(Capacity(4, 40, PAGE, 64, 160, True), 3), [[token] * 41 for token in (1, 2, 3)]
    assert run(engine, *prompts) == [0] * 3 and all(engine.runner.steps[0])
    assert run(engine, *reversed(prompts), prompts[1]) == [40] * 4


def test_a_long_sequence_holds_its_window_and_a_chunk():
    engine, used = make_core(Capacity(2, 100, PAGE, 8, 400, window=5, num_window_pages=100)), []
    engine.add(0, Job([1] * 200, SamplingParams(), 100))
    while engine.busy:
        engine.step()
        used.append(engine.scheduler.servers[0].cache.window.pages.num_used)
    assert used[:25] == [2] + [3] * 24 and set(used[25:-1]) == {2} and used[-1] == 0


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_the_windows_at_which_prompts_resume_outlast_a_long_prompt(runs_ahead):
    engine = make_core(Capacity(2, 200, PAGE, 8, 400, True, window=5, num_window_pages=16), runs_ahead=runs_ahead)
    system = [*range(1, 14)]
    assert [run(engine, system + [token] * 30) for token in (20, 21)] == [[0], [12]]
    assert run(engine, [30] * 300) == [0]
    assert run(engine, system + [22] * 30, system + [20] * 31) == [12, 40]
    # The other layers still have all of the long prompt, but the window from its middle is gone.
    assert run(engine, [30] * 150 + [31])[0] < 148
