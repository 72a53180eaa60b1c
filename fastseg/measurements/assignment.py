"""Maximum-weight matching of a sparse bipartite graph, one connected component at a time."""

import itertools

import numpy as np

from fastseg import kernels

_MAX_DENSE_CELLS = 1 << 16


def select_optimal_edges(
    sources: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the indices of the edges that share no node and have the largest sum of `weights`.

    Edges are distinct, and `weights` lie in [1, 2].
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    if not len(weights):
        return np.empty(0, np.int64)
    offset = sources.max() + 1
    node_count = offset + targets.max() + 1
    graph = coo_array((weights, (sources, targets + offset)), (node_count, node_count))
    groups = connected_components(graph, directed=False)[1][sources]
    order = np.lexsort((-weights, groups))
    bounds = np.flatnonzero(np.diff(groups[order], prepend=-1, append=-1))
    rows, row_counts = _number_within_groups(sources[order], bounds)
    columns, column_counts = _number_within_groups(targets[order], bounds)
    is_star = np.minimum(row_counts, column_counts) == 1  # its heaviest edge is the solution
    selected = [order[bounds[:-1][is_star]]]
    spans = itertools.pairwise(bounds.tolist())
    shapes = zip(row_counts.tolist(), column_counts.tolist(), strict=True)
    for span, shape in itertools.compress(zip(spans, shapes, strict=True), ~is_star):
        edges = slice(*span)
        assign = _assign_dense if shape[0] * shape[1] <= _MAX_DENSE_CELLS else _assign_sparse
        assigned = assign(rows[edges], columns[edges], weights[order[edges]], shape)
        selected.append(order[edges][assigned[rows[edges]] == columns[edges]])
    return np.sort(np.concatenate(selected))


def _number_within_groups(nodes: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's index among those of its group, and each group's node count."""
    groups = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
    distinct, indices = np.unique(groups << 32 | nodes, return_inverse=True)
    counts = np.bincount(distinct >> 32)
    return indices - (np.cumsum(counts) - counts)[groups], counts


def _assign_dense(
    rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """Return each row's column. An unmatched row gets -1, or a column that it has no edge to."""
    from scipy.optimize import linear_sum_assignment

    matrix, assigned = np.zeros(shape), np.full(shape[0], -1)
    matrix[rows, columns] = weights
    matched_rows, matched_columns = linear_sum_assignment(matrix, maximize=True)
    assigned[matched_rows] = matched_columns
    return assigned


def _assign_sparse(
    rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """As `_assign_dense`. SciPy's sparse solver takes quadratic time on one large group."""
    order = rows.argsort(kind="stable")
    offsets = rows[order].searchsorted(np.arange(shape[0] + 1))
    # In raster order, each row of a chain could search all the rows before it.
    row_order = np.random.default_rng(0).permutation(shape[0])
    return kernels.assignment.assign_rows(
        offsets, columns[order], weights[order], row_order, shape[1]
    )
