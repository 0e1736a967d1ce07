"""Rows of images: matches, suspects and training batches."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from tfrecords_tools.common.labels import NEW_INDIVIDUAL
from tfrecords_tools.records.reader import WHOLE_IMAGE_CROP, Records
from tpu_training import config
from tpu_training.config import TrainConfig
from tpu_training.data.loader import RANDOM_VALUES_PER_IMAGE, TrainingRequest
from tpu_training.data.training_images import TrainingImageLoader
from tpu_training.data.warp import augment_images
from tpu_training.formats.embeddings import Embeddings
from tpu_training.identification.candidates import NEW_INDIVIDUAL_CODE, NO_CANDIDATE
from tpu_training.models.preprocessing import Preprocessing
from tpu_training.reports.pages import Html, render_macro
from tpu_training.reports.thumbnails import ThumbnailLoader, encode_thumbnail
from tpu_training.search.inspection import MatchInspector


class Tile(NamedTuple):
    id: str
    image_uri: str | None
    caption: str
    note: str
    mark: str = ""
    """`query`, `right`, `wrong` or nothing."""


class MatchedImagePair(NamedTuple):
    first: str
    second: str
    coordinates: list[list[int]]


RelevanceFunction = Callable[[int, int], bool | None]
"""Whether an index row is right for a query row, if that is known."""


def make_label_relevance_function(query: Embeddings, index: Embeddings) -> RelevanceFunction:
    def is_relevant(row: int, match: int) -> bool | None:
        if match == NEW_INDIVIDUAL_CODE:
            return query.labels[row] not in index.labels if query.labels[row] else None
        return query.labels[row] == index.labels[match] if query.labels[row] and index.labels[match] else None

    return is_relevant


def select_evenly_spaced_indices(count: int, requested_count: int) -> list[int]:
    return np.unique(np.linspace(0, count - 1, requested_count).round().astype(int)).tolist()


class MatchGrid:
    def __init__(self, inspector: MatchInspector, is_relevant: RelevanceFunction | None = None) -> None:
        query, index = inspector.query, inspector.index
        self.query, self.index, self.inspector = query, index, inspector
        self.is_relevant = is_relevant or make_label_relevance_function(query, index)
        self._query_thumbnails, self._index_thumbnails = ThumbnailLoader(query), ThumbnailLoader(index)

    def __call__(
        self, rankings: Mapping[int, Mapping[str, Sequence[int]]], notes: Mapping[int, str] | None = None
    ) -> Html:
        """For each query row, its named rankings of index rows."""
        groups = [
            [
                (title, self._build_tiles(row, matches, (notes or {}).get(row, "query")))
                for title, matches in named.items()
            ]
            for row, named in rankings.items()
        ]
        pairs = [self._build_matched_pair(row, list(named.values())[-1]) for row, named in rankings.items()]
        return render_macro("grid", groups=groups, pairs=pairs)

    def _build_matched_pair(self, row: int, ranking: Sequence[int]) -> "MatchedImagePair | None":
        """A query and its best match, with the points that they share."""
        ranking = [match for match in ranking if match >= 0]
        if not ranking or not (coordinates := self.inspector.find_matched_points(row, ranking[0])):
            return None
        first, second = self._query_thumbnails(row), self._index_thumbnails(ranking[0])
        return MatchedImagePair(first, second, coordinates) if first and second else None

    def _build_tiles(self, row: int, ranking: Sequence[int], note: str) -> list[Tile]:
        query, index = self.query, self.index
        tiles = [Tile(query.ids[row], self._query_thumbnails(row), query.labels[row] or query.ids[row], note, "query")]
        for match in (match for match in ranking if match != NO_CANDIDATE):
            mark = {True: "right", False: "wrong", None: ""}[self.is_relevant(row, match)]
            if match == NEW_INDIVIDUAL_CODE:
                tiles.append(Tile(NEW_INDIVIDUAL, None, NEW_INDIVIDUAL, "", mark))
                continue
            id_, (cosine,) = index.ids[match], self.inspector.compute_cosines(row, np.array([match]))
            tiles.append(Tile(id_, self._index_thumbnails(match), index.labels[match] or id_, f"{cosine:.2f}", mark))
        return tiles


def render_training_batch(records: Records, count: int, settings: Mapping[str, object]) -> Html:
    """Images as training sees them: a row for each crop source."""
    train_config, random = config.load_settings(TrainConfig, settings), np.random.default_rng()
    preprocessing = Preprocessing.from_size(train_config.image_size, train_config.fit)
    rows = random.choice(len(records), min(count, len(records)), replace=False)
    ids, labels = (records.items[name].iloc[rows].tolist() for name in ("id", "label"))
    grid = []
    for crop in train_config.crops or (WHOLE_IMAGE_CROP, *records.manifest.box_counts):
        records.check_crop(crop)
        loader = TrainingImageLoader(records, preprocessing, train_config.model_copy(update={"crops": {crop: 1}}))
        request = TrainingRequest(rows, random.random((len(rows), RANDOM_VALUES_PER_IMAGE)))
        (batch,) = loader.iter_training_batches([request], len(rows))
        thumbnails = [encode_thumbnail(Image.fromarray(each)) for each in augment_images(np, batch).astype(np.uint8)]
        grid.append((crop, list(map(Tile, ids, thumbnails, labels, ids))))
    return render_macro("grid", groups=[grid])
