"""timm's checkpoints: finding one, telling which backbone it is for, and loading it."""

from collections import UserDict

import numpy as np
import safetensors.numpy

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tpu_training.engines.quiet_keras import keras
from tpu_training.models.backbones import find_backbone, find_backbone_or_none
from tpu_training.models.backbones.description import Backbone
from tpu_training.models.blocks import iter_leaf_layers
from tpu_training.models.hub import CONFIG_FILE, TENSORS_FILE, CheckpointFiles, download_checkpoint
from tpu_training.models.layers import BackboneLayer

PRETRAINED = "pretrained"
_BLOCK_PREFIXES = ("blocks.", "stages.", "layer")
_BUFFER_SUFFIXES = ("num_batches_tracked", "relative_position_index", "attn_mask")
_IGNORED_MODEL_ARGUMENTS = {"img_size", "num_classes", "dynamic_img_size", "drop_rate", "drop_path_rate"}


def identify_backbone(files: CheckpointFiles, where: str) -> Backbone:
    architecture = files.config.get("architecture")
    if not architecture:
        raise InputError(f"{where} has no {CONFIG_FILE} in timm's form, which names the architecture.")
    backbone = find_backbone_or_none(architecture)
    changed = sorted(files.config.get("model_args", {}).keys() - _IGNORED_MODEL_ARGUMENTS)
    if backbone is None or changed:
        altered = f" with its own {changed[0]}" if changed else ""
        raise InputError(f"{where} is for the architecture {architecture}{altered}, which is not supported.")
    return backbone


def locate_checkpoint(weights: str) -> CheckpointFiles:
    """`weights` is a Hugging Face name, or a safetensors file or its directory."""
    if storage.exists(weights):
        path = storage.join_path(weights, TENSORS_FILE) if storage.is_directory(weights) else weights
        if not storage.exists(path):
            raise InputError(f"{weights} holds no {TENSORS_FILE}.")
        description = storage.join_path(storage.get_parent_directory(path), CONFIG_FILE)
        return CheckpointFiles(path, storage.read_json(description) if storage.exists(description) else {})
    if weights.endswith(".safetensors") or weights.startswith(("/", ".")) or weights.count("/") > 1:
        raise InputError(f"{weights}: no such file or directory.")
    return download_checkpoint(weights if "/" in weights else f"timm/{weights}")


def locate_backbone_checkpoint(backbone: Backbone, weights: str) -> CheckpointFiles | None:
    """None for a user's own backbone, which is built with its weights."""
    if weights == PRETRAINED and backbone.architecture is None:
        return None
    if weights == PRETRAINED and backbone.hub_name is None:
        raise InputError(
            f"backbone={backbone.name} has no pretrained weights. Name a checkpoint, or pass weights=none."
        )
    files = (
        download_checkpoint(backbone.hub_name)
        if weights == PRETRAINED and backbone.hub_name
        else locate_checkpoint(weights)
    )
    # Tensors can fit and still be wrong: timm's efficientnet_b0 pads and normalises unlike its tf_efficientnet_b0.
    stated = files.config.get("architecture")
    if stated and identify_backbone(files, f"weights={weights}").architecture != backbone.architecture:
        raise InputError(f"weights={weights} are for the architecture {stated}, not for backbone={backbone.name}.")
    return files


def load_pretrained_weights(model: keras.Model, name: str, weights: str = PRETRAINED) -> None:
    """Fills the layers of backbone `name` that are in `model`."""
    backbone = find_backbone(name)
    files = locate_backbone_checkpoint(backbone, weights)
    tensors = _AccessTrackingTensors(backbone.renamed(_read_safetensors(files.tensors_path, weights)) if files else {})
    stated = files.pretrained_config if files else {}
    tensors["pixel_mean"] = np.array(stated.get("mean", backbone.pixels[0]))
    tensors["pixel_deviation"] = np.array(stated.get("std", backbone.pixels[1]))
    try:
        for layer in iter_leaf_layers(model):
            if isinstance(layer, BackboneLayer):
                layer.set_weights(layer.convert_timm_weights(tensors))
    except (KeyError, ValueError) as error:
        raise InputError(f"weights={weights} do not fit backbone={name}: {error}") from None
    # A deeper model of the same width would otherwise load in part.
    unused = [
        key
        for key in tensors.keys() - tensors.accessed_keys
        if key.startswith(_BLOCK_PREFIXES) and not key.endswith(_BUFFER_SUFFIXES)
    ]
    if unused:
        raise InputError(f"weights={weights} do not fit backbone={name}, which has no {min(unused)}.")


class _AccessTrackingTensors(UserDict[str, np.ndarray]):
    """Remembers which were asked for."""

    def __init__(self, tensors: dict[str, np.ndarray]) -> None:
        super().__init__(tensors)
        self.accessed_keys: set[str] = set()

    def __getitem__(self, key: str) -> np.ndarray:
        self.accessed_keys.add(key)
        return super().__getitem__(key)


def _read_safetensors(path: str, weights: str) -> dict[str, np.ndarray]:
    try:
        with storage.as_local_file(path) as local:
            return safetensors.numpy.load_file(local)
    except safetensors.SafetensorError as error:
        raise InputError(
            f"weights={weights}: not a safetensors file ({error}). Pickled checkpoints are not loaded."
        ) from None
