"""Fitters that use second-order methods in float64: marginal likelihood for mechanistic models."""
