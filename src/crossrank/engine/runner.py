"""Carries out the scheduler's steps on one rank. Sampled tokens stay on the device as the next step's inputs."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from crossrank.collectives import all_gather, broadcast
from crossrank.engine.inputs import Inputs, StepInputs
from crossrank.engine.replay import Replayer
from crossrank.engine.sampling import Sampling
from crossrank.engine.scheduler import Step
from crossrank.models.batch import Capacity
from crossrank.models.layers.decoder import Decoder
from crossrank.runtime.group import Group


class Runner:
    def __init__(self, model: Decoder, group: Group, capacity: Capacity) -> None:
        model.allocate(capacity)
        self.model, self.replayer = model, Replayer(group, capacity)
        self.num_servers = group.size // model.shard.num_parts
        self._group, self._server = group, group.rank // model.shard.num_parts
        self._inputs = Inputs(capacity, group.device)
        self._last_tokens = torch.zeros(capacity.num_seats, dtype=torch.int32, device=group.device)
        self._own_row = self._last_tokens[None]

    def launch(self, step: Step, sampling: Sampling) -> Callable[[], list[list[int]]]:
        """Queue a step. The function returned waits for it, and gives each server's last tokens by seat.

        On the CPU, call it before the next launch.
        """
        logits, inputs = self.logits(step, sampling)
        if len(logits):
            logit_scale = self.model.vocabulary.logit_scale
            sampling.choose(logits, logit_scale, inputs.draws, inputs.sample_seats, self._last_tokens)
            if not sampling.greedy and self.model.shard.num_parts > 1:
                broadcast(self._last_tokens, self._group, 0)  # two kinds of processor may round exp differently
        everyones = all_gather(self._own_row, self._group) if self.num_servers > 1 else self._own_row
        on_host, copied = everyones, None
        if everyones.is_cuda:
            on_host = everyones.to("cpu", non_blocking=True)
            copied = torch.cuda.current_stream(everyones.device).record_event()

        def wait() -> list[list[int]]:
            if copied is not None:
                copied.synchronize()
            self._group.check()
            return on_host.tolist()

        return wait

    def logits(self, step: Step, sampling: Sampling) -> tuple[Tensor, StepInputs]:
        """A row for each of this server's chunks that samples. An idle server takes part with no tokens."""
        chunks = step.chunks[self._server]
        size: tuple[int, int] | int | None
        if step.prefill:
            size = self.replayer.prefill_size(sum(stop - start for _, start, stop in chunks), len(chunks))
            inputs = self._inputs.for_prefill(chunks, sampling, size)
        else:
            size = self.replayer.decode_size(len(chunks))
            inputs = self._inputs.for_decode(chunks, sampling, size)
        forward = functools.partial(self._forward, inputs)
        return (forward() if size is None else self.replayer.run(size, forward))[: len(inputs.draws)], inputs

    def _forward(self, inputs: StepInputs) -> Tensor:
        tokens = self._last_tokens[inputs.batch.state_seats] if inputs.batch.starts is None else inputs.tokens
        return self.model(tokens, inputs.batch)
