"""The neural forecasters and classifiers."""
