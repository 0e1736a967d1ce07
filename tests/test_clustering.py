import numpy as np
import pytest
from helpers import make_burst_vectors, read_csv, write_csv, write_external_embeddings

import tpu_training
from tpu_training.clustering import dendrogram
from tpu_training.evaluation.metrics import compute_adjusted_rand_index
from tpu_training.formats import embeddings_writer
from tpu_training.formats.items import Items


def make_classes(sizes, width=64, std=0.5):
    random = np.random.default_rng(0)
    who = random.permutation(np.repeat(np.arange(len(sizes)), sizes))
    return make_burst_vectors(random, random.normal(size=(len(sizes), width)), who, encounter_std=std)[:2]


CLASS_SIZES = {
    "large": [200] * 10,
    "one huge": [1500, 40, 9, 2, 1, 1],
    "every size": [600, 150, 60, 30, 23, 20, 12, *[5] * 10, *[2] * 30, *[1] * 100],
    "mostly alone": [*[1] * 300, *[2] * 60, *[3] * 30],
    "medium": list(range(1, 45)),
    "tiny": [2] * 8 + [1] * 8,
}


@pytest.mark.parametrize(("width", "std"), [(64, 0.5), (32, 0.2), (256, 0.9)])
@pytest.mark.parametrize("name", CLASS_SIZES)
def test_separable_classes_of_any_size_are_recovered_also_in_day_long_encounters(tmp_path, name, width, std):
    vectors, who = make_classes(CLASS_SIZES[name], width, std)
    days = np.arange(len(who)) // 50 if width == 64 else who // 2
    images = write_external_embeddings(tmp_path / "e", vectors, who, encounter=days)
    assert tpu_training.cluster(images, tmp_path / "out.csv").score >= 0.95


def test_a_species_is_not_one_individual(tmp_path):
    random = np.random.default_rng(0)
    vectors, who = make_classes([3] * 200, width=12, std=0.15)
    species = 3 * random.normal(size=(2, 256))[who % 2]
    images = write_external_embeddings(tmp_path / "e", species + vectors @ random.normal(size=(12, 256)) / 4, who)
    assert tpu_training.cluster(images, tmp_path / "out.csv").score > 0.9


@pytest.mark.parametrize("size", [4, 60])
def test_boxes_in_one_image_are_never_one_cluster(tmp_path, size):
    vectors, who = make_classes([size] * 12)
    frames = np.arange(len(who))
    first, second, third = np.flatnonzero(who == 0)[:3]
    frames[[second, third]], vectors[second] = first, vectors[first]
    keys = np.array([f"sha256:{frame:024d}@{row}_0_9_9" for row, frame in enumerate(frames)], bytes)
    items = Items(list(map(str, range(len(who)))), list(map(str, who)), keys=keys)
    result = tpu_training.cluster(
        embeddings_writer.write_embeddings(tmp_path / "e", items, [vectors]), tmp_path / "out.csv"
    )
    assert len(set(result.clusters[[first, second, third]])) == 3 and result.score > 0.9


def test_identical_vectors_are_one_cluster(tmp_path):
    images = write_external_embeddings(tmp_path / "e", np.ones((150, 8)))
    assert not tpu_training.cluster(images, tmp_path / "out.csv").clusters.any()


def test_only_a_seasons_new_animals_are_taken(tmp_path):
    images = write_external_embeddings(tmp_path / "e", np.random.default_rng(0).normal(size=(60, 16)))
    sheet = write_csv(tmp_path / "s.csv", ["image", "answer"], [("e1", "Tom"), ("e2", "new_individual")])
    assert tpu_training.cluster(images, tmp_path / "out.csv", new_in=sheet).ids == ["e2"]
    rows = [("e1", "Tom", ""), ("e3", "new-0123ab-4", ""), ("e4", "Ann", "yes"), ("e5", "Ann", "")]
    decisions = write_csv(tmp_path / "d.csv", ["image", "answer", "new"], rows)
    assert tpu_training.cluster(images, tmp_path / "out.csv", new_in=decisions).ids == ["e3", "e4", "e5"]


@pytest.mark.parametrize("size", [2, 5, 30])
def test_clusters_need_no_count_and_no_labels(tmp_path, monkeypatch, size):
    monkeypatch.setattr(dendrogram, "MAX_PARTITION_SIZE", 100)
    random = np.random.default_rng(0)
    vectors, who, _ = make_burst_vectors(
        random, random.normal(size=(300, 64)), np.arange(600) // size, encounter_std=0.7
    )
    labelled = tpu_training.cluster(write_external_embeddings(tmp_path / "l", vectors, who), tmp_path / "out.csv")
    blind = tpu_training.cluster(write_external_embeddings(tmp_path / "u", vectors), tmp_path / "out.csv")
    assert labelled.score > 0.9 and (blind.clusters == labelled.clusters).all()
    assert [row[:2] for row in read_csv(blind)] == [
        ["id", "cluster"],
        *([f"u{n}", str(number)] for n, number in enumerate(blind.clusters)),
    ]
    assert tpu_training.cluster(tmp_path / "l", tmp_path / "out.csv", train=tmp_path / "l").score >= labelled.score
    shuffled = write_external_embeddings(tmp_path / "s", vectors, random.permutation(who))
    assert abs(tpu_training.cluster(shuffled, tmp_path / "out.csv").score) < 0.02


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [1, 2, 3, 8])
def test_clusters_of_a_tiny_set(tmp_path, count):
    photos = write_external_embeddings(tmp_path / "e", np.eye(8)[np.arange(count) // 2])
    result = tpu_training.cluster(photos, tmp_path / "out.csv", review=tmp_path / "r.html")
    assert len(result.clusters) == count and len(result.duplicates) == count // 2


def test_the_adjusted_rand_index():
    assert compute_adjusted_rand_index(np.array([0, 0, 1, 2]), np.array([0, 0, 1, 1])) == pytest.approx(4 / 7)


@pytest.mark.parametrize("image_count", [30, 60, 90])
def test_a_small_set_of_similar_individuals_is_not_one_cluster(image_count):
    random, labels = np.random.default_rng(0), np.arange(image_count) // 2
    poses = 3 * random.normal(size=(image_count, 4)) @ random.normal(size=(4, 64)) / 8
    vectors = (
        2 + random.normal(size=(image_count, 64))[labels] * 0.6 + poses + 0.3 * random.normal(size=(image_count, 64))
    )
    assert np.bincount(tpu_training.cluster(vectors).clusters).max() <= image_count / 3
