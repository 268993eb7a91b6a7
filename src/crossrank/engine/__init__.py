"""Text generation across ranks."""

from crossrank.engine.handle import Handle
from crossrank.engine.llm import LLM
from crossrank.engine.outputs import Logprob, Output, Piece
from crossrank.engine.params import SamplingParams

__all__ = ["Handle", "LLM", "Logprob", "Output", "Piece", "SamplingParams"]
