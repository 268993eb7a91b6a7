"""DeepEP's Python interface, over `ExpertParallel`. docs/deep-ep.md says what differs."""

import torch

from crossrank.compat.deep_ep._config import Config
from crossrank.compat.deep_ep.buffer import Buffer
from crossrank.compat.deep_ep.elastic import ElasticBuffer, EPHandle
from crossrank.compat.deep_ep.utils import EventHandle, EventOverlap

topk_idx_t = torch.int64

__all__ = ["Buffer", "Config", "EPHandle", "ElasticBuffer", "EventHandle", "EventOverlap", "topk_idx_t"]
