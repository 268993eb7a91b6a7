"""Model families, built from layers that each load their own shard."""
