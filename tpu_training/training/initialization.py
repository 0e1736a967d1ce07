"""The weights that a run starts from: none, a pretrained backbone's, or another run's."""

from typing import Any

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tpu_training.config import TrainConfig
from tpu_training.formats.run import RUN_MANIFEST_FILE, StoredRun
from tpu_training.models.behaviour import require_unchanged_backbone

WEIGHTS_KEYWORDS = ("none", "pretrained")
"""These never name a path, whatever the current directory holds."""


def has_weights_path(config: TrainConfig) -> bool:
    return config.weights not in WEIGHTS_KEYWORDS and storage.exists(config.weights)


def find_parent_run(config: TrainConfig) -> StoredRun | None:
    is_run = has_weights_path(config) and storage.exists(storage.join_path(config.weights, RUN_MANIFEST_FILE))
    return StoredRun.open(config.weights) if is_run else None


def compute_weights_checksum(config: TrainConfig) -> str | None:
    """What tells the weights at a path from others that were there before."""
    if not has_weights_path(config):
        return None
    if parent := find_parent_run(config):
        return parent.load_weights()[1]
    from tpu_training.models.backbones.pretrained import locate_checkpoint

    return storage.compute_file_checksum(locate_checkpoint(config.weights).tensors_path)


def load_initial_weights(model: Any, config: TrainConfig) -> bool:
    """Returns whether the projection is trained too."""
    from tpu_training.models import networks
    from tpu_training.models.backbones.pretrained import load_pretrained_weights

    if config.weights == "none":
        return False
    parent = find_parent_run(config)
    if parent is None:
        load_pretrained_weights(model, config.backbone, config.weights)
        return False
    for key in ("backbone", "pooling", "embedding_size"):
        theirs, ours = getattr(parent.image_config, key), getattr(config, key)
        if theirs != ours:
            raise InputError(f"weights={config.weights} has {key}={theirs}, not {ours}.")
    require_unchanged_backbone(parent.path, parent.config, parent.manifest.signatures)
    networks.set_parameter_values(model, parent.load_weights()[0])
    return True
