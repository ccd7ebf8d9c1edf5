"""Records in the user's units, their scaling, and event timelines. No JAX."""
