"""Training settings, completed with what the backbone and its checkpoint imply."""

from collections.abc import Callable, Mapping
from typing import Any

from tfrecords_tools.common import storage
from tpu_training import config
from tpu_training.config import TrainConfig

BACKBONE_FOR_BARE_WEIGHTS = "efficientnetv2-b0"
"""For `weights=none`, or a file that does not state its architecture, where no backbone is named."""
FROM_SCRATCH_SETTINGS = {"frozen_blocks": 0, "backbone_rate_factor": 1.0, "layer_decay": 1.0}
"""With `weights=none`, there are no pretrained blocks to protect."""


def _load_current_settings(*layers: Mapping[str, Any]) -> TrainConfig:
    return config.load_settings(TrainConfig, *layers)


def resolve_backbone_settings(
    given: Mapping[str, Any],
    load_settings: Callable[..., TrainConfig] = _load_current_settings,
    inherited: Mapping[str, Any] | None = None,
    uses_backbone_defaults: bool = True,
) -> TrainConfig:
    """Returns settings that name a backbone which is known without the network or any file, so a run always opens.

    Args:
        given: The user's settings, which override all others.
        load_settings: Validates layers of settings over the package's defaults.
        inherited: The settings of the run that `weights` names, if it names one.
        uses_backbone_defaults: Whether the backbone's own defaults apply.
    """
    from tpu_training.models.backbones import find_backbone, find_backbone_or_none, pretrained

    requested = load_settings(given)
    implied: dict[str, Any] = dict(inherited or {})
    overrides: dict[str, Any] = {}
    if inherited is None and "backbone" not in given and requested.weights != pretrained.PRETRAINED:
        files = None if requested.weights == "none" else pretrained.locate_checkpoint(requested.weights)
        implied = {"backbone": BACKBONE_FOR_BARE_WEIGHTS}
        if files and "architecture" in files.config:
            implied = {"backbone": pretrained.identify_backbone(files, requested.weights).name}
    name = requested.backbone
    if not find_backbone_or_none(name) and ("/" in name or storage.exists(name)):
        files = pretrained.locate_checkpoint(name)
        overrides = {"backbone": pretrained.identify_backbone(files, name).name}
        if requested.weights == pretrained.PRETRAINED:
            overrides["weights"] = storage.to_absolute_path(name) if storage.exists(name) else name
        if size := files.image_size:
            implied["image_size"] = size[0] if size[0] == size[1] else size
    backbone = find_backbone(config.merge_settings({"backbone": name}, implied, given, overrides)["backbone"])
    defaults = dict(backbone.settings) if uses_backbone_defaults else {}
    if requested.weights == "none":
        defaults |= FROM_SCRATCH_SETTINGS
    return load_settings(defaults, implied, given, overrides)
