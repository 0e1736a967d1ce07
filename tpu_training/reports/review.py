"""The review page: one file, in which a person settles each answer. `review_page/` holds its script and style."""

import base64
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.parallel import map_in_threads
from tpu_training.data.vectors import fit_principal_basis, l2_normalize
from tpu_training.evaluation.metrics import IDENTIFICATION_DEPTH
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.label_codes import encode_labels, group_indices
from tpu_training.formats.sightings import get_sighting_value
from tpu_training.gallery.names import PLACEHOLDER_PATTERN
from tpu_training.identification.identifying import REVIEW_SAMPLE_SIZE, Identification
from tpu_training.identification.similar_queries import match_new_queries
from tpu_training.reports.grids import select_evenly_spaced_indices
from tpu_training.reports.pages import render_page
from tpu_training.reports.thumbnails import ThumbnailLoader

MAX_THUMBNAIL_SIDE, MIN_THUMBNAIL_SIDE, PIXELS_PER_PAGE = 1600, 288, 8 * 10**8
"""Images shrink as they grow many, which keeps a page near 100 MB up to 5,000 queries."""
CANDIDATE_SCALE, OTHER_IMAGE_SCALE = 0.7, 0.45
"""The sides of a lower candidate's image and of an individual's other images, relative to a query's."""
MAX_REVIEW_IMAGE_COUNT, IMAGES_PER_CANDIDATE, MAX_UNPROPOSED_THUMBNAIL_COUNT = 20_000, 4, 5000
VECTOR_WIDTH, VECTOR_SCALE = 128, 127
SCRIPT_MODULES = ("dom", "decisions", "names", "files", "viewer", "candidates", "cases", "grid", "board", "main")
"""Each comes after those that it imports."""


@dataclass
class ReviewCase:
    """One decision: for an image, an encounter or a cluster."""

    photos: list[int]
    suggestion: str = ""
    """A name, or none for a new animal."""
    probability: float | None = None
    candidates: list[dict[str, Any]] = field(default_factory=list)


def render_identification_review(result: Identification) -> str:
    """A random sample comes first, for `identify --decisions` to learn from. Then the least certain answers follow."""
    answers, pools = result.predictions, group_indices(result.pools)
    shuffled = [pools[index] for index in np.random.default_rng(0).permutation(len(pools))]
    certainties = answers.priorities if np.isnan(answers.confidences).any() else answers.confidences
    ordered = shuffled[:REVIEW_SAMPLE_SIZE] + sorted(
        shuffled[REVIEW_SAMPLE_SIZE:], key=lambda rows: certainties[rows[0]]
    )
    cases = [_build_case(result, members) for members in ordered]
    remark = f"The first {REVIEW_SAMPLE_SIZE} cases are a random sample. {result.probability_description}"
    queries = result.inspector.query
    return _render_review_page(queries, result.inspector.index, cases, remark, match_new_queries(queries, answers))


def render_cluster_review(photos: Embeddings, clusters: np.ndarray, cohesion: np.ndarray) -> str:
    """`cohesion` is each image's similarity to the rest of its cluster. The loosest clusters come first."""
    groups = [members[np.argsort(-cohesion[members], kind="stable")] for members in group_indices(clusters)]
    groups.sort(key=lambda members: (len(members) == 1, cohesion[members].mean()))
    cases = [ReviewCase(members.tolist()) for members in groups]
    return _render_review_page(photos, None, cases, "Each case is one cluster", {})


def require_reviewable(photos: Embeddings) -> None:
    if len(photos) > MAX_REVIEW_IMAGE_COUNT:
        raise InputError(
            f"A review page holds up to {MAX_REVIEW_IMAGE_COUNT:,} images, and {photos.path} has {len(photos):,}."
        )


def _build_case(result: Identification, members: np.ndarray) -> ReviewCase:
    def to_optional(probability: np.floating) -> float | None:
        return None if np.isnan(probability) else round(float(probability), 4)

    answers, row = result.predictions, int(members[0])
    listed: list[dict[str, Any]] = [
        {
            "name": result.label_names[answers.candidates.labels[row, rank]],
            "photo": match,
            "probability": to_optional(answers.probabilities[row, rank]),
            "points": result.inspector.find_matched_points(row, match),
        }
        for rank, match in enumerate(answers.candidates.rows[row, :IDENTIFICATION_DEPTH].tolist())
        if match >= 0
    ]
    listed.sort(key=lambda candidate: -(candidate["probability"] or 0))  # A threshold ranks them by score.
    if answers.is_new[row]:
        return ReviewCase(members.tolist(), "", to_optional(answers.new_probabilities[row]), listed)
    return ReviewCase(members.tolist(), listed[0]["name"], listed[0]["probability"], listed)


