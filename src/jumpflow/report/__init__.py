"""One HTML file that shows a fitted model on some tables."""
