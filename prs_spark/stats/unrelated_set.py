"""Selection of a largest set of unrelated samples: a maximum independent set of the kinship graph."""

from collections import defaultdict
from heapq import heapify, heappop, heappush
from itertools import combinations

import numpy as np
import scipy

# A family that remains after the safe selections is solved exactly up to this size.
_MAX_EXACT_FAMILY_SIZE = 100
_MAX_CLIQUE_DEGREE = 30

KinshipGraph = dict[int, set[int]]


def select_unrelated_samples(related_pairs: np.ndarray, priorities: np.ndarray) -> np.ndarray:
    """Return the mask of a largest set of samples that contains none of `related_pairs` (pairs, 2).

    Ties are broken by the higher entry of `priorities`, and then by the lower index. Every excluded sample
    has a relative in the set. Families above `_MAX_EXACT_FAMILY_SIZE` are solved by a greedy heuristic.
    """
    graph: KinshipGraph = defaultdict(set)
    for first_sample, second_sample in related_pairs.tolist():
        graph[first_sample].add(second_sample)
        graph[second_sample].add(first_sample)
    retained_mask = np.ones(len(priorities), bool)
    retained_mask[list(graph)] = False
    _select_by_min_degree(graph, retained_mask, priorities, safe_only=True)
    for family in _find_families(graph):
        if len(family) <= _MAX_EXACT_FAMILY_SIZE:
            retained_mask[_solve_max_independent_set(graph, family)] = True
        else:
            family_graph = {sample: graph[sample] for sample in family}
            _select_by_min_degree(family_graph, retained_mask, priorities, safe_only=False)
    return retained_mask


def _select_by_min_degree(
    graph: KinshipGraph, retained_mask: np.ndarray, priorities: np.ndarray, safe_only: bool
) -> None:
    """Add samples to `retained_mask` by ascending degree, removing them and their relatives from `graph`.

    With `safe_only`, a sample is selected only if its relatives form a clique, which guarantees that it
    belongs to a maximum independent set.
    """

    def make_heap_entry(sample: int) -> tuple[int, float, int]:
        return len(graph[sample]), -priorities[sample], sample

    heap = list(map(make_heap_entry, graph))
    heapify(heap)
    while heap:
        degree, _, sample = heappop(heap)
        if sample not in graph or degree != len(graph[sample]):
            continue
        if safe_only and (
            degree > _MAX_CLIQUE_DEGREE or any(b not in graph[a] for a, b in combinations(graph[sample], 2))
        ):
            continue
        retained_mask[sample] = True
        removed_samples = {sample, *graph[sample]}
        remaining_relatives = set[int]().union(*map(graph.pop, removed_samples)) - removed_samples
        for relative in remaining_relatives:
            graph[relative] -= removed_samples
            heappush(heap, make_heap_entry(relative))


def _find_families(graph: KinshipGraph) -> list[list[int]]:
    """Return the connected components of `graph`, as sorted lists of samples."""
    components = scipy.cluster.hierarchy.DisjointSet(sorted(graph))
    for sample, relatives in graph.items():
        for relative in relatives:
            components.merge(sample, relative)
    return list(map(sorted, components.subsets()))


def _solve_max_independent_set(graph: KinshipGraph, family: list[int]) -> np.ndarray:
    """Return a maximum independent set of the samples in `family`, by integer linear programming."""
    samples = np.array(family)
    pair_masks = [np.isin(samples, [a, b]) for a in family for b in graph[a] if a < b]
    ones = np.ones(len(samples))
    one_per_pair = scipy.optimize.LinearConstraint(np.array(pair_masks, float), ub=1)
    solution = scipy.optimize.milp(-ones, integrality=ones, bounds=(0, 1), constraints=one_per_pair)
    return samples[solution.x > 0.5]
