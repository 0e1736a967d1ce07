"""Grouping images into encounters, within which a match is trivial and must not be scored.

An encounter is one sighting of a subject: a burst, a video or a visit. Copies of an image are always one encounter.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tfrecords_tools.common.columns import ENCOUNTER_COLUMNS, find_columns
from tfrecords_tools.images.signatures import compute_thumbnail_vectors
from tpu_training.data.components import EdgeList, find_connected_components
from tpu_training.data.vectors import compute_paired_cosines, l2_normalize
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.items import Items, concatenate_items
from tpu_training.formats.label_codes import encode_labels, group_indices
from tpu_training.search.knn import find_nearest_neighbours

NO_GROUP = "none"
"""A value of `group` with which only copies share an encounter."""

SAME_ID_COSINE, COPY_COSINE = 0.999, 0.9999
"""The minimum cosines at which two vectors are of one image: with equal ids, and with any ids."""
COPY_CORRELATION, FRAME_CORRELATION = 0.9995, 0.96
"""The minimum thumbnail correlations of copies, and of near-identical frames (shifted by up to about 5%)."""

# Finding bursts from vectors alone. A distance is 1 − cosine.
MAX_BURST_DISTANCE, BURST_DISTANCE_RATIO, MIN_BURST_PAIRS = 0.1, 0.25, 10
SAMPLED_LABEL_COUNT, SAMPLED_IMAGES_PER_LABEL = 500, 64

MAX_DENSE_CLASS_SIZE, EDGES_PER_IMAGE = 1024, 16
MAX_BURST_SEARCH_SIZE = 20_000
"""The search for frames is quadratic, so a larger set's bursts come from its encounter column alone."""

VectorReader = Callable[[np.ndarray], np.ndarray]


@dataclass
class Encounters:
    codes: list[np.ndarray]
    """For each set of images, each image's encounter. The sets share one numbering."""
    column: str | None
    merged_frame_count: int
    """How many images were put in an encounter for being near-identical to another."""

    def __str__(self) -> str:
        rules = [f"column {self.column}"] if self.column else []
        rules += [f"{self.merged_frame_count:,} near-identical frames"] if self.merged_frame_count else []
        return f"encounters from {' and '.join(rules)}" if rules else "each distinct image is its own encounter"


def find_encounters(sets: Sequence[Items], group: str | None = None, option: str = "--group") -> Encounters:
    """`group` names the column of encounters. Unset, it is the first of `ENCOUNTER_COLUMNS` that has values.

    An image with no encounter given joins the near-identical frames that share its label.
    """
    if len(sets) == 2 and sets[0] is sets[1]:
        encounters = find_encounters(sets[:1], group, option)
        return Encounters(encounters.codes * 2, encounters.column, encounters.merged_frame_count)
    items, starts = concatenate_items(sets), np.cumsum([0, *map(len, sets)])
    column, column_codes = _find_encounter_column(items, group), np.full(len(items), -1)
    if column and group:
        (column_codes,) = encode_labels([cell for each in sets for cell in each.get_column(group, option)])
    elif column:
        (column_codes,) = encode_labels(items.columns[column])

    edges = [link_equal_codes(column_codes), *_link_same_images(sets, starts)]
    if items.signatures is not None:
        digests = items.signatures["digest"]
        edges.append(link_equal_codes(np.where(digests == b"", -1, np.unique(digests, return_inverse=True)[1])))
    is_unassigned = (column_codes < 0) & (group != NO_GROUP)
    copies, frames = _link_copies_and_frames(sets, items, starts, is_unassigned)
    codes = find_connected_components(len(items), [*edges, copies, frames])
    return Encounters(np.split(codes, starts[1:-1]), column, len(np.unique(frames)))


def read_encounter_edges(items: Items, group: str | None) -> tuple[str | None, EdgeList]:
    """Returns the encounter column and the edges that it defines. Labels are not read."""
    column = _find_encounter_column(items, group)
    return column, link_equal_codes(
        encode_labels(items.get_column(column, "--group"))[0] if column else np.full(len(items), -1)
    )


def find_bursts(embeddings: Embeddings, group: str | None = None) -> np.ndarray:
    """One code for the images of an encounter, and for near-identical frames. Labels are not read."""
    edges = [read_encounter_edges(embeddings, group)[1]]
    if embeddings.signatures is not None and len(embeddings) <= MAX_BURST_SEARCH_SIZE:
        thumbnails = compute_thumbnail_vectors(embeddings.signatures["sketch"])
        first, second = _find_similar_pairs(l2_normalize(thumbnails), FRAME_CORRELATION)[0]
        edges.append((first, second))
    return find_connected_components(len(embeddings), edges)


