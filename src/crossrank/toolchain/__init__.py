"""How Python becomes machine code, and the only code that uses private interfaces of PyTorch, Numba or Triton."""
