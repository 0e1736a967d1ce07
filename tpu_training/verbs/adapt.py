"""The `adapt` verb."""

import functools
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, cast

from tfrecords_tools.common import storage
from tfrecords_tools.common.arguments import check_argument_types
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.path_like import PathLikeResult
from tfrecords_tools.common.tables import read_table
from tfrecords_tools.records.reader import Records
from tpu_training import config as configuration
from tpu_training.engines import host
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.gallery.snapshot import EMBEDDINGS_MANIFEST_FILE
from tpu_training.formats.sheets import strip_table_escapes
from tpu_training.training.settings import resolve_train_config
from tpu_training.verbs.cluster import cluster
from tpu_training.verbs.embed import embed
from tpu_training.verbs.train import train
from tpu_training.verbs.trained_run import Run

MIN_GROUP_COUNT = 5


@dataclass(repr=False)
class Adaptation(PathLikeResult):
    run: Run
    """The last round's."""
    summary: list[str]
    finished: bool

    def __post_init__(self) -> None:
        self.path = self.run.path

    def __repr__(self) -> str:
        state = f"The model is {self.path}" if self.finished else "Unfinished. The same command carries on."
        return "\n".join([*self.summary, state])


@check_argument_types
def adapt(
    records: storage.PathLike,
    out: storage.PathLike,
    rounds: int = 2,
    config: storage.PathLike | None = None,
    **settings: Any,
) -> Adaptation:
    """Trains without labels: each round clusters the images, and trains on the groups. Running it again resumes.

    Args:
        records: Any labels in them are ignored.
        config: A YAML file of training settings.
        settings: They override `config`.
    """
    if rounds < 1:
        raise InputError(f"--rounds must be at least 1, not {rounds}.")
    if host.count_hosts() > 1:
        raise InputError("`adapt` runs on one host.")
    from_file = configuration.read_yaml(config) if config else {}
    # A score against the model's own groups would say nothing about the true individuals.
    given = configuration.merge_settings({"validation.share": 0}, from_file, settings)
    resolved, images = resolve_train_config(given), Records.open(records)
    model: storage.PathLike = resolved.backbone if resolved.weights == "pretrained" else resolved.weights
    summary = []
    for number in range(1, rounds + 1):
        get_path = functools.partial(storage.join_path, out, f"round-{number}")
        vectors = embed(
            model, images, out=get_path("embeddings"), crop=resolved.main_crop, size=resolved.image_size, local=True
        )
        labels = _label_confident_groups(vectors, get_path("clusters.csv"))
        summary.append(
            f"Round {number}: {len(labels):,} of {len(images):,} images in {len(set(labels.values())):,} groups"
        )
        # Each round starts from the same weights, so that an earlier round's errors are not built in.
        run = cast(Run, train(_replace_labels(images, labels), get_path("run"), **given))
        if not run.finished or (run.stop_requested and number < rounds):
            return Adaptation(run, summary, finished=False)
        model = run
    return Adaptation(run, summary, finished=True)


def _label_confident_groups(vectors: Embeddings, table_path: str) -> dict[str, str]:
    """By image id. `cluster` leaves an image alone unless it matches its group beyond chance."""
    if not storage.exists(table_path) or storage.get_modification_time(table_path) < _get_write_time(vectors):
        cluster(replace(vectors, labels=[""] * len(vectors)), table_path)
    table = strip_table_escapes(read_table(table_path, ("id", "cluster")))
    sizes = Counter(table.columns["cluster"])
    pairs = zip(table.columns["id"], table.columns["cluster"], strict=True)
    labels = {id_: f"group-{number}" for id_, number in pairs if sizes[number] > 1}
    if (group_count := len(set(labels.values()))) < MIN_GROUP_COUNT:
        raise InputError(
            f"{table_path}: only {group_count} groups of images show one individual, and training needs "
            f"{MIN_GROUP_COUNT}. Add images, or label some."
        )
    return labels


def _get_write_time(vectors: Embeddings) -> float:
    return storage.get_modification_time(storage.join_path(vectors.path, EMBEDDINGS_MANIFEST_FILE))


def _replace_labels(images: Records, labels: dict[str, str]) -> Records:
    items = images.items.assign(label=[labels.get(id_, "") for id_ in images.items["id"]])
    return replace(images, items=items, fingerprint=storage.compute_fingerprint(images.fingerprint, labels))
