"""Whether vectors may join a gallery, and the model that makes more of them."""

from dataclasses import replace
from typing import TYPE_CHECKING

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.images.boxes import SUBJECT_CROP, WHOLE_IMAGE_CROP
from tpu_training.formats.embeddings import Embeddings, require_same_model
from tpu_training.formats.manifests import VectorSettings

if TYPE_CHECKING:
    from tpu_training.inference.embedder import Embedder

COMPARED_SETTINGS = ("model", "image_size", "fit", "scales", "flip", "width")
"""What all of a gallery's vectors have in common."""


def get_settings(embeddings: Embeddings) -> VectorSettings:
    """Returns what a gallery that starts from `embeddings` stores as its settings."""
    local = None if embeddings.local_features is None else embeddings.manifest.local
    return replace(VectorSettings.from_dict(vars(embeddings.manifest)), local=local, width=embeddings.vectors.shape[1])


def require_compatible(directory: str, settings: VectorSettings, queries: Embeddings) -> None:
    """Raises unless `queries` may join the gallery in `directory`, which has these `settings`.

    Local features need not match, as they can be computed later. Whole images mix with crops, as a file may have
    been cropped already.
    """
    require_same_model(queries)
    expected, actual = settings.to_dict(), get_settings(queries).to_dict()
    # Earlier formats do not state every setting, so only the model must be known.
    keys = [key for key in COMPARED_SETTINGS if key in expected and (key in actual or key == "model")]
    if WHOLE_IMAGE_CROP not in (settings.crop_name, queries.manifest.crop_name):
        keys.append("crop")
    for key in keys:
        if expected[key] != actual.get(key):
            raise InputError(
                f"{queries.path} has {key}={actual.get(key, 'unknown')}, but the gallery {directory} has "
                f"{key}={expected[key]}. Embed those images again: {_format_embed_command(settings)}"
            )


def open_embedder(directory: str, settings: VectorSettings | None, run: storage.PathLike | None) -> "Embedder":
    """Returns the gallery's model with the gallery's preprocessing; for a new gallery, `run` or the default."""
    from tpu_training.config import TrainConfig
    from tpu_training.inference.embedder import Embedder

    if settings is None:
        embedder = Embedder.open(run or TrainConfig().backbone)
        embedder.has_local_features = True
        return embedder
    if not (run := run or settings.run):
        raise InputError(f"{directory} does not say which model made it. Pass --run.")
    embedder = Embedder.open(run).with_settings(settings)
    if embedder.model_fingerprint != settings.model:
        raise InputError(f"{directory} was made by another model. Pass that as --run, or `gallery refresh` first.")
    return embedder


def _format_embed_command(settings: VectorSettings) -> str:
    words = ["embed", settings.run or "RUN", "SOURCE --out EMB"]
    for option, value in (("--size", settings.image_size), ("--scale", settings.scales)):
        if value and value != [1]:
            words += [option, ",".join(map(str, value)) if isinstance(value, list) else str(value)]
    words += ["--flip"] if settings.flip else []
    words += ["--local"] if settings.local else []
    if settings.crop_name != WHOLE_IMAGE_CROP:
        words.append(f"--crop {SUBJECT_CROP}" if settings.crop == SUBJECT_CROP else f"--boxes {settings.crop}=FILE")
    return " ".join(words)
