"""The HTTP service: a JSON API over one fitted model, and the explorer that uses it."""
