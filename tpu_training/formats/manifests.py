"""The manifests of embeddings, runs and pipelines. Their field names are stored, so renaming one needs a migration."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from tfrecords_tools.common.manifests import Manifest
from tfrecords_tools.images.boxes import WHOLE_IMAGE_CROP

EMBEDDINGS_FORMAT_VERSION, RUN_FORMAT_VERSION, PIPELINE_FORMAT_VERSION = 3, 3, 1
"""A gallery has the version of embeddings."""


@dataclass(kw_only=True)
class VectorSettings(Manifest):
    """How some vectors were made. A field is None where that is not known, as for another tool's vectors."""

    model: str | None = None
    """The fingerprint of the model's parameters."""
    run: str | None = None
    """The run's path, or the backbone's name."""
    image_size: int | list[int] | None = None
    fit: str | None = None
    scales: list[float] | None = None
    flip: bool | None = None
    crop: str | None = None
    local: str | None = None
    """The fingerprint of the model that made the local features, if there are any."""
    source: str | None = None
    """The records, directory or table that was embedded."""
    width: int | None = None
    """Of the vectors. Only a gallery stores it."""

    @property
    def crop_name(self) -> str:
        return self.crop or WHOLE_IMAGE_CROP


@dataclass(kw_only=True)
class EmbeddingsManifest(VectorSettings):
    """`embeddings.json`. With all its defaults, it describes a directory that another tool wrote."""

    format_version: int | None = None
    skipped: list[str] = field(default_factory=list)
    """The ids of the images that could not be read."""
    made_from: str | None = None
    """The fingerprint of the inputs and settings, by which a repeated command finds its finished output."""
    validation_score: float | None = None
    """The validation mAP@100 of the run that made the vectors, if it has one."""
    is_out_of_fold: bool | None = None
    is_replacement: bool | None = None
    """Whether the directory held other vectors before. Format versions 1 and 2 do not say."""
    checksum: str | None = None
    """Of all the vectors."""
    ends: str | None = None
    """A digest of the first and last vectors."""
    order: str | None = None
    """A digest of the ids, in order."""
    split_column: str | None = None
    has_contents: bool = False
    has_files: bool = False
    has_keys: bool = False
    written_at: str | None = None
    """The directory's path at that time, from which images that moved with it are found."""
    staged: str | None = None
    """The prefix of the files' names, while a write is unfinished."""
    gallery_version: int | None = None
    added: list[str] | None = None
    undo: list[dict[str, str]] | None = None
    """This and `added` belong to a gallery of format version 2: see `migrations`."""


@dataclass(kw_only=True)
class SnapshotManifest(Manifest):
    """A gallery's `embeddings.json`: the version that its exported `vectors.npy` and `items.csv` show."""

    format_version: int = EMBEDDINGS_FORMAT_VERSION
    gallery_version: int = 0
    rows: str | None = None
    """The fingerprint of the rows in `vectors.npy`. None while that file is being replaced."""


@dataclass(kw_only=True)
class TrainingData(Manifest):
    """What a run trained on: records or, for a fusion run, embeddings."""

    fingerprint: str = ""
    """Of all the training images, pseudo-labelled ones included."""
    records: str | None = None
    path: str | None = None
    """The fingerprint and the path of the labelled records."""
    checksums: list[str] | None = None
    paths: list[str] | None = None
    models: list[str | None] | None = None
    widths: list[int] | None = None
    """These four have an entry for each of a fusion run's inputs."""


@dataclass(kw_only=True)
class RunManifest(Manifest):
    """`run.json`."""

    format_version: int = RUN_FORMAT_VERSION
    kind: Literal["images", "fusion"]
    config: dict[str, Any]
    data: TrainingData
    history: list[dict[str, Any]] = field(default_factory=list)
    weights: str | None
    """The SHA-256 of the weights' file, once the run is finished."""
    validation: dict[str, Any] | None = None
    """How the run is validated, and its latest scores. None before it starts, and in format version 1."""
    kept_step: int | None = None
    """The update that the final weights and scores are from, where that is not the last one."""
    data_defaults: dict[str, Any] = field(default_factory=dict)
    """The settings that were derived from the training images, under dotted keys."""
    signatures: dict[str, list[float]] = field(default_factory=dict)
    """What each of the user's own parts computes from fixed inputs, by the setting that names it."""

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return super().from_dict({**values, "data": TrainingData.from_dict(values["data"])})

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"data": self.data.to_dict()}


@dataclass(kw_only=True)
class PipelineManifest(Manifest):
    """`pipeline.json`: the runs and embeddings behind a pipeline's submission. Paths are relative to its directory."""

    format_version: int = PIPELINE_FORMAT_VERSION
    task: Literal["retrieval", "identification"]
    runs: dict[str, str]
    embeddings: dict[str, str]
    centre_weight: float
    solution: str | None
    notes: list[str] = field(default_factory=list)
    inputs: str | None = None
    """The fingerprint of the vectors and settings that gave the submission."""
    submission: str | None = None
    """The submission file's version at that time."""
    ranking: list[str] = field(default_factory=list)
    """The summaries of the steps that wrote it."""
