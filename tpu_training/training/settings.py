"""A run's full settings: the user's, those of the run that it starts from, the backbone's and the package's."""

import functools
from collections.abc import Mapping
from typing import Any

from tpu_training.config import TrainConfig
from tpu_training.formats.manifests import RUN_FORMAT_VERSION
from tpu_training.formats.migrations import has_backbone_defaults, load_versioned_settings
from tpu_training.models.settings import resolve_backbone_settings
from tpu_training.training.initialization import find_parent_run

INHERITED_KEYS = ("backbone", "pooling")


def resolve_train_config(given: Mapping[str, Any], version: int = RUN_FORMAT_VERSION) -> TrainConfig:
    """Completes the user's settings with the defaults of the release that wrote the run format `version`."""
    load_settings = functools.partial(load_versioned_settings, version, TrainConfig)
    requested = load_settings(given)
    if not has_backbone_defaults(version) and "backbone" not in given:
        return requested
    parent = find_parent_run(requested)
    inherited = {key: getattr(parent.image_config, key) for key in INHERITED_KEYS} if parent else None
    return resolve_backbone_settings(given, load_settings, inherited, has_backbone_defaults(version))
