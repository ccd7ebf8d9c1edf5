"""Models written as equations in the user's units, with random effects and optional neural terms."""
