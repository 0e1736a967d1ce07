"""The `cluster` verb."""

from dataclasses import dataclass

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.common.arguments import check_argument_types
from tfrecords_tools.common.output_files import FileKind, OutputFile
from tfrecords_tools.common.path_like import PathLikeResult
from tpu_training.clustering.grouping import group_by_individual, score_clusters
from tpu_training.formats import sheets
from tpu_training.formats.embeddings import Embeddings, EmbeddingsSource, require_same_model
from tpu_training.gallery.reviewed_answers import select_images_called_new
from tpu_training.identification.cluster_matches import estimate_match_probabilities
from tpu_training.reports.pages import make_page_file_kind
from tpu_training.reports.review import render_cluster_review, require_reviewable

CLUSTERS_FILE_KIND = FileKind("table of clusters")
MAX_PRINTED_DUPLICATES = 3


@dataclass(repr=False)
class Clusters(PathLikeResult):
    path: str
    ids: list[str]
    clusters: np.ndarray
    """A number from 0 for each image."""
    duplicates: list[tuple[str, str]]
    score: float | None
    """The adjusted Rand index, where the images have labels. They play no part in the grouping."""
    remark: str

    def __repr__(self) -> str:
        sizes = np.bincount(self.clusters)
        lines = [f"{self.prefix}{len(self.ids):,} images in {len(sizes):,} clusters, {np.sum(sizes == 1):,} alone"]
        lines.append(self.remark)
        if self.duplicates:
            examples = ", ".join(f"{a} and {b}" for a, b in self.duplicates[:MAX_PRINTED_DUPLICATES])
            lines.append(f"{len(self.duplicates):,} pairs are near-duplicates, such as {examples}")
        lines += [] if self.score is None else [f"Adjusted Rand index {self.score:.4f} against their labels"]
        return "\n  ".join(lines)


@check_argument_types
def cluster(
    embeddings: EmbeddingsSource,
    out: storage.PathLike | None = None,
    train: EmbeddingsSource | None = None,
    review: storage.PathLike | None = None,
    group: str | None = None,
    new_in: storage.PathLike | None = None,
) -> Clusters:
    """Groups images by individual, and writes each one's cluster number to the CSV `out`.

    Args:
        train: Labelled embeddings, which set how finely to split.
        review: An HTML page on which to check the clusters.
        group: The column of encounters. They are bursts for local matching, and may hold several individuals.
        new_in: A sheet from `identify`, or reviewed decisions. Only the images that it calls new are clustered.
    """
    output = OutputFile(out, CLUSTERS_FILE_KIND, [review, new_in]) if out else None
    review_output = OutputFile(review, make_page_file_kind("Review")) if review else None
    images = Embeddings.open(embeddings)
    labelled = None if train is None else Embeddings.open(train).select_labelled_rows()
    require_same_model(images, *([] if labelled is None else [labelled]))
    skipped = [] if new_in else images.skipped
    if new_in:
        images = select_images_called_new(new_in, images)
    if review:
        require_reviewable(images)

    grouping = group_by_individual(images, labelled, group, estimate_match_probabilities)
    clusters = grouping.clusters
    if output:
        _write_cluster_table(output, images, clusters, skipped)
    if review_output:
        review_output.write_text(render_cluster_review(images, clusters, grouping.cohesion))
    pairs = [(images.ids[first], images.ids[second]) for first, second in zip(*grouping.duplicate_rows, strict=True)]
    return Clusters(
        output.path if output else "",
        images.ids,
        clusters,
        pairs,
        score_clusters(clusters, images.labels),
        grouping.description,
    )


def _write_cluster_table(output: OutputFile, images: Embeddings, clusters: np.ndarray, skipped: list[str]) -> None:
    """Each of the `skipped` ids gets a cluster of its own."""
    numbers = [*clusters.tolist(), *range(clusters.max() + 1, clusters.max() + 1 + len(skipped))]
    columns = {
        "id": images.ids + skipped,
        "cluster": numbers,
        sheets.DIGEST_COLUMN: images.get_keys() + [""] * len(skipped),
        sheets.EMBEDDINGS_COLUMN: [images.path] * len(numbers),
    }
    sheets.write_sheet(output, columns, byte_order_mark=False)
