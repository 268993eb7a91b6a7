"""Products with quantised weights on the CPU."""
