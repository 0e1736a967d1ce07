"""Everything that differs between format versions. No other module compares a version number.

A new setting that affects a run's result goes into `ADDED_SETTINGS`. A changed default goes into `LEGACY_DEFAULTS`,
under every released format version of runs. A test fails until they do.
"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tfrecords_tools.common.labels import is_individual, is_new_individual, normalize_label
from tpu_training.formats.manifests import EmbeddingsManifest

if TYPE_CHECKING:
    from tpu_training.config import Settings, SomeSettings

UNDO_FILE_PREFIX = "undo-"
"""A gallery of version 2 kept each earlier state's files under such names."""

VERSION_2_UNKNOWN_LABELS = ("", "unknown", "unidentified", "unlabelled", "unlabeled", "?")

ADDED_SETTINGS: dict[str, Any] = {
    "augment.custom": None,
    "augment.greyscale": 0.0,
    "augment.mirrored_identities": False,
    "backbone_rate_factor": 1.0,
    "drop_path": 0.0,
    "fit": "squeeze",
    "fixed_batch_norm": None,
    "frozen_blocks": 0,
    "images_per_class": None,
    "layer_decay": 1.0,
    "patch_dropout": 0.0,
    "pooling": None,
    "projection_least_images": None,
    "projection_shrinkage": 1.0,
    "residual": False,
    "teacher.embeddings": None,
    "teacher.weight": 1.0,
    "validation.early_stop_epochs": None,
    "validation.keep_best": False,
}
"""The settings that an earlier release lacked, each with the value that does what was done then."""

LEGACY_DEFAULTS: dict[int, dict[str, Any]] = {
    1: {**ADDED_SETTINGS, "backbone": "efficientnetv2-b0", "validation.share": 0.03, "validation.fold": 0},
    2: {"residual": False},
}


def load_versioned_settings(version: int, kind: "type[SomeSettings]", *layers: Mapping[str, Any]) -> "SomeSettings":
    """Settings with the defaults of the release that wrote this format version."""
    from tpu_training import config  # It loads pydantic, which reading embeddings does not need.

    defaults = LEGACY_DEFAULTS.get(version, {})
    own = {key: value for key, value in defaults.items() if key.partition(".")[0] in kind.model_fields}
    return config.load_settings(kind, own, *layers)


def get_result_affecting_settings(settings: "Settings") -> dict[str, Any]:
    """The settings that decide the result, under dotted keys. An added one appears only where it changes something."""
    from tpu_training import config

    values = config.flatten_settings(settings.model_dump())
    return {
        key: value
        for key, value in values.items()
        if key not in config.OPERATIONAL_KEYS and not (key in ADDED_SETTINGS and value == ADDED_SETTINGS[key])
    }


def has_backbone_defaults(run_version: int) -> bool:
    """In version 1, a backbone had no default settings of its own."""
    return run_version > 1


def has_data_defaults(run_version: int) -> bool:
    """Up to version 2, no setting was derived from the training images."""
    return run_version > 2


def has_normalized_labels(run_version: int) -> bool:
    """In version 1, labels that differ in their spaces or Unicode form are different classes."""
    return run_version > 1


def is_training_class(label: str, run_version: int) -> bool:
    """Whether a run has a class centre for `label`. Earlier versions knew fewer placeholders, and version 1 none."""
    if run_version > 2:
        return is_individual(label)
    is_placeholder = normalize_label(label).lower() in VERSION_2_UNKNOWN_LABELS or is_new_individual(label)
    return bool(label) if run_version == 1 else not is_placeholder


def drop_validation_scores(history: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """For a run without a validation record. Version 1 searched only the held-out images, and scored far too high."""
    return [{name: value for name, value in row.items() if name != "validation"} for row in history]


def migrate_embeddings_manifest(values: Mapping[str, Any]) -> EmbeddingsManifest:
    if values["format_version"] == 1:
        values = {**values, "split_column": "split", "made_from": values.get("recipe")}
    return EmbeddingsManifest.from_dict(values)


def needs_image_metadata(manifest: EmbeddingsManifest) -> bool:
    """Version 1 stored no digests or columns. `embed` adds them when it meets such an output again."""
    return manifest.format_version == 1


def is_legacy_gallery(manifest: EmbeddingsManifest, file_names: Iterable[str]) -> bool:
    """Version 2 lists a gallery's images under `added`. In version 1, a gallery is what names no inputs."""
    has_undo_files = any(name.startswith(UNDO_FILE_PREFIX) for name in file_names)
    return has_undo_files or bool(manifest.added) or (manifest.format_version == 1 and not manifest.made_from)


def list_undo_steps(manifest: EmbeddingsManifest) -> list[tuple[str, str]]:
    """Returns a version 2 gallery's undo states, oldest first: their files' prefix, and the change that followed."""
    return [(step["prefix"], step["change"]) for step in manifest.undo or ()]
