"""Conditioning a Gaussian on linear observations."""

import torch
from torch import Tensor


def add_to_diagonal(matrix: Tensor, values: Tensor | float) -> Tensor:
    """Add to the diagonal of square matrices in place, and return them."""
    matrix.diagonal(dim1=-2, dim2=-1).add_(values)
    return matrix


def jittered_root(gram: Tensor) -> Tensor:
    """Return upper triangular R with RᵀR ≈ gram, for an (S, S) Gram matrix of any rank."""
    jitter = 1e-13 * gram.trace() + 1e-100
    return torch.linalg.cholesky(add_to_diagonal(gram.clone(), jitter)).T


def conditioned(prior: Tensor, root: Tensor, noise: Tensor | float) -> Tensor:
    """Return (prior⁻¹ + RᵀR / noise)⁻¹, (S, S), at a cost of S² for each row of R.

    The prior covariance may be singular.
    """
    cross = root @ prior
    factor = torch.linalg.cholesky(add_to_diagonal(cross @ root.T, noise))
    explained = torch.linalg.solve_triangular(factor, cross, upper=False)
    return prior - explained.T @ explained
