"""`Gallery`: one image against a gallery, with the model loaded once."""

import functools
import io
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from tfrecords_tools.common import storage
from tfrecords_tools.common.arguments import check_argument_types
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.labels import collect_individuals
from tfrecords_tools.common.messages import logger
from tfrecords_tools.common.tables import TableSource
from tfrecords_tools.images.boxes import SUBJECT_CROP, WHOLE_IMAGE_CROP, Box
from tfrecords_tools.images.decoding import extract_crop, prepare_image
from tfrecords_tools.images.keys import make_image_key
from tfrecords_tools.images.signatures import compute_image_digest, make_signatures
from tfrecords_tools.records.reader import NO_BOX
from tpu_training.data.pixels import crop_and_resize
from tpu_training.data.vectors import compute_paired_cosines
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.gallery.files import write_copy
from tpu_training.formats.gallery.log import GalleryLog
from tpu_training.formats.gallery.snapshot import read_checked_log
from tpu_training.formats.gallery.state import GalleryImage, GalleryState
from tpu_training.formats.items import concatenate_items, get_path_and_box, make_file_array
from tpu_training.formats.manifests import EmbeddingsManifest, VectorSettings
from tpu_training.formats.run import match_training_digests
from tpu_training.gallery import adding, annotating, confirming, editing, refreshing
from tpu_training.gallery.compatibility import get_settings
from tpu_training.gallery.images import MAX_COPY_SIDE, index_by_key
from tpu_training.gallery.names import NameIndex
from tpu_training.gallery.saving import UnsavedImage, save_gallery
from tpu_training.gallery.searcher import GallerySearcher
from tpu_training.gallery.transaction import read_gallery
from tpu_training.inference.embedder import Embedder
from tpu_training.inference.subjects import SubjectFinder
from tpu_training.search.index import SingleQueryIndex, build_index
from tpu_training.search.stored_indexes import load_approximate_index

ImageInput = storage.PathLike | bytes | Image.Image | np.ndarray
Region = Box | Literal["whole"] | None
"""Left, top, right and bottom, or "whole" for an image that is already cropped."""
AUTOMATIC_ID_LENGTH, MERGED_CANDIDATE_COUNT = 12, 60
_BOX_NAME = "box"


class Match(NamedTuple):
    id: str
    label: str
    cosine: float


@dataclass
class _Snapshot:
    """The version of its directory that a `Gallery` last read."""

    log: GalleryLog | None = None
    embeddings: Embeddings | None = None
    """None while there is no stored image."""
    settings: VectorSettings | None = None

    @classmethod
    def read(cls, directory: str | None) -> "_Snapshot":
        if directory is None:
            return cls()
        log = read_checked_log(directory)
        state = log.replay_entries()
        if log.entries and not state.get_live_images():
            return cls(log, None, state.settings)
        embeddings = Embeddings.from_gallery(log, state) if log.entries else Embeddings.open(directory)
        return cls(log, embeddings, get_settings(embeddings))

    def __post_init__(self) -> None:
        self._head_stamp = self.log and self.log.get_head_stamp()

    def is_outdated(self) -> bool:
        return self.log is not None and (self.log.is_outdated() or self.log.get_head_stamp() != self._head_stamp)

    @functools.cached_property
    def labels_checksum(self) -> str | None:
        return self.embeddings.labels_checksum if self.embeddings else None

    @functools.cached_property
    def searcher(self) -> GallerySearcher | None:
        if not (stored := self.embeddings):
            return None
        return GallerySearcher(stored, load_approximate_index(stored) or SingleQueryIndex(stored.vectors))

    @functools.cached_property
    def records(self) -> tuple[NameIndex, dict[str, GalleryImage], set[str]]:
        """The names, the images by key, and the ids. Tombstones are included."""
        state = read_gallery(self.log.directory)[1] if self.log else GalleryState()
        images_by_key = {key: state.images[serial] for key, serial in index_by_key(state).items()}
        return NameIndex(state), images_by_key, {image.id for image in state.images.values()}


