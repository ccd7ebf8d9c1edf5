"""Fitting stacked models to batches of events."""
