"""Several embeddings of the same images, side by side."""

from collections.abc import Iterator, Sequence

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError, format_list
from tfrecords_tools.images.signatures import SIGNATURE_DTYPE, compute_image_digest
from tpu_training.data.vectors import l2_normalize
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.items import Items
from tpu_training.formats.manifests import EmbeddingsManifest
from tpu_training.formats.rows import make_block_slices


class JoinedEmbeddings:
    """Rows are matched by id, in the first part's order. The cosine is the parts' weighted mean cosine."""

    def __init__(self, sources: Sequence[storage.PathLike], weights: Sequence[float] | None = None) -> None:
        if not sources:
            raise InputError("Name at least one embeddings directory.")
        self.parts = [Embeddings.open(source) for source in sources]
        shares = np.array(weights or [1] * len(sources), np.float64)
        if len(shares) != len(sources) or not (np.isfinite(shares) & (shares > 0)).all():
            raise InputError(f"Expected {len(sources)} weights above 0, one a part, not {shares.tolist()}.")
        self._scales = np.sqrt(shares / shares.sum()).astype(np.float32)
        first = self.parts[0]
        self._rows = [_align_rows_by_id(part, first) for part in self.parts]
        self.items = self._merge_items()
        self.models = [part.model for part in self.parts]
        self.widths = [part.vectors.shape[1] for part in self.parts]
        self.model = storage.compute_fingerprint(self.models, self.widths, self._scales.tolist())
        self.fingerprint = storage.compute_fingerprint([part.fingerprint for part in self.parts], self._scales.tolist())
        self.manifest = EmbeddingsManifest(
            skipped=first.skipped,
            source=first.manifest.source,
            crop=first.manifest.crop,
            validation_score=max(filter(None, (part.manifest.validation_score for part in self.parts)), default=None),
            local=next((part.manifest.local for part in self.parts if part.local_features is not None), None),
        )
        """What the parts' manifests say that also holds for vectors derived from them."""

    @property
    def checksums(self) -> list[str]:
        return [part.checksum for part in self.parts]

    @property
    def content_key(self) -> str:
        return storage.compute_fingerprint([part.content_key for part in self.parts], self._scales.tolist())

    def compute_digests(self) -> np.ndarray:
        """What a fusion run knows its images by: their files' digests or, without those, their vectors'."""
        if self.items.signatures is not None:
            return self.items.signatures["digest"]
        return np.array(
            [compute_image_digest(row.tobytes()) for block in self.iterate_blocks() for row in block],
            SIGNATURE_DTYPE["digest"],
        )

    def _merge_items(self) -> Items:
        aligned = [part.select_items(rows) for part, rows in zip(self.parts, self._rows, strict=True)]
        merged = aligned[0]
        for part, other in zip(self.parts[1:], aligned[1:], strict=True):
            pairs = list(zip(merged.labels, other.labels, strict=True))
            conflicting_ids = [
                f"{id_}: {a!r} or {b!r}" for id_, (a, b) in zip(merged.ids, pairs, strict=True) if a and b and a != b
            ]
            if conflicting_ids:
                raise InputError(f"{part.path} labels some images differently:{format_list(conflicting_ids)}")
            merged.labels = [a or b for a, b in pairs]
            merged.columns = other.columns | merged.columns
            merged.signatures = other.signatures if merged.signatures is None else merged.signatures
            merged.local_features = other.local_features if merged.local_features is None else merged.local_features
            merged.keys = other.keys if merged.files is None and other.files is not None else merged.keys
            merged.files = other.files if merged.files is None else merged.files
            merged.trained |= other.trained
            merged.held_out |= other.held_out
        merged.held_out &= ~merged.trained  # One model's training is enough to spoil an image for validation.
        return merged

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        pieces = zip(self.parts, self._rows, self._scales, strict=True)
        return np.concatenate([l2_normalize(part.vectors[own[rows]]) * scale for part, own, scale in pieces], axis=1)

    def iterate_blocks(self) -> Iterator[np.ndarray]:
        return (self[rows] for rows in make_block_slices(self.parts[0].vectors))


def _align_rows_by_id(part: Embeddings, first: Embeddings) -> np.ndarray:
    if part.ids == first.ids:
        return np.arange(len(part))
    rows = {id_: row for row, id_ in enumerate(part.ids)}
    unshared = sorted(rows.keys() ^ set(first.ids))
    if unshared:
        raise InputError(f"These ids are in only one of {first.path} and {part.path}:{format_list(unshared)}")
    return np.array([rows[id_] for id_ in first.ids])
