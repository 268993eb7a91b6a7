"""Numba: its cache, vector intrinsics, threads, and tapes that replay native calls."""
