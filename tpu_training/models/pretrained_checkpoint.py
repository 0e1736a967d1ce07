"""A pretrained backbone, to embed with as it is."""

import os
from typing import NamedTuple

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tpu_training.config import TrainConfig
from tpu_training.models import hub
from tpu_training.models.behaviour import measure_backbone
from tpu_training.models.specs import INFERENCE_ONLY_SETTINGS, get_backbone_spec

FINGERPRINT_VALUE_COUNT = 4


class PretrainedCheckpoint(NamedTuple):
    config: TrainConfig
    model_fingerprint: str
    """A name that tells its weights and pixel scaling from any others."""
    checkpoint_bytes: int
    parameter_values: dict[str, np.ndarray] | None = None
    """Those of a user's own backbone, which may build other ones the next time."""


def open_pretrained_checkpoint(name: str) -> PretrainedCheckpoint:
    """`name` is a backbone's short name, `timm/NAME` or a checkpoint's directory."""
    is_path = storage.is_remote(name) or os.path.isabs(name) or name.startswith(".")
    if is_path and not storage.exists(name):
        raise InputError(f"{name} is neither a run nor a checkpoint: no such directory.")
    try:
        config = _resolve_config(name)
    except InputError as error:
        raise InputError(f"{name} is not a run's directory. As a backbone: {error}") from None
    files = _locate_checkpoint_files(config)
    if files is None or not get_backbone_spec(config.backbone).is_built_in:
        return _open_custom_backbone(config)
    architecture, scaling = (
        get_backbone_spec(config.backbone).architecture,
        [files.pretrained_config.get(key) for key in ("mean", "std")],
    )
    model = storage.compute_fingerprint(architecture, storage.compute_file_checksum(files.tensors_path), scaling)
    return PretrainedCheckpoint(config, model, storage.get_file_size(files.tensors_path))


def _open_custom_backbone(config: TrainConfig) -> PretrainedCheckpoint:
    from tpu_training.models.backbones.pretrained import load_pretrained_weights
    from tpu_training.models.networks import build_pooled_network, get_parameter_values

    # Rounded coarsely, so that other machines agree.
    behaviour = [float(f"{value:.2g}") for value in (measure_backbone(config) or [])[:FINGERPRINT_VALUE_COUNT]]
    network = build_pooled_network(config)
    load_pretrained_weights(network, config.backbone, config.weights)
    values = get_parameter_values(network)
    weights = storage.compute_chunked_digest(value.tobytes() for value in values.values())
    return PretrainedCheckpoint(config, storage.compute_fingerprint(weights, behaviour), 0, values)


def _resolve_config(name: str) -> TrainConfig:
    if "/" not in name and not storage.exists(name):
        return TrainConfig(**get_backbone_spec(name).settings)
    from tpu_training.models.settings import resolve_backbone_settings

    return resolve_backbone_settings({"backbone": name, **INFERENCE_ONLY_SETTINGS})


def _locate_checkpoint_files(config: TrainConfig) -> hub.CheckpointFiles | None:
    """None for a user's own backbone, which is built with its weights."""
    hub_name = get_backbone_spec(config.backbone).hub_name
    if hub_name and config.weights == "pretrained":
        return hub.download_checkpoint(hub_name)  # Without loading Keras.
    from tpu_training.models.backbones import find_backbone
    from tpu_training.models.backbones.pretrained import locate_backbone_checkpoint

    return locate_backbone_checkpoint(find_backbone(config.backbone), config.weights)
