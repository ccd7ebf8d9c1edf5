"""The experiments that `jumpflow reproduce` runs."""
