"""Maximum-weight bipartite matching by shortest augmenting paths, on a sparse graph."""

import heapq

import numpy as np
from numba import float64, int64

from fastseg.kernels.compiler import kernel, make_readonly_type

_INDICES = make_readonly_type(int64)


@kernel(_INDICES, _INDICES, make_readonly_type(float64), _INDICES, int64)
def assign_rows(
    offsets: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    row_order: np.ndarray,
    column_count: int,
) -> np.ndarray:
    """Return each row's column, given the rows' edges in CSR form.

    A row that stays unmatched gets its private column `column_count + row`, of weight 0. Each
    search resets only the columns that it visited, so its cost does not depend on the graph's size.
    """
    row_count = len(row_order)
    assigned, row_potentials = np.full(row_count, -1), np.zeros(row_count)
    size = column_count + row_count
    owners, predecessors, prices = np.full(size, -1), np.full(size, -1), np.zeros(size)
    distances, is_final = np.full(size, np.inf), np.zeros(size, np.bool_)
    visited = np.empty(size, np.int64)
    for first_row in row_order:
        heap = [(np.inf, 0, 0)]  # a sentinel, which also gives the list its type
        row, distance, visited_count, column = first_row, 0.0, 0, 0
        while row >= 0:
            for edge in range(offsets[row], offsets[row + 1] + 1):
                is_private = edge == offsets[row + 1]
                column = column_count + row if is_private else columns[edge]
                weight = 0.0 if is_private else weights[edge]
                candidate = distance + prices[column] - row_potentials[row] - weight
                if candidate < distances[column] and not is_final[column]:
                    if distances[column] == np.inf:
                        visited[visited_count] = column
                        visited_count += 1
                    distances[column], predecessors[column] = candidate, row
                    # Among equal distances a free column comes first, since it ends the search.
                    heapq.heappush(heap, (candidate, int(owners[column] >= 0), column))
            distance, _, column = heapq.heappop(heap)
            while is_final[column]:
                distance, _, column = heapq.heappop(heap)
            is_final[column], row = True, owners[column]
        row_potentials[first_row] += distance
        for other in visited[:visited_count]:
            if is_final[other] and other != column:
                prices[other] += distance - distances[other]
                row_potentials[owners[other]] += distance - distances[other]
            distances[other], is_final[other] = np.inf, False
        while column >= 0:
            row = predecessors[column]
            owners[column] = row
            column, assigned[row] = assigned[row], column
    return assigned
