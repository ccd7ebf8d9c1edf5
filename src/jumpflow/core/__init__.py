"""Pure JAX on arrays: events, the loop over them, and the mathematics that models share."""
