"""The predictor for a population model: it conditions each subject's parameters on that subject's earlier readings."""
