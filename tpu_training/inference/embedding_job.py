"""Embedding a source into a directory, in parts that an interrupted job keeps."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.progress import track_progress
from tfrecords_tools.common.tables import TableSource
from tfrecords_tools.sources.file_dataset import open_images
from tfrecords_tools.sources.options import reject_inapplicable_options
from tpu_training import engines
from tpu_training.formats import embeddings_writer
from tpu_training.formats.arrays import map_array, save_array
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.items import Items
from tpu_training.formats.manifests import EmbeddingsManifest
from tpu_training.formats.migrations import needs_image_metadata
from tpu_training.formats.rows import concatenate_lazily, make_block_slices, select_rows_lazily
from tpu_training.inference.embedder import Embedder
from tpu_training.inference.sources import EmbeddingSource, make_fusion_source, make_image_source

ROWS_PER_PART, ROWS_PER_PART_WITH_LOCAL_FEATURES = 16384, 2048


def embed_sources(
    out: storage.PathLike,
    embedder: Embedder,
    sources: list[TableSource],
    crop: str | None,
    batch_size: int | None,
    options: dict[str, Any],
) -> None:
    """Writes the embeddings of `sources` to `out`, unless it already holds them."""
    if embedder.run and not embedder.preprocessing:
        reject_inapplicable_options("a fusion run", crop=crop, local=embedder.has_local_features, **options)
        embedding_source = make_fusion_source(embedder.run, sources)
    elif len(sources) > 1:
        raise InputError("Name one source. Only a fusion run takes several.")
    else:
        embedding_source = make_image_source(embedder, open_images(sources[0], **options), crop)
    choices = [bool(embedder.settings.flip), *(["patches and keypoints"] if embedder.has_local_features else [])]
    made_from = storage.compute_fingerprint(embedder.model_fingerprint, embedding_source.fingerprint_inputs, *choices)
    manifest = replace(embedding_source.manifest, **embedder.settings.to_dict(), made_from=made_from)
    manifest.validation_score = (embedder.run.validation or {}).get("value") if embedder.run else None
    if done := embeddings_writer.load_if_up_to_date(out, made_from):
        if needs_image_metadata(done.manifest):
            engines.run_on_chief(lambda: _upgrade_legacy_embeddings(done, embedding_source.make_items(), manifest))
        return

    count = len(embedding_source.loader_rows)
    with ExitStack() as stack:
        writer = (
            stack.enter_context(embeddings_writer.open_embeddings_writer(out, manifest)) if engines.is_chief() else None
        )
        runner, loader = embedder.make_runner(count, batch_size), embedding_source.make_loader()
        paths = _embed_in_parts(
            embedder, embedding_source, lambda part: runner.iter_output_batches(loader, part), out, made_from
        )

        def write_output() -> None:
            assert writer is not None
            items, vectors = embedding_source.make_items(), _load_parts_in_order(paths, embedding_source.loader_rows)
            if embedder.has_local_features:
                items.local_features = _load_parts_in_order(
                    list(map(_get_local_features_path, paths)), embedding_source.loader_rows
                )
            writer.write_files(items, (vectors[rows] for rows in make_block_slices(vectors)))

        engines.run_on_chief(write_output)


def _upgrade_legacy_embeddings(earlier: Embeddings, items: Items, manifest: EmbeddingsManifest) -> None:
    """Keeps an earlier format's vectors, and any edits to its table, and adds what it did not store."""
    items.labels, items.columns = earlier.labels, items.columns | earlier.columns
    embeddings_writer.write_embeddings(
        earlier.path, items, embeddings_writer.iterate_vector_blocks(earlier), **manifest.to_dict()
    )


def _embed_in_parts(
    embedder: Embedder,
    source: EmbeddingSource,
    batches: Callable[[np.ndarray], Iterator[np.ndarray]],
    out: storage.PathLike,
    made_from: str,
) -> list[str]:
    """Each part is saved as it is done, and kept by the next attempt."""
    paths, count = [], len(source.loader_rows)
    part_size = ROWS_PER_PART_WITH_LOCAL_FEATURES if embedder.has_local_features else ROWS_PER_PART
    with track_progress("embed", count) as advance:
        for start in range(0, count, part_size):
            part = np.arange(start, min(start + part_size, count))
            paths.append(storage.join_path(out, f"part-{made_from}-{start:09d}.npy"))
            if engines.broadcast_from_chief(storage.exists(paths[-1])):
                advance(len(part))
                continue
            vector_batches, local_batches, done = [], [], 0
            for batch in batches(part):
                vectors, patch_maps = embedder.split_outputs(batch)
                vector_batches.append(vectors)
                if patch_maps and source.read_images and engines.is_chief():
                    encoded = source.read_images(part[done : done + len(batch)])
                    local_batches.append(embedder.extract_local_features(patch_maps, encoded))
                done += len(batch)
                advance(len(batch))
            if local_batches:  # First, as the vectors' file marks the part as done.
                save_array(_get_local_features_path(paths[-1]), concatenate_lazily(local_batches))
            if engines.is_chief():
                save_array(paths[-1], np.concatenate(vector_batches))
    return paths


def _get_local_features_path(path: str) -> str:
    return path.removesuffix(".npy") + "-local.npy"


def _load_parts_in_order(paths: list[str], positions: np.ndarray) -> np.ndarray:
    """Records are read in their shuffled order; rows come out in the order of the user's table."""
    return select_rows_lazily(concatenate_lazily([map_array(path) for path in paths]), positions)
