"""The Python interface: fit on tables, then forecast or classify."""
