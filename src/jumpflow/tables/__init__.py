"""Readers and writers: files and frames to `Records`, and results back. No JAX."""
