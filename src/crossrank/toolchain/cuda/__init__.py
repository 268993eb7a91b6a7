"""Triton: a card's limits, device functions, and launches through the driver."""
