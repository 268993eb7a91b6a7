"""DeepEP's tuning record."""

from dataclasses import dataclass


@dataclass
class Config:
    """It tunes nothing here. Its hints are for callers that compare them, since a Buffer allocates what it needs."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return self.num_max_nvl_chunked_recv_tokens * num_ranks * hidden_bytes

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """As in DeepEP, up to 8 ranks need none."""
        return self.num_max_rdma_chunked_recv_tokens * num_ranks * hidden_bytes * (num_ranks > 8)
