"""Arithmetic for grids and tiles on the host. Triton's own functions also serve in kernels, and take 2 µs a call."""


def cdiv(count: int, unit: int) -> int:
    return -(-count // unit)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length() if count > 0 else 0
