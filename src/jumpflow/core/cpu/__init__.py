"""Batching and matrix products in the forms that XLA compiles well for a CPU."""
