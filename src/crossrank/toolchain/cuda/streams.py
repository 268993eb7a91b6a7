"""Streams that last as long as the process."""

import functools

import torch


@functools.cache
def stream_for(purpose: str, device: torch.device) -> torch.cuda.Stream:
    """Each purpose has its own, so that one's work never queues behind another's."""
    return torch.cuda.Stream(device)
