"""The predictor for an ensemble of recursive filters on the engine, with intervals calibrated on held-out data."""