def find_frames(items: Items) -> np.ndarray:
    """One code for the different boxes in one image file. Any other row has a code of its own."""
    rows = np.arange(len(items))
    if items.keys is None or not (has_box := np.char.find(items.keys, b"@") >= 0).any():
        return rows
    is_first_of_its_box = np.isin(rows, np.unique(items.keys, return_index=True)[1])
    files = np.unique(np.char.partition(items.keys, b"@")[:, 0], return_inverse=True)[1]
    return np.where(has_box & is_first_of_its_box, len(items) + files, rows)


def find_near_duplicates(embeddings: Embeddings, nearest_rows: np.ndarray) -> EdgeList:
    """Returns the distinct pairs of an image and its nearest neighbour that are copies, even if resized."""
    rows = np.arange(len(embeddings))
    is_copy = compute_paired_cosines(embeddings.vectors, rows, embeddings.vectors, nearest_rows) >= COPY_COSINE
    if embeddings.signatures is not None:
        thumbnails = compute_thumbnail_vectors(embeddings.signatures["sketch"])
        is_copy |= compute_paired_cosines(thumbnails, rows, thumbnails, nearest_rows) >= COPY_CORRELATION
    first, second = np.unique(
        np.sort([rows, nearest_rows], axis=0)[:, is_copy & (rows != nearest_rows) & (nearest_rows >= 0)], axis=1
    )
    return first, second


def _find_encounter_column(items: Items, group: str | None) -> str | None:
    default_column = next(
        (name for name in find_columns(items.columns, ENCOUNTER_COLUMNS) if any(items.columns[name])), None
    )
    return None if group == NO_GROUP else group or default_column


def find_self_rows(query: Embeddings, index: Embeddings) -> np.ndarray:
    """Each query's row in the index, or −1. An id alone is not enough: two directories can both hold a 1.jpg."""
    if set(query.ids).isdisjoint(index.ids):
        return np.full(len(query), -1)
    rows_by_id = {id_: row for row, id_ in enumerate(index.ids)}
    rows = np.array([rows_by_id.get(id_, -1) for id_ in query.ids])
    shared = np.flatnonzero(rows >= 0)
    is_same = compute_paired_cosines(query.vectors, shared, index.vectors, rows[shared]) >= SAME_ID_COSINE
    if query.signatures is not None and index.signatures is not None:
        is_same |= query.signatures["digest"][shared] == index.signatures["digest"][rows[shared]]
    rows[shared[~is_same]] = -1
    return rows


def find_copy_rows(query: Embeddings, index: Embeddings) -> np.ndarray:
    """As `find_self_rows`, but the same file under another id counts too."""
    rows = find_self_rows(query, index)
    if query.signatures is not None and index.signatures is not None:
        rows_by_digest = {digest: row for row, digest in enumerate(index.signatures["digest"].tolist())}
        by_digest = np.array([rows_by_digest.get(digest, -1) for digest in query.signatures["digest"].tolist()])
        rows = np.where(rows >= 0, rows, by_digest)
    return rows


def link_equal_codes(codes: np.ndarray) -> EdgeList:
    """Returns edges that connect the rows with equal codes, other than −1."""
    order = np.argsort(codes, kind="stable")
    is_linked = (codes[order[1:]] == codes[order[:-1]]) & (codes[order[1:]] >= 0)
    return order[:-1][is_linked], order[1:][is_linked]


def _link_same_images(sets: Sequence[Items], starts: np.ndarray) -> Iterator[EdgeList]:
    for other, start in zip(sets[1:], starts[1:], strict=False):
        if isinstance(sets[0], Embeddings) and isinstance(other, Embeddings):
            rows = find_self_rows(sets[0], other)
            yield np.flatnonzero(rows >= 0), start + rows[rows >= 0]


