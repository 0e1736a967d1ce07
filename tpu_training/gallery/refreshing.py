"""`gallery refresh`: every image is embedded again from the gallery's own copy."""

import tempfile
from dataclasses import replace

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.images.boxes import WHOLE_IMAGE_CROP
from tfrecords_tools.sources.file_dataset import ImageFileDataset
from tpu_training.formats.embeddings import Embeddings
from tpu_training.gallery.compatibility import get_settings
from tpu_training.gallery.image_resolver import ImageResolver
from tpu_training.gallery.images import repair_copies, store_segment
from tpu_training.gallery.transaction import Transaction, open_transaction
from tpu_training.inference.embedder import Embedder


def refresh_vectors(directory: storage.PathLike, run: storage.PathLike, skip_bad: bool = False) -> str:
    """With `skip_bad`, an image that has no usable copy is removed. Otherwise it is an error."""
    command = ["gallery", "refresh", storage.to_absolute_path(run) if storage.exists(run) else run]
    with open_transaction(directory, command) as transaction, tempfile.TemporaryDirectory() as temporary_directory:
        state, embedder = transaction.state, Embedder.open(run)
        embedder.has_local_features = state.has_local
        _store_missing_copies(transaction)
        current = Embeddings.from_gallery(transaction.history, state)
        image_set = ImageFileDataset(ImageResolver(current).build_source(temporary_directory, skip_bad), skip_bad)
        refreshed = embedder.embed_images(image_set, WHOLE_IMAGE_CROP, np.arange(len(image_set.items)))
        if refreshed.signatures is not None and current.signatures is not None:  # Sketches are of the originals.
            rows_by_id = {id_: row for row, id_ in enumerate(current.ids)}
            refreshed.signatures = current.signatures[[rows_by_id[id_] for id_ in refreshed.ids]]

        segment = store_segment(transaction.directory, refreshed, embedder.has_local_features)
        rows, splits = {id_: row for row, id_ in enumerate(refreshed.ids)}, refreshed.get_split_names()
        for serial, image in state.get_live_images().items():
            if image.id in rows:
                state.update_image(serial, segment=segment, row=rows[image.id], split=splits[rows[image.id]])
            else:
                state.update_image(serial, is_removed=True)
        state.settings = replace(get_settings(refreshed), crop=current.manifest.crop, source=current.manifest.source)
        summary = f"embedded {len(refreshed):,} images with {state.settings.run}"
        removed_count = len(current) - len(refreshed)
        return transaction.commit_changes(summary + (f"; removed {removed_count:,}" if removed_count else ""))


def _store_missing_copies(transaction: Transaction) -> None:
    """Looks for the original of each image whose copy is absent or damaged."""
    without_copies = transaction.state.copy_state()
    serials_by_row = dict(enumerate(without_copies.get_live_images()))
    for serial in serials_by_row.values():
        without_copies.update_image(serial, copy="")
    originals = Embeddings.from_gallery(transaction.history, without_copies)
    repair_copies(transaction.directory, transaction.state, originals, serials_by_row)
