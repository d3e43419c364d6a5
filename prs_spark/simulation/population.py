"""A seeded model of genotypes with LD, a realistic frequency spectrum and several ancestries.

The genome is a sequence of independent regions. In a region, founder haplotypes are the leaves of a
coalescent tree and each variant is a mutation on one branch. A sample's haplotype copies a founder
and occasionally switches to another. At a recombination hotspot most switch, and a new tree is drawn.
Ancestries differ in how often they copy each founder.
"""

from dataclasses import dataclass

import numpy as np

from prs_spark.kernels.mosaic import copy_founder_alleles

VARIANTS_PER_REGION = 1024
_FOUNDER_COUNT = 512
_VARIANTS_PER_SEGMENT = 16  # a haplotype can switch founder only between segments
_HOTSPOT_PROBABILITY = 0.2
_BACKGROUND_SWITCH_RATE = 0.04
_FOUNDER_POOL_SIZE = 1 << 16  # resolution of an ancestry's founder distribution


def _simulate_coalescent_branches(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw a coalescent tree of the founders.

    Returns:
        Each branch's clade as a range of founders (branches, 2), and the branch lengths (branches,).
    """
    lineage_counts = np.arange(_FOUNDER_COUNT, 1, -1)
    coalescence_times = np.cumsum(rng.exponential(2 / (lineage_counts * (lineage_counts - 1)))).tolist()
    # Joining neighbours in random order gives Kingman's tree shapes with contiguous clades.
    start_by_stop = list(range(-1, _FOUNDER_COUNT))
    stop_by_start = list(range(1, _FOUNDER_COUNT + 1))
    node_times = [0.0] * _FOUNDER_COUNT
    clades = []
    branch_lengths = []
    for boundary, time in zip(
        (rng.permutation(_FOUNDER_COUNT - 1) + 1).tolist(), coalescence_times, strict=True
    ):
        clade_start = start_by_stop[boundary]
        clade_stop = stop_by_start[boundary]
        clades += [(clade_start, boundary), (boundary, clade_stop)]
        branch_lengths += [time - node_times[clade_start], time - node_times[boundary]]
        stop_by_start[clade_start] = clade_stop
        start_by_stop[clade_stop] = clade_start
        node_times[clade_start] = time
    return np.array(clades), np.array(branch_lengths)


@dataclass(frozen=True)
class SimulatedRegion:
    """The founder haplotypes of one region, and the parameters with which samples copy them."""

    clades: np.ndarray  # (variants, 2): the start and stop of the range of founders that carry each variant
    switch_probabilities: np.ndarray  # (segments,): the probability that a haplotype switches founder
    founder_frequencies: np.ndarray  # (ancestries, founders): how often each founder is copied

    def compute_allele_frequencies(self) -> np.ndarray:
        """Return the expected frequencies (ancestries, variants) of the derived alleles."""
        cumulative_frequencies = np.pad(np.cumsum(self.founder_frequencies, axis=1), ((0, 0), (1, 0)))
        return cumulative_frequencies[:, self.clades[:, 1]] - cumulative_frequencies[:, self.clades[:, 0]]


@dataclass(frozen=True)
class PopulationModel:
    """The parameters of a simulated population. `variants` and `ancestries` are counts."""

    variants: int
    ancestries: int = 1
    fst: float = 0.1
    min_maf: float = 0.01
    missing_rate: float = 0.0
    seed: int = 0

    @property
    def region_count(self) -> int:
        return -(-self.variants // VARIANTS_PER_REGION)

    def simulate_region(self, region_index: int) -> SimulatedRegion:
        """Draw the hotspots, mutations and founder frequencies of a region, from its own random stream."""
        rng = np.random.default_rng([self.seed, 0, region_index])
        variant_count = min(VARIANTS_PER_REGION, self.variants - region_index * VARIANTS_PER_REGION)
        segment_count = -(-variant_count // _VARIANTS_PER_SEGMENT)
        is_hotspot = rng.random(segment_count) < _HOTSPOT_PROBABILITY
        is_hotspot[0] = True
        switch_probabilities = np.where(
            is_hotspot, rng.uniform(0.2, 1, segment_count), _BACKGROUND_SWITCH_RATE
        )
        switch_probabilities[0] = 1
        clades = []
        for tree_segment_count in np.diff([*np.flatnonzero(is_hotspot), segment_count]):
            branch_clades, branch_lengths = _simulate_coalescent_branches(rng)
            clade_frequencies = (branch_clades[:, 1] - branch_clades[:, 0]) / _FOUNDER_COUNT
            branch_lengths *= np.minimum(clade_frequencies, 1 - clade_frequencies) >= self.min_maf
            clades.append(
                rng.choice(
                    branch_clades,
                    tree_segment_count * _VARIANTS_PER_SEGMENT,
                    p=branch_lengths / branch_lengths.sum(),
                )
            )
        founder_frequencies = np.full((self.ancestries, _FOUNDER_COUNT), 1 / _FOUNDER_COUNT)
        if self.ancestries > 1:
            # A Dirichlet draw gives every clade the Balding-Nichols variance fst * p * (1 - p).
            founder_frequencies = rng.dirichlet(
                founder_frequencies[0] * (1 - self.fst) / self.fst, self.ancestries
            )
        return SimulatedRegion(
            np.concatenate(clades)[:variant_count].astype(np.uint16),
            switch_probabilities,
            founder_frequencies,
        )

    def simulate_calls(self, region_index: int, shard_index: int, ancestry_indices: np.ndarray) -> np.ndarray:
        """Return the packed hard calls (variants, bytes) of a region, for samples of `ancestry_indices`.

        `shard_index` selects the random stream, so that different groups of samples are independent.
        """
        region = self.simulate_region(region_index)
        rng = np.random.default_rng([self.seed, 1, region_index, shard_index])
        bytes_per_variant = -(-len(ancestry_indices) // 4)
        quantiles = (np.arange(_FOUNDER_POOL_SIZE) + 0.5) / _FOUNDER_POOL_SIZE
        founder_pool = np.concatenate(
            [np.searchsorted(np.cumsum(frequencies), quantiles) for frequencies in region.founder_frequencies]
        )
        padded_ancestries = np.pad(
            ancestry_indices.astype(np.int64), (0, 4 * bytes_per_variant - len(ancestry_indices))
        )
        pool_offsets = np.tile(
            padded_ancestries.reshape(bytes_per_variant, 4).T.ravel() * _FOUNDER_POOL_SIZE, 2
        )
        copied_founders = np.zeros(8 * bytes_per_variant, np.uint16)
        packed_calls = np.empty((len(region.clades), bytes_per_variant), np.uint8)
        for segment_index, switch_probability in enumerate(region.switch_probabilities):
            switched_indices = np.flatnonzero(
                rng.random(len(copied_founders), np.float32) < switch_probability
            )
            copied_founders[switched_indices] = founder_pool[
                pool_offsets[switched_indices] + rng.integers(_FOUNDER_POOL_SIZE, size=len(switched_indices))
            ]
            segment_rows = slice(
                segment_index * _VARIANTS_PER_SEGMENT, (segment_index + 1) * _VARIANTS_PER_SEGMENT
            )
            copy_founder_alleles(
                copied_founders.reshape(2, 4, bytes_per_variant),
                region.clades[segment_rows],
                packed_calls[segment_rows],
            )
        missing_indices = rng.integers(
            4 * packed_calls.size, size=rng.binomial(4 * packed_calls.size, self.missing_rate)
        )
        packed_calls.reshape(-1)[missing_indices >> 2] |= (3 << 2 * (missing_indices & 3)).astype(np.uint8)
        # The padding calls in the last byte are set to missing.
        packed_calls[:, -1] |= (0xFF00 >> 2 * (4 * bytes_per_variant - len(ancestry_indices))) & 0xFF
        return packed_calls
