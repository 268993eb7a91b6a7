"""NCCL EP's Python interfaces: `core` and `ep` for nccl4py's, and `nccl_wrapper` for the earlier one over ctypes."""
