"""The `gallery` verb."""

import importlib
import inspect
from dataclasses import dataclass
from typing import Any

from tfrecords_tools.common import storage
from tfrecords_tools.common.arguments import check_argument_types
from tfrecords_tools.common.errors import InputError, make_unknown_name_error
from tfrecords_tools.common.path_like import PathLikeResult
from tpu_training.formats.embeddings import Embeddings
from tpu_training.gallery.duplicate_identities import DuplicateIdentity, find_duplicate_identities
from tpu_training.gallery.listing import Listing
from tpu_training.gallery.transaction import read_gallery

# Imported on use, so that a rename does not wait for the libraries that embedding needs.
GALLERY_ACTIONS = {
    "add": "adding.add_images",
    "confirm": "confirming.confirm_decisions",
    "rename": "editing.rename_individual",
    "remove": "editing.remove_entries",
    "relabel": "editing.relabel_image",
    "annotate": "annotating.annotate_images",
    "refresh": "refreshing.refresh_vectors",
    "undo": "editing.undo_change",
    "list": "listing.list_contents",
    "history": "listing.list_history",
    "export": "exporting.export_gallery",
}
MAX_PRINTED_DUPLICATES = 10


@dataclass(repr=False)
class GalleryChange(PathLikeResult):
    path: str
    change: str
    photos: int
    individuals: int
    duplicates: list[DuplicateIdentity]

    @property
    def twins(self) -> list[tuple[str, str]]:
        """Pairs of names that may stand for one individual."""
        return [(pair.first, pair.second) for pair in self.duplicates]

    def __repr__(self) -> str:
        lines = [f"{self.path}: {self.change}. It holds {self.photos:,} images of {self.individuals:,} individuals."]
        lines += [
            f"  Perhaps one individual: {first} and {second}, at a cosine of {cosine:.2f}; next {next_cosine:.2f}"
            for first, second, cosine, next_cosine in self.duplicates[:MAX_PRINTED_DUPLICATES]
        ]
        return "\n".join(lines)


@check_argument_types
def gallery(action: str, embeddings: storage.PathLike, *arguments: Any, **options: Any) -> GalleryChange | Listing:
    """Keeps a catalogue. `arguments` and `options` are those of the command line's `gallery ACTION EMB`.

    `list` and `history` return a `Listing`, and the other actions a `GalleryChange`.
    """
    if action not in GALLERY_ACTIONS:
        raise make_unknown_name_error("gallery action", action, GALLERY_ACTIONS)
    module_name, function_name = GALLERY_ACTIONS[action].split(".")
    operation = getattr(importlib.import_module(f"tpu_training.gallery.{module_name}"), function_name)
    directory = storage.to_absolute_path(embeddings)
    try:
        inspect.signature(operation).bind(directory, *arguments, **options)
    except TypeError as error:
        raise InputError(f"gallery {action}: {error}.") from None
    if action in ("rename", "remove", "relabel", "list", "history"):
        for name in arguments[: 2 if action == "relabel" else None]:
            if not isinstance(name, str | None):
                raise InputError(f"gallery {action}: a name or id must be a string, not {name!r}.")
    result = operation(directory, *arguments, **options)
    if isinstance(result, Listing):
        return result
    log, state = read_gallery(directory)
    image_count = len(state.get_live_images())
    is_changeable = action != "export" and log.commit_count and image_count
    duplicates = find_duplicate_identities(Embeddings.from_gallery(log, state)) if is_changeable else []
    return GalleryChange(directory, result, image_count, state.count_individuals(), duplicates)
