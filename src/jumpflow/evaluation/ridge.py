"""Ridge regression with the penalty chosen by leave-one-out error."""

import numpy as np

PENALTIES = np.geomspace(1e-6, 10, 15)


def fit_predict_ridge(inputs: np.ndarray, target: np.ndarray, new_inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the predictions for `new_inputs`, and the leave-one-out errors on the training rows."""
    center, scale = inputs.mean(0), np.where(inputs.std(0) > 1e-6, inputs.std(0), np.inf)
    left, singular_values, right = np.linalg.svd((inputs - center) / scale, full_matrices=False)
    denominators, centered = singular_values**2 + len(target) * PENALTIES[:, None], target - target.mean()
    shrinkage, projection = singular_values**2 / denominators, left.T @ centered
    leverage = shrinkage @ (left**2).T + 1 / len(target)
    errors = (centered - shrinkage * projection @ left.T) / np.maximum(1 - leverage, 1e-9)
    best = np.argmin((errors**2).mean(1))
    weights = right.T @ (singular_values * projection / denominators[best])
    return target.mean() + np.clip((new_inputs - center) / scale, -10, 10) @ weights, errors[best]