class Gallery:
    """`run` is a run, or a backbone's name. Images are embedded just as those of `embeddings` were.

    It follows its directory: every call first takes up the changes that others have made there.
    """

    @check_argument_types
    def __init__(self, run: storage.PathLike, embeddings: storage.PathLike | None = None) -> None:
        self._directory = None if embeddings is None else storage.to_absolute_path(embeddings)
        self._has_own_directory = embeddings is not None
        self._unsaved: dict[str, UnsavedImage] = {}
        """By key."""
        self._snapshot = _Snapshot.read(self._directory)
        self._load_model(run, self._snapshot.settings or VectorSettings())

    def __len__(self) -> int:
        return len(self._list_labels())

    def __repr__(self) -> str:
        labels = self._list_labels()
        return f"Gallery of {len(labels):,} images under {len(collect_individuals(labels)):,} names"

    @check_argument_types
    def embed(self, photo: ImageInput, box: Region = None) -> np.ndarray:
        """Returns the float32 unit vector of a file, its bytes, a Pillow image or an RGB array."""
        self._reload_if_outdated()
        return self._embed_image(photo, box)[0].vectors[0]

    @check_argument_types
    def look_up(self, photo: ImageInput | Sequence[ImageInput], k: int = 5, box: Region = None) -> list[Any]:
        """Returns the `k` best `Match`es, best first. With local features, that need not be the order of `cosine`.

        For a batch, which is a list of images or an (N, height, width, 3) array, it returns one such list per image.
        """
        if k < 1:
            raise InputError(f"k must be at least 1, not {k}.")
        self._reload_if_outdated()
        if isinstance(photo, list | tuple) or (isinstance(photo, np.ndarray) and photo.ndim == 4):
            return [self._find_matches(each, k, box) for each in photo]
        return self._find_matches(photo, k, box)

    def _find_matches(self, photo: Any, k: int, box: Region) -> list[Match]:
        query, snapshot, replaced_ids = self._embed_image(photo, box)[0], self._snapshot, self._get_replaced_ids()
        parts = [image.embeddings for image in self._unsaved.values()]
        if (stored := snapshot.embeddings) and snapshot.searcher:
            rows = snapshot.searcher.find_best_rows(
                query, (max(k, MERGED_CANDIDATE_COUNT) if parts else k) + len(replaced_ids)
            )
            kept_rows = [row for row in rows.tolist() if stored.ids[row] not in replaced_ids]
            parts = [stored.select_rows(np.array(kept_rows)), *parts] if kept_rows else parts
        if not parts:
            return []
        vectors = np.vstack([part.vectors[:] for part in parts])
        candidates = Embeddings(**vars(concatenate_items(parts)), vectors=vectors, path="", manifest=query.manifest)
        # Unsaved images are not in the stored index, so they compete with its best candidates in a second search.
        rows = np.arange(min(k, len(candidates)))
        if self._unsaved:
            rows = GallerySearcher(candidates, build_index(vectors, "numpy"), can_read_labels=False).find_best_rows(
                query, k
            )
        cosines = compute_paired_cosines(query.vectors, np.zeros_like(rows), vectors, rows)
        return [
            Match(candidates.ids[row], candidates.labels[row], cosine)
            for row, cosine in zip(rows, cosines.tolist(), strict=True)
        ]

    @check_argument_types
    def add(
        self,
        photo: ImageInput,
        label: str,
        id: str | None = None,
        box: Region = None,
        new: bool = False,
        restore: bool = False,
    ) -> str:
        """Adds a named image, without retraining, and returns its id: by default the file's name.

        An image is held once. If the gallery has it already, an explicit `id` replaces its id and its label.
        `new` and `restore` are as in `gallery add`.
        """
        if not isinstance(label, str) or label != label.strip() or "\0" in label:
            raise InputError(f"A label is an individual's name, with no space at either end, not {label!r}.")
        self._reload_if_outdated()
        names, images_by_key, taken_ids = self._snapshot.records
        label, (embeddings, content) = names.resolve_label(label, new), self._embed_image(photo, box)
        (key,) = embeddings.get_keys()
        held = images_by_key.get(key)
        tombstone = held if held and held.is_removed else None
        if not restore and (tombstone or names.is_removed(label)):
            raise InputError(f"This image, or the individual {label!r}, was removed. Pass restore=True to add it.")
        image_id = tombstone.id if tombstone else self._select_id(photo, key) if id is None else id
        other_unsaved_ids = (image.embeddings.ids[0] for other, image in self._unsaved.items() if other != key)
        is_taken = (image_id in taken_ids and not (held and held.id == image_id)) or image_id in other_unsaved_ids
        if is_taken or not isinstance(image_id, str) or not image_id or image_id != image_id.strip():
            raise InputError(f"The id {image_id!r} is taken or empty, or has a space at an end. Pass another as id=.")
        replaced_id = held.id if held and not tombstone else None
        previous = [(held.id, held.label)] if held and not tombstone else []
        if earlier := self._unsaved.get(key):
            previous = [(earlier.embeddings.ids[0], earlier.embeddings.labels[0])]
        for previous_id, previous_label in previous:
            message = f"The gallery has this image as {previous_id!r} of {previous_label!r}."
            if id is None and previous_label != label:
                raise InputError(f"{message} The image is taken: correct its label with relabel(), or pass id=.")
            if id is None:
                return previous_id
            logger.warning(f"{message} It is now {image_id!r} of {label!r}.")
        embeddings.ids, embeddings.labels = [image_id], [label]
        crop = extract_crop(
            prepare_image(content, _to_boxes(get_path_and_box(embeddings, 0)[1]), MAX_COPY_SIDE), _BOX_NAME
        )
        self._unsaved[key] = UnsavedImage(
            embeddings,
            write_copy(storage.get_temporary_directory(), crop),
            restore,
            replaced_id,
            self._snapshot.labels_checksum,
        )
        return embeddings.ids[0]

    def save(self, out: storage.PathLike) -> Embeddings:
        """Writes a gallery directory, which may be the one that was opened. What others have changed there stays.

        A gallery that was opened without a directory follows `out` from then on.
        """
        if not len(self):
            raise InputError("The gallery is empty.")
        self._save_to(out)
        if not self._has_own_directory:
            self._directory, self._has_own_directory = storage.to_absolute_path(out), True
        if self._directory and storage.is_same_path(self._directory, out):
            self._unsaved = {}
            self._reload_snapshot()
        return Embeddings.open(out)

    def add_folder(self, source: TableSource, label: str | None = None, **options: Any) -> str:
        """This and the methods below do what the `gallery` verb does, to the opened directory, and return a summary."""
        return self._apply_change(adding.add_images, source, self._run, label, **options)

    def confirm(self, decisions: TableSource, query: storage.PathLike | None = None, **options: Any) -> str:
        return self._apply_change(confirming.confirm_decisions, decisions, query, run=self._run, **options)

    def rename(self, old: str, new: str) -> str:
        return self._apply_change(editing.rename_individual, old, new)

    def remove(self, *names: str) -> str:
        return self._apply_change(editing.remove_entries, *names)

    def relabel(self, image: str, name: str, new: bool = False) -> str:
        return self._apply_change(editing.relabel_image, image, name, new)

    def annotate(self, table: TableSource, query: storage.PathLike | None = None) -> str:
        return self._apply_change(annotating.annotate_images, table, query)

    def refresh(self, run: storage.PathLike, skip_bad: bool = False) -> str:
        return self._apply_change(refreshing.refresh_vectors, run, skip_bad)

    def undo(self, to: int | None = None) -> str:
        return self._apply_change(editing.undo_change, to)

    def _apply_change(self, operation: Callable[..., str], *arguments: Any, **options: Any) -> str:
        """A gallery without a directory gets a temporary one, whose history `save` carries over."""
        directory = self._directory or tempfile.mkdtemp(dir=storage.get_temporary_directory())
        if self._unsaved:
            self._save_to(directory)
            self._directory, self._unsaved = directory, {}
        summary = operation(directory, *arguments, **options)
        self._directory = directory
        self._reload_snapshot()
        return summary

    def _save_to(self, out: storage.PathLike) -> None:
        if self._unsaved and (seen := self._embedder.load_training_digests()) is not None:
            parts = [image.embeddings for image in self._unsaved.values()]
            digests = np.concatenate([part.signatures["digest"] for part in parts if part.signatures is not None])
            for part, is_held_out, is_trained in zip(parts, *match_training_digests(seen, digests), strict=True):
                part.held_out[0], part.trained[0] = is_held_out, is_trained
        save_gallery(out, self._directory, list(self._unsaved.values()), self._settings)

    def _reload_if_outdated(self) -> None:
        if self._snapshot.is_outdated():
            self._reload_snapshot()

    def _reload_snapshot(self) -> None:
        previous, snapshot = self._snapshot, _Snapshot.read(self._directory)
        settings = snapshot.settings or VectorSettings()
        is_same_model = settings.model in (None, self._embedder.model_fingerprint)
        if self._unsaved and not is_same_model:
            raise InputError(f"{self._directory} has another model now. Open it, and add the unsaved images again.")
        if snapshot.settings not in (None, previous.settings):
            self._load_model(self._run if is_same_model else settings.run or self._run, settings)
        self._snapshot = snapshot

    def _load_model(self, run: storage.PathLike, stored: VectorSettings) -> None:
        """`stored` is the directory's settings."""
        embedder = Embedder.open(run).with_settings(stored)
        forward = embedder.make_runner(1)
        blank = np.zeros((embedder.image_preprocessing.height, embedder.image_preprocessing.width, 3), np.uint8)
        width = embedder.split_outputs(forward.predict_single(blank)[None])[0].shape[1]
        if stored.model not in (None, embedder.model_fingerprint) or stored.width not in (None, width):
            raise InputError(f"{self._directory} was not made by {os.fspath(run)}. Embed the gallery with this model.")
        self._run: storage.PathLike = run
        self._embedder: Embedder = embedder
        self._forward = forward
        self._settings = replace(embedder.settings, crop=stored.crop or embedder.image_config.main_crop, width=width)

    @functools.cached_property
    def _subject_finder(self) -> SubjectFinder:
        return SubjectFinder()

    def _get_replaced_ids(self) -> set[str | None]:
        return {image.replaced_id for image in self._unsaved.values()} - {None}

    def _list_labels(self) -> list[str]:
        self._reload_if_outdated()
        replaced_ids = self._get_replaced_ids()
        embeddings = self._snapshot.embeddings
        stored = zip(embeddings.ids, embeddings.labels, strict=True) if embeddings else ()
        labels = [label for image_id, label in stored if image_id not in replaced_ids]
        return labels + [image.embeddings.labels[0] for image in self._unsaved.values()]

    @staticmethod
    def _select_id(photo: ImageInput, key: str) -> str:
        if isinstance(photo, str | os.PathLike):
            return os.path.basename(photo)
        return (
            f"photo-{storage.compute_fingerprint(key)[:AUTOMATIC_ID_LENGTH]}"  # Another writer would use a count too.
        )

    def _embed_image(self, photo: ImageInput, box: Region) -> tuple[Embeddings, bytes]:
        """Returns one row without an id or a label, and the file's content."""
        if box is None and self._settings.crop not in (WHOLE_IMAGE_CROP, SUBJECT_CROP):
            raise InputError(
                f"This gallery holds {self._settings.crop} crops. Pass box=(left, top, right, bottom), "
                'or box="whole" if the image is cropped already.'
            )
        path = storage.to_absolute_path(photo) if isinstance(photo, str | os.PathLike) else ""
        try:
            content = _read_content(photo)
            if box is None and self._settings.crop == SUBJECT_CROP:
                box = self._subject_finder.find_box(prepare_image(content).content)
            prepared = prepare_image(content, _to_boxes(box))
        except (InputError, OSError) as error:
            raise InputError(f"{path or 'The image'}: {error}.") from None
        encoded = prepared.content, prepared.boxes.get(_BOX_NAME, NO_BOX)
        pixels = crop_and_resize(*encoded, self._embedder.image_preprocessing)
        vectors, patch_maps = self._embedder.split_outputs(self._forward.predict_single(pixels)[None])
        local = self._embedder.extract_local_features(patch_maps, [encoded]) if patch_maps else None
        digest = compute_image_digest(content)
        embeddings = Embeddings(
            [""],
            [""],
            columns={name: [value] for name, value in prepared.exif.items()},
            signatures=make_signatures([digest], [prepared.thumbnail]),
            local_features=local,
            files=make_file_array([path], [_to_boxes(box).get(_BOX_NAME)]),
            keys=np.array([make_image_key(digest, prepared.source_boxes.get(_BOX_NAME))], bytes),
            vectors=vectors,
            path="",
            manifest=EmbeddingsManifest(**self._settings.to_dict()),
        )
        return embeddings, content


def _to_boxes(box: Region) -> dict[str, Box]:
    return {} if box is None or isinstance(box, str) else {_BOX_NAME: box}


def _read_content(photo: ImageInput) -> bytes:
    if isinstance(photo, np.ndarray):
        if photo.dtype != np.uint8 or photo.ndim < 2 or photo.shape[2:] not in ((), (3,), (4,)) or not photo.size:
            raise InputError(f"expected uint8 pixels of shape (height, width, 3), not {photo.dtype} of {photo.shape}")
        photo = Image.fromarray(photo)
    if isinstance(photo, Image.Image):
        buffer = io.BytesIO()
        ImageOps.exif_transpose(photo).save(buffer, "TIFF")  # It holds every mode, without loss.
        return buffer.getvalue()
    return photo if isinstance(photo, bytes) else storage.read_bytes(photo)
