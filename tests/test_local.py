from dataclasses import replace

import numpy as np
import oracles
import pytest
from helpers import write_image_dataset

import tpu_training
from tfrecords_tools.common.errors import InputError
from tpu_training.formats import embeddings_writer
from tpu_training.formats.items import Items
from tpu_training.reranking.patch_shortlists import score_shortlists
from tpu_training.search.local_features import LOCAL_FEATURE_BYTES
from tpu_training.search.patches import PATCH_FEATURE_BYTES, find_matched_coordinates


def write_patch_embeddings(directory, seed, labels, has_informative_patches=True):
    """Writes noisy vectors of 40 classes. Each image has a third of its class's patches, in another order."""
    shared, random = np.random.default_rng(0), np.random.default_rng(seed)
    centres, class_patches = shared.normal(size=(40, 16)), shared.integers(1, 256, (40, 160, 50), np.uint8)
    patches = random.integers(1, 256, (len(labels), 160, 50), np.uint8)
    for row, label in enumerate(labels if has_informative_patches else ()):
        patches[row, random.permutation(160)[:50]] = class_patches[label, random.permutation(160)[:50]]
    items = Items(
        [f"{seed}-{n}" for n in range(len(labels))],
        list(map(str, labels)),
        local_features=patches.reshape(len(labels), -1),
    )
    vectors = centres[labels] + 1.2 * random.normal(size=(len(labels), 16))
    return embeddings_writer.write_embeddings(directory / str(seed), items, [vectors], local="model")


@pytest.mark.parametrize("knn_backend", ["numpy", pytest.param("engine", marks=pytest.mark.engine)])
def test_scores_equal_the_oracle(tmp_path, knn_backend):
    local = np.array(write_patch_embeddings(tmp_path, 1, [0, 0, 1]).local_features)
    local[1, PATCH_FEATURE_BYTES // 2 :] = 0  # A small image has fewer patches.
    rows = np.array([[0, 1, 2, -1]] * 3)
    expected = [[*oracles.compute_patch_scores(query, local), 0] for query in local]
    np.testing.assert_allclose(score_shortlists(local, local, rows, knn_backend), expected, rtol=1e-5, atol=1e-5)
    coordinates = find_matched_coordinates(local[0], local[0], 12)
    assert coordinates.shape == (12, 4) and (coordinates[:, :2] == coordinates[:, 2:]).all()


def test_local_matching_improves_on_noisy_vectors(tmp_path):
    queries, gallery = (
        write_patch_embeddings(tmp_path, 1, np.arange(40)),
        write_patch_embeddings(tmp_path, 2, np.arange(120) % 40),
    )
    scores = tpu_training.search(queries, gallery, tmp_path / "out.csv", rerank="local").scores
    assert scores["local"] > scores["none"] + 0.3
    identification_scores = [
        tpu_training.identify(queries, gallery, tmp_path / "o.csv", -1, rerank=method).score
        for method in ("none", "auto")
    ]
    assert identification_scores[1] > 0.9 > identification_scores[0] + 0.2


def test_uninformative_patches_do_not_lower_the_score(tmp_path):
    queries, gallery = (
        write_patch_embeddings(tmp_path, 1, np.arange(40), False),
        write_patch_embeddings(tmp_path, 2, np.arange(120) % 40, False),
    )
    identification_scores = [
        tpu_training.identify(queries, gallery, tmp_path / "o.csv", -1, rerank=method).score
        for method in ("none", "auto")
    ]
    assert identification_scores[1] > identification_scores[0] - 0.05
    result = tpu_training.search(queries, gallery, tmp_path / "out.csv", rerank="local")
    assert result.scores["local"] > result.scores["none"] - 0.005 and "patches only" in result.reason


@pytest.mark.engine
def test_local_features_are_stored_joined_and_drawn(run, records, embedded, tmp_path):
    local = tpu_training.embed(run, records, out=tmp_path / "local", local=True)
    np.testing.assert_allclose(local.vectors, embedded.vectors, atol=1e-5)
    assert local.local_features.shape == (60, LOCAL_FEATURE_BYTES) and LOCAL_FEATURE_BYTES <= 64_000
    joined = tpu_training.concat(embedded, local, out=tmp_path / "joined")
    assert (joined.local_features == local.local_features).all()
    patches_only = embeddings_writer.write_embeddings(
        tmp_path / "patches",
        replace(local.select_items(np.arange(60)), local_features=local.local_features[:, :PATCH_FEATURE_BYTES]),
        [joined.vectors],
        **joined.manifest.to_dict(),
    )
    page = tpu_training.search(joined, patches_only, tmp_path / "out.csv").show(queries=2)
    assert page.count("<svg") == 2 and page.count("<line") >= 2  # test_keypoints.py draws keypoints.
    assert "both sides need" in tpu_training.search(local, embedded, tmp_path / "out.csv").reason
    with pytest.raises(InputError, match="embed --local"):
        tpu_training.search(embedded, embedded, tmp_path / "out.csv", rerank="local")

    gallery = tpu_training.Gallery(run, local)
    gallery.add((write_image_dataset(tmp_path / "again", 1) / "images/0000.jpg").read_bytes() + b"\0", "class0", "copy")
    saved = gallery.save(local.path).local_features
    patch_sets = (each[:PATCH_FEATURE_BYTES].reshape(160, 50) for each in (saved[0], saved[-1]))
    # Patches that tie may come in any order, so they are sorted by their coordinates.
    original, copy = (np.unpackbits(patches[np.lexsort(patches[:, 48:].T)]) for patches in patch_sets)
    assert len(saved) == 61 and np.sum(original != copy) < 0.02 * original.sum()
