"""Stable linear modes with a bounded network in feedback, and a noise model."""