def _link_copies_and_frames(
    sets: Sequence[Items], items: Items, starts: np.ndarray, is_unassigned: np.ndarray
) -> tuple[EdgeList, EdgeList]:
    """Copies, and near-identical frames, within each label that the first set has."""
    (labels,) = encode_labels(items.labels)
    classes = _group_rows_by_class(labels, included_labels=labels[: starts[1]])
    vectors = [each.vectors for each in sets if isinstance(each, Embeddings)]
    signatures = items.signatures
    if signatures is not None and (signatures["sketch"].any() or not vectors):
        read_vectors: VectorReader = lambda rows: l2_normalize(compute_thumbnail_vectors(signatures["sketch"][rows]))  # noqa: E731
        copy_cosine, frame_cosine = COPY_CORRELATION, FRAME_CORRELATION
    elif vectors:
        read_vectors = _make_vector_reader(vectors, starts)
        copy_cosine, frame_cosine = (
            COPY_COSINE,
            _estimate_burst_threshold(read_vectors, classes) if is_unassigned.any() else COPY_COSINE,
        )
    else:
        classes = []
    copies, frames = [np.zeros((2, 0), int)], [np.zeros((2, 0), int)]
    for members in classes:
        pairs, cosines = _find_similar_pairs(
            read_vectors(members), frame_cosine if is_unassigned[members].any() else copy_cosine
        )
        if len(cosines):
            pairs, is_copy = members[pairs], cosines >= copy_cosine
            copies.append(pairs[:, is_copy])
            frames.append(pairs[:, ~is_copy & is_unassigned[pairs].any(axis=0)])
    (copy, original), (frame, neighbour) = np.hstack(copies), np.hstack(frames)
    return (copy, original), (frame, neighbour)


def _group_rows_by_class(labels: np.ndarray, included_labels: np.ndarray) -> list[np.ndarray]:
    """The rows, ascending, of each of `included_labels` that has several."""
    rows = np.flatnonzero(np.isin(labels, included_labels) & (labels >= 0))
    return [rows[members] for members in group_indices(labels[rows]) if len(members) > 1]


def _make_vector_reader(vectors: list[np.ndarray], starts: np.ndarray) -> VectorReader:
    def read_vectors(rows: np.ndarray) -> np.ndarray:
        cuts = np.searchsorted(rows, starts)
        parts = [part[rows[cuts[n] : cuts[n + 1]] - starts[n]] for n, part in enumerate(vectors)]
        return l2_normalize(np.concatenate(parts))

    return read_vectors


def _find_similar_pairs(unit_vectors: np.ndarray, min_cosine: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the row pairs with a cosine of at least `min_cosine`, shaped (2, pairs), and their cosines."""
    if len(unit_vectors) <= MAX_DENSE_CLASS_SIZE:
        cosines = unit_vectors @ unit_vectors.T
        first, second = np.nonzero(cosines >= min_cosine)
        cosines = cosines[first, second]
    else:
        neighbours = find_nearest_neighbours(unit_vectors, unit_vectors, EDGES_PER_IMAGE, "numpy")
        first, ranks = np.nonzero(neighbours.scores >= min_cosine)
        second, cosines = neighbours.rows[first, ranks], neighbours.scores[first, ranks]
    is_pair = first != second
    return np.array([first[is_pair], second[is_pair]]), cosines[is_pair]


def _estimate_burst_threshold(read_vectors: VectorReader, classes: list[np.ndarray]) -> float:
    """Returns the minimum cosine of near-identical frames, for vectors that have no thumbnails.

    Each model has its own scale, so bursts are detected as a separate mode of within-class distances, well below
    the typical ones. Without such a mode, the result is `COPY_COSINE`.
    """
    distances = [np.zeros(0)]
    for members in classes[:: -(-len(classes) // SAMPLED_LABEL_COUNT) or 1]:
        unit_vectors = read_vectors(members[:: -(-len(members) // SAMPLED_IMAGES_PER_LABEL)])
        distances.append(1 - (unit_vectors @ unit_vectors.T)[np.triu_indices(len(unit_vectors), 1)])
    class_distances = np.concatenate(distances)
    if len(class_distances) < MIN_BURST_PAIRS:
        return COPY_COSINE
    max_distance = min(MAX_BURST_DISTANCE, BURST_DISTANCE_RATIO * float(np.percentile(class_distances, 75)))
    burst_count, gap_count = (
        np.sum(class_distances <= max_distance),
        np.sum((class_distances > max_distance) & (class_distances <= 2 * max_distance)),
    )
    has_burst_mode = burst_count >= MIN_BURST_PAIRS and gap_count < burst_count / 2
    return min(1 - max_distance, COPY_COSINE) if has_burst_mode else COPY_COSINE