def _render_review_page(
    queries: Embeddings,
    gallery: Embeddings | None,
    cases: list[ReviewCase],
    remark: str,
    similar_rows: Mapping[int, list[int]],
) -> str:
    individuals = _list_individuals(gallery, cases) if gallery else []
    scales = _assign_thumbnail_scales(cases, individuals)
    images = [
        _describe_image(queries, row)
        | {"digest": key, "nameSeed": storage.compute_fingerprint(key)[:9], "similarRows": similar_rows.get(row, [])}
        for row, key in enumerate(queries.get_keys())
    ]
    data = {
        "kind": "identify" if gallery else "cluster",
        "cases": [vars(case) for case in cases],
        "images": images,
        "galleryImages": {row: _describe_image(gallery, row) for side, row in scales if gallery and side == "g"},
        "individuals": individuals,
        "vectors": _encode_vectors(queries.vectors),
        "vectorScale": VECTOR_SCALE,
        "placeholderPattern": PLACEHOLDER_PATTERN.replace(r"\W", r"[^\p{L}\p{N}_]"),  # JavaScript's \W is ASCII.
        "embeddings": queries.path,
        "key": queries.review_key,
        "galleryVersion": gallery.labels_checksum if gallery else "",
    }
    thumbnails = _iter_thumbnails({"q": queries, "g": gallery or queries}, scales)
    title = f"Review: {storage.get_base_name(queries.path)}"
    return render_page(
        "review_page/page.html", title=title, remark=remark, data=data, script=_bundle_script(), thumbnails=thumbnails
    )


def _list_individuals(gallery: Embeddings, cases: list[ReviewCase]) -> list[dict[str, Any]]:
    """Every name, with the gallery rows to show: several for a candidate, and one for a search result."""
    proposed_names = {candidate["name"] for case in cases for candidate in case.candidates}
    individuals = []
    for index, rows in enumerate(group_indices(encode_labels(gallery.labels)[0])):
        name = gallery.labels[rows[0]]
        count = IMAGES_PER_CANDIDATE if name in proposed_names else int(index < MAX_UNPROPOSED_THUMBNAIL_COUNT)
        shown_rows = rows[select_evenly_spaced_indices(len(rows), count)].tolist()
        individuals.append({"name": name, "rows": shown_rows, "imageCount": len(rows)})
    return individuals


def _assign_thumbnail_scales(
    cases: list[ReviewCase], individuals: list[dict[str, Any]]
) -> dict[tuple[str, int], float]:
    """By "q" and a query row, or "g" and a gallery row, in the order in which a reviewer meets them."""
    rows_by_name = {individual["name"]: individual["rows"] for individual in individuals}
    scales: dict[tuple[str, int], float] = {}

    def request_thumbnails(side: str, rows: list[int], scale: float) -> None:
        scales.update({(side, row): max(scale, scales.get((side, row), 0)) for row in rows})

    for case in cases:
        request_thumbnails("q", case.photos, 1)
        for rank, candidate in enumerate(case.candidates):
            request_thumbnails("g", [candidate["photo"]], CANDIDATE_SCALE if rank else 1)
            request_thumbnails("g", rows_by_name[candidate["name"]], OTHER_IMAGE_SCALE)
    request_thumbnails("g", [row for rows in rows_by_name.values() for row in rows], OTHER_IMAGE_SCALE)
    return scales


def _iter_thumbnails(
    embeddings_by_side: Mapping[str, Embeddings], scales: Mapping[tuple[str, int], float]
) -> Iterator[tuple[str, str]]:
    """Yields each thumbnail's key and data URL."""
    fitting_side = np.sqrt(PIXELS_PER_PAGE / sum(scale**2 for scale in scales.values()))
    full_side = np.clip(fitting_side, MIN_THUMBNAIL_SIDE, MAX_THUMBNAIL_SIDE)
    loaders = {
        (side, scale): ThumbnailLoader(embeddings_by_side[side], int(full_side * scale))
        for side, scale in {(side, scale) for (side, _), scale in scales.items()}
    }
    urls = map_in_threads(lambda key: loaders[key[0], scales[key]](key[1]), list(scales))
    return ((f"{side}{row}", url) for (side, row), url in zip(scales, urls, strict=True) if url)


def _describe_image(embeddings: Embeddings, row: int) -> dict[str, Any]:
    cells = {name: column[row] for name, column in embeddings.columns.items()}
    sighting = " · ".join(filter(None, (get_sighting_value(cells, field) for field in ("date", "site"))))
    return {"id": embeddings.ids[row], "sighting": sighting}


def _encode_vectors(vectors: np.ndarray) -> str:
    """Shortened int8 unit vectors, with which the page ranks the individuals that are named during the review."""
    unit_vectors = l2_normalize(vectors[:])
    if unit_vectors.shape[1] > VECTOR_WIDTH:
        unit_vectors = l2_normalize(unit_vectors @ fit_principal_basis(unit_vectors, VECTOR_WIDTH))
    return base64.b64encode(np.rint(unit_vectors * VECTOR_SCALE).astype(np.int8).tobytes()).decode()


def _bundle_script() -> str:
    """A page on a disk cannot import modules, so they are joined into one script."""
    directory = resources.files(__package__) / "review_page"
    source = "\n".join((directory / f"{name}.js").read_text(encoding="utf-8") for name in SCRIPT_MODULES)
    return '"use strict";\n' + re.sub(r"^import [^;]*;\n|^export ", "", source, flags=re.MULTILINE)
