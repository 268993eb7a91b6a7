"""Layers that each load their own shard."""
