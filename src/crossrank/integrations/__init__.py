"""Crossrank inside other libraries."""
