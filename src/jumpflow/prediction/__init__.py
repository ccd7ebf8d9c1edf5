"""The `Predictor` protocol, its implementations, and the operations defined on it."""
