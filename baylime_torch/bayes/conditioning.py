"""Conditioning a Gaussian on linear observations."""

import torch
from torch import Tensor


def add_to_diagonal(matrix: Tensor, values: Tensor | float) -> Tensor:
    """Add to a square matrix's diagonal in place, and return the matrix."""
    matrix.diagonal().add_(values)
    return matrix


def gram_root(rows: Tensor) -> Tensor:
    """Return R (min(N, S), S) with RᵀR = XᵀX, for X (N, S) of any rank."""
    if len(rows) <= rows.shape[1]:
        return rows
    gram = rows.T @ rows
    return torch.linalg.cholesky(add_to_diagonal(gram, 1e-12 * gram.trace() + 1e-300)).T


def conditioned(prior: Tensor, root: Tensor, noise: Tensor | float) -> Tensor:
    """Return (prior⁻¹ + RᵀR / noise)⁻¹, (S, S), at a cost of S² for each row of R.

    The prior covariance may be singular.
    """
    cross = root @ prior
    factor = torch.linalg.cholesky(add_to_diagonal(cross @ root.T, noise))
    explained = torch.linalg.solve_triangular(factor, cross, upper=False)
    return prior - explained.T @ explained
