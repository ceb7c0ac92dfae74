"""NumPy operations on ragged arrays, which are stored flat with a count or a segment index for each part."""

import numpy as np


def get_starts(counts: np.ndarray) -> np.ndarray:
    """Return the exclusive cumulative sum of `counts`: [2, 3, 1] gives [0, 2, 5]."""
    return counts.cumsum() - counts


def expand_ranges(starts: np.ndarray | int, counts: np.ndarray) -> np.ndarray:
    """Concatenate `range(start, start + count)` for each entry of `starts` and `counts`."""
    return np.repeat(starts - get_starts(counts), counts) + np.arange(counts.sum())


def label_segments(counts: np.ndarray) -> np.ndarray:
    """Return each element's segment index, for segments of `counts` elements: [2, 1] gives [0, 0, 1]."""
    return np.repeat(np.arange(len(counts)), counts)


def rank_in_segments(segments: np.ndarray) -> np.ndarray:
    """Return each element's index within its segment, for ascending `segments`: [0, 0, 3] gives [0, 1, 0]."""
    return np.arange(len(segments)) - get_starts(np.bincount(segments))[segments]


def select_best(segments: np.ndarray, values: np.ndarray, count: int | np.ndarray = 1) -> np.ndarray:
    """Return the indexes of the `count` largest `values` in each of `segments`, by segment and then best first.

    `count` is a scalar, or one limit for each segment index. Ties go to the earlier element.
    """
    if np.isscalar(count) and count == 1:
        return _find_maxima(segments, values)
    order = np.lexsort((-values, segments))
    sorted_segments = segments[order]
    return order[rank_in_segments(sorted_segments) < (count if np.isscalar(count) else np.take(count, sorted_segments))]


def _find_maxima(segments: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the index of each nonempty segment's first maximum, in linear time. As in a sort, NaN comes last."""
    values = np.asarray(values, float)  # `ufunc.at` is only fast if the types match
    maxima = np.full(segments.max(initial=-1) + 1, np.nan)
    np.fmax.at(maxima, segments, values)
    indexes = np.flatnonzero((values == maxima[segments]) | np.isnan(maxima)[segments])
    first_indexes = np.full(len(maxima), len(values))
    np.minimum.at(first_indexes, segments[indexes], indexes)
    return first_indexes[first_indexes < len(values)]


def standardize_segments(segments: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Scale `values` to a mean of 0 and a variance of 1 in each of `segments`. A constant segment becomes 0."""
    counts = np.maximum(np.bincount(segments), 1)
    means = np.bincount(segments, values) / counts
    centered = values - means[segments]
    deviations = np.sqrt(np.bincount(segments, centered * centered) / counts)
    is_constant = deviations <= 1e-6 * np.abs(means)
    return centered / np.where(is_constant, np.inf, deviations)[segments]
