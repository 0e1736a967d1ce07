"""What embedding needs to know of a backbone before any network is built.

Its description cannot be read without loading Keras, which takes seconds. So a summary is kept in the cache.
"""

import json
import sys
from dataclasses import dataclass
from typing import Any

from tpu_training.config import Optimisation, TrainConfig
from tpu_training.engines import cache, host

INFERENCE_ONLY_SETTINGS = {"pooling": None, "frozen_blocks": 0}
"""The settings of a backbone that is used without training."""


@dataclass
class BackboneSpec:
    """The first five are as in `Backbone`."""

    architecture: str | None
    hub_name: str | None
    size_multiple: int
    smallest_side: int
    is_mostly_matrix_products: bool
    is_built_in: bool
    settings: dict[str, Any]
    """All of them, for using it without training."""


def get_backbone_spec(name: str) -> BackboneSpec:
    if "keras" in sys.modules:  # Then the name may stand for a backbone of the user's own.
        return BackboneSpec(**json.loads(_serialize_backbone_spec(name)))
    return BackboneSpec(**json.loads(cache.get_or_compute(name, lambda: _serialize_backbone_spec(name))))


def select_cpu_dtype(config: Optimisation) -> str:
    """What TensorFlow computes in on this CPU."""
    if config.precision != "auto":
        return config.precision
    return "bfloat16" if _is_transformer(config) and host.has_cpu_bfloat16() else "float32"


def is_float32_transformer(config: Optimisation) -> bool:
    """On this CPU."""
    return _is_transformer(config) and select_cpu_dtype(config) == "float32"


def _is_transformer(config: Optimisation) -> bool:
    return isinstance(config, TrainConfig) and get_backbone_spec(config.backbone).is_mostly_matrix_products


def _serialize_backbone_spec(name: str) -> bytes:
    from tpu_training.models.backbones import find_backbone, is_built_in_backbone
    from tpu_training.models.settings import resolve_backbone_settings

    backbone = find_backbone(name)
    summary = BackboneSpec(
        backbone.architecture,
        backbone.hub_name,
        backbone.size_multiple,
        backbone.smallest_side,
        backbone.is_mostly_matrix_products,
        is_built_in_backbone(name),
        resolve_backbone_settings({"backbone": name, **INFERENCE_ONLY_SETTINGS}).model_dump(),
    )
    return json.dumps(vars(summary)).encode()
