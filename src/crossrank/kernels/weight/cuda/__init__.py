"""Products with quantised weights in Triton: `vectors` for a token or two, and `matrices` for more."""
