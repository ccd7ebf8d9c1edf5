"""Fitting state-space models by the prediction-error method."""
