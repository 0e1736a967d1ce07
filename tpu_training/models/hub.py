"""A checkpoint in timm's form, and fetching one from Hugging Face, which keeps it on disk."""

import errno
import functools
from dataclasses import dataclass
from typing import Any

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError

TENSORS_FILE, CONFIG_FILE = "model.safetensors", "config.json"


@dataclass
class CheckpointFiles:
    tensors_path: str
    config: dict[str, Any]
    """Its config.json; empty where it has none."""

    @property
    def pretrained_config(self) -> dict[str, Any]:
        """What it says of its inputs, such as `mean` and `input_size`."""
        return self.config.get("pretrained_cfg", self.config)

    @property
    def image_size(self) -> list[int] | None:
        size = self.pretrained_config.get("input_size")
        return list(size[1:]) if size else None


@functools.cache
def download_checkpoint(repository: str) -> CheckpointFiles:
    import huggingface_hub

    huggingface_hub.logging.set_verbosity_error()

    def on_disk(name: str) -> str:
        """The hub is not asked for a newer version: that takes time, and stored vectors would no longer match."""
        kept = huggingface_hub.try_to_load_from_cache(repository, name)
        return kept if isinstance(kept, str) else huggingface_hub.hf_hub_download(repository, name)

    try:
        description, tensors = on_disk(CONFIG_FILE), on_disk(TENSORS_FILE)
    except Exception as error:  # The hub's client raises its HTTP library's errors as well as its own.
        raise InputError(f"Could not download {repository}. {_explain_download_error(error)}") from None
    return CheckpointFiles(tensors, storage.read_json(description))


def _explain_download_error(error: Exception) -> str:
    from huggingface_hub import errors

    by_hand = f"{TENSORS_FILE} and {CONFIG_FILE}, and pass their directory as backbone=PATH."
    cause = (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
    if isinstance(cause, errors.GatedRepoError):
        return "It is gated: accept its terms on Hugging Face, and set HF_TOKEN."
    if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
        return "There is no such repository. Check its spelling or, for a private one, set HF_TOKEN."
    if isinstance(cause, errors.EntryNotFoundError) and not isinstance(cause, errors.LocalEntryNotFoundError):
        return f"It lacks a file in timm's form, and pickled checkpoints are not loaded. Convert it to {by_hand}"
    if isinstance(cause, errors.HfHubHTTPError):
        return f"The hub answered with HTTP status {cause.response.status_code}. Try again, or fetch its {by_hand}"
    if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
        return f"Its cache cannot be written ({cause.strerror}). Set HF_HOME to another directory."
    return f"The hub cannot be reached ({type(cause).__name__}). Turn internet access on, or fetch its {by_hand}"
