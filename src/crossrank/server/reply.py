"""Runs an order's jobs for as long as their client stays, and sends the answer whole or as server-sent events."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Mapping
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from crossrank.engine import Handle
from crossrank.engine.client import Client
from crossrank.engine.handle import Reader, prompt_logprobs_so_far, watching
from crossrank.engine.wakers import waker
from crossrank.server.errors import ApiError, json_response, to_json
from crossrank.server.metrics import Metrics
from crossrank.server.order import Order, Progress


class Reply(Response):
    """The ranks never wait for a client: its tokens gather in their handles, and go out in longer pieces."""

    def __init__(
        self, order: Order, client: Client, model: str, metrics: Metrics, arrival: float, headers: Mapping[str, str]
    ) -> None:
        super().__init__()
        self._order, self._client, self._model, self._metrics = order, client, model, metrics
        self._arrival, self._own_headers = arrival, dict(headers)
        self._first_tokens: dict[int, float] = {}
        self._open, self._changed, self._changes = set(range(len(order.jobs))), asyncio.Event(), set[int]()
        self._wake = waker(self._changed)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            handles = self._client.submit(self._order.jobs, live=self._order.body.stream)
        except Exception as error:
            return await self._failure(error).response()(scope, receive, send)
        with contextlib.ExitStack() as stack:
            for index, handle in enumerate(handles):
                stack.callback(self._close, index, handle)
                stack.enter_context(watching(handle, functools.partial(self._note_change, index, handle)))
                if handle.done():
                    self._note_change(index, handle)
            answer = (
                self._stream(handles, send) if self._order.body.stream else self._whole(handles, scope, receive, send)
            )
            tasks = [asyncio.create_task(answer), asyncio.create_task(_disconnection(receive))]
            for task in tasks:
                stack.callback(task.cancel)
            for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                task.result()

    def _note_change(self, index: int, handle: Handle) -> None:
        """In the engine's thread."""
        self._first_tokens.setdefault(index, time.monotonic())
        if self._order.body.stream or handle.done():
            self._changes.add(index)
            self._wake()

    async def _next_changes(self) -> list[int]:
        await self._changed.wait()
        self._changed.clear()
        return sorted({self._changes.pop() for _ in range(len(self._changes))} & self._open)

    def _close(self, index: int, handle: Handle) -> None:
        if index in self._open:
            self._open.remove(index)
            handle.cancel()
            output = None
            with contextlib.suppress(Exception):  # which the client is told of, if it is still there
                output = handle.result()
            self._metrics.note_end(output, self._arrival, self._first_tokens.get(index, time.monotonic()))

    async def _whole(self, handles: list[Handle], scope: Scope, receive: Receive, send: Send) -> None:
        try:
            while self._open:
                for index in await self._next_changes():
                    self._close(index, handles[index])
                    handles[index].result()
        except Exception as error:
            return await self._failure(error).response()(scope, receive, send)
        # Long lists of log-probabilities take a while to write out, and the other streams go on meanwhile.
        is_long = self._order.jobs[0].params.logprobs is not None
        response = await asyncio.to_thread(self._write_whole, handles) if is_long else self._write_whole(handles)
        await response(scope, receive, send)

    def _write_whole(self, handles: list[Handle]) -> Response:
        outputs = [handle.result() for handle in handles]
        choices = [
            {"index": index, **choice.whole(Progress(out.text, out.logprobs, out.prompt_logprobs, out.finish_reason))}
            for index, (choice, out) in enumerate(zip(self._order.choices, outputs, strict=True))
        ]
        return json_response(self._order.envelope(self._model, choices, outputs), headers=self._own_headers)

    async def _stream(self, handles: list[Handle], send: Send) -> None:
        async def write(events: list[Any], end: str = "") -> None:
            text = "".join(f"data: {to_json(event)}\n\n" for event in events) + end
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not end})

        headers = {"content-type": "text/event-stream", "cache-control": "no-cache", **self._own_headers}
        raw_headers = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
        readers, last = [Reader(handle) for handle in handles], []
        try:
            while self._open:
                chunks = [c for n in await self._next_changes() for c in self._chunks(n, handles[n], readers[n])]
                if chunks:
                    await write([self._order.envelope(self._model, [chunk]) for chunk in chunks])
            if self._order.body.stream_options.include_usage:
                last = [self._order.envelope(self._model, [], [handle.result() for handle in handles])]
        except Exception as error:
            last = [self._failure(error).body]
        await write(last, "data: [DONE]\n\n")

    def _chunks(self, index: int, handle: Handle, reader: Reader) -> list[dict[str, Any]]:
        piece, finish_reason = reader.read(), None
        if reader.finished:
            finish_reason = handle.result().finish_reason
            self._close(index, handle)
        elif piece is None:
            return []
        logprobs = None if self._order.jobs[index].params.logprobs is None else getattr(piece, "logprobs", [])
        progress = Progress(piece or "", logprobs, prompt_logprobs_so_far(handle), finish_reason)
        return [{"index": index, **chunk} for chunk in self._order.choices[index].chunks(progress)]

    def _failure(self, error: Exception) -> ApiError:
        return ApiError(503 if self._client.failure else 500, str(error))


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
