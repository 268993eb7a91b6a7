import random

import pytest

from crossrank.engine.scheduler import Request, Scheduler
from crossrank.models.batch import Capacity

STOP = 0


def next_token(request, position):
    return random.Random(f"{request.index} {position}").randrange(12)


def expected_tokens(request):
    tokens = [next_token(request, len(request.prompt) + n) for n in range(request.max_new_tokens)]
    return tokens[: tokens.index(STOP) + 1] if STOP in tokens else tokens


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("num_servers", [1, 3])
def test_each_request_runs_once_in_order_on_pages_of_its_own(num_servers, runs_ahead):
    rng, capacity = random.Random(0), Capacity(num_seats=16, num_pages=40, page_size=4, prefill_chunk=10, context=160)
    requests = [Request(index, [1] * rng.randint(1, 30), rng.randint(1, 20)) for index in range(300)]
    scheduler = Scheduler(capacity, num_servers, {STOP})
    scheduler.waiting.extend(requests)
    caches, last_tokens = [{} for _ in range(num_servers)], [[None] * 16 for _ in range(num_servers)]
    queued, largest_batch = [], 0
    while (step := scheduler.plan()) or queued:
        for cache, tokens, chunks in zip(caches, last_tokens, step.chunks if step else [], strict=False):
            assert sum(stop - start for _, start, stop in chunks) <= (10 if step.prefill else 16)
            largest_batch = max(largest_batch, len(chunks))
            for request, start, stop in chunks:
                places = [(request.pages[position // 4], position % 4) for position in range(stop)]
                assert [cache[place] for place in places[:start]] == [(request.index, n) for n in range(start)]
                cache.update((places[position], (request.index, position)) for position in range(start, stop))
                assert step.prefill or tokens[request.seat] == next_token(request, start)
                tokens[request.seat] = next_token(request, stop)
        if step:
            queued.append((step, [list(tokens) for tokens in last_tokens]))
        if len(queued) > runs_ahead or not step:
            scheduler.record(*queued.pop(0))
    assert [request.tokens for request in requests] == [expected_tokens(request) for request in requests]
    assert all(r.finish_reason == ("stop" if r.tokens[-1] == STOP else "length") for r in requests)
    assert largest_batch > 4 and all(caches)


def test_a_finished_request_makes_room_while_the_others_go_on():
    scheduler = Scheduler(Capacity(2, 8, 16, 16, 128), 1, ())
    scheduler.waiting.extend([Request(0, [1], 4), Request(1, [1], 2), Request(2, [1], 2)])
    steps = [(step.prefill, [chunk.request.index for chunk in step.chunks[0]]) for step in iter(scheduler.plan, None)]
    assert steps == [(True, [0, 1]), (False, [0, 1]), (True, [2]), (False, [0, 2]), (False, [0])]
