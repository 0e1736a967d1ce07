"""Foreground masks, keypoints, their votes, and the fusion, on drawn animals that differ only in their spots."""

import json
from dataclasses import replace
from unittest import mock

import cv2
import numpy as np
import oracles
import pytest
from helpers import TINY_SETTINGS, encode_image, write_csv
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tpu_training
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.records.reader import NO_BOX
from tpu_training.clustering import grouping
from tpu_training.clustering.dendrogram import Dendrogram
from tpu_training.evaluation.encounters import find_bursts
from tpu_training.formats import embeddings_writer
from tpu_training.gallery.image_resolver import ImageResolver
from tpu_training.inference import local_features, subjects
from tpu_training.inference.foreground import compute_foreground_scores, find_subject_box
from tpu_training.inference.keypoint_extraction import extract_keypoints
from tpu_training.inference.local_features import PatchMap
from tpu_training.models.preprocessing import Preprocessing
from tpu_training.reranking.fusion import FusionWeights, MatchScores
from tpu_training.reranking.fusion_weights import select_unlabelled_weights, select_weights_by_agreement
from tpu_training.search import keypoint_index, local_index
from tpu_training.search.inspection import MatchInspector
from tpu_training.search.keypoint_index import KeypointIndex
from tpu_training.search.keypoints import Keypoints
from tpu_training.search.patches import PATCH_FEATURE_BYTES
from tpu_training.search.ranking import Ranking

INDIVIDUAL_COUNT, SIDE, NO_SUBJECT = 12, 72, np.ones((4, 4), np.float32)


def draw_individual(individual, seed):
    """The individual's spots, shifted, with another contrast and noise."""
    spots = cv2.GaussianBlur(np.random.default_rng(individual).normal(size=(SIDE + 12, SIDE + 12)), (0, 0), 2)
    random = np.random.default_rng([individual, seed])
    top, left = random.integers(12, size=2)
    pixels = random.uniform(250, 400) * spots[top : top + SIDE, left : left + SIDE] + random.normal(
        128, 3, (SIDE, SIDE)
    )
    return pixels.clip(0, 255).astype(np.uint8)


def find_keypoints(pixels, foreground=NO_SUBJECT, box=NO_BOX):
    keypoints = extract_keypoints((encode_image(Image.fromarray(pixels), "PNG"), box), foreground)
    return Keypoints.from_bytes(keypoints.to_bytes())


def make_keypoint_index(images, groups, knn_backend="numpy"):
    return KeypointIndex(np.stack([image.to_bytes() for image in images]), np.array(groups), knn_backend)


def make_patch_cosines(regions, noise=0.03):
    """Patches with one number in `regions` have nearly the same features."""
    random = np.random.default_rng(0)
    features = np.eye(64)[regions.ravel()] + noise * random.normal(size=(regions.size, 64))
    return (oracles.normalize_rows(features) @ oracles.normalize_rows(features).T).reshape(regions.shape * 2)


@given(st.integers(0, 11), st.integers(0, 11), st.integers(3, 5), st.integers(3, 5))
def test_a_subject_is_detected_anywhere(top, left, height, width):
    regions = np.zeros((16, 16), int)
    regions[top : top + height, left : left + width] = 1
    np.testing.assert_array_equal(compute_foreground_scores(make_patch_cosines(regions)) > 0, regions == 1)
    expected = np.array([left, top, left + width, top + height]) / 16
    np.testing.assert_allclose(find_subject_box(make_patch_cosines(regions)), expected, atol=0.04)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(16, 16), (1, 1), (1, 5), (2, 2)])
def test_a_texture_has_no_subject(shape):
    assert find_subject_box(make_patch_cosines(np.zeros(shape, int), 0)) is None
    assert find_subject_box(make_patch_cosines(np.zeros((16, 16), int), 1)) is None


def test_padding_is_not_part_of_the_patch_map():
    patch_map = PatchMap(np.zeros((8, 8, 48), np.uint8), np.zeros((8, 8, 8, 8)))
    image = encode_image(Image.new("L", (100, 50))), NO_BOX
    assert patch_map.crop_padding(image, Preprocessing(64, 64, "pad")).cosines.shape == (4, 8, 4, 8)


def test_keypoints_lie_on_the_foreground_of_the_box():
    pixels, foreground = np.full((200, 300), 128, np.uint8), np.full((4, 4), -0.5, np.float32)
    pixels[20:92, 100:172], pixels[92:164, 172:244] = draw_individual(0, 0), draw_individual(1, 0)
    foreground[2:, 2:] = 0.5
    positions = find_keypoints(pixels, foreground, (100, 20, 244, 164)).positions
    assert len(positions) > 30 and positions.min() > 0.5 and positions.max() > 0.95


@pytest.mark.parametrize("shape", [(1, 1), (1, 900), (40, 40)])
def test_a_blank_image_has_no_keypoints_and_no_matches(shape):
    blank = find_keypoints(np.zeros(shape, np.uint8))
    spotted = find_keypoints(draw_individual(0, 0))
    assert len(blank.positions) == 0
    assert make_keypoint_index([blank], [0]).match_keypoints(spotted) == {}
    assert make_keypoint_index([spotted], [0]).match_keypoints(blank) == {}


@pytest.mark.parametrize("knn_backend", ["numpy", pytest.param("engine", marks=pytest.mark.engine)])
def test_scores_equal_the_oracle(knn_backend, monkeypatch):
    images = [find_keypoints(draw_individual(number % 10, number)).select_strongest(40) for number in range(14)]
    groups, query = [number % 10 for number in range(14)], find_keypoints(draw_individual(1, 99)).select_strongest(40)
    index = make_keypoint_index(images, groups, knn_backend)

    def transform_keypoints(keypoints):
        descriptors = index._whitening.transform_keypoints(keypoints)
        return descriptors if keypoints is query else np.rint(keypoint_index.QUANTIZATION_SCALE * descriptors)

    expected, matches = (
        oracles.compute_keypoint_scores(query, images, groups, transform_keypoints),
        index.match_keypoints(query),
    )
    assert min(expected[[1, 11]]) > 10 * np.delete(expected, [1, 11]).max()
    np.testing.assert_allclose([matches[row].score for row in range(14)], expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("min_descriptor_count", [20_000, 100], ids=["exact", "inverted file"])
def test_a_burst_takes_no_votes_from_other_images(min_descriptor_count, monkeypatch):
    monkeypatch.setattr(keypoint_index, "MIN_DESCRIPTORS_FOR_INVERTED_FILE", min_descriptor_count)
    images, query = (
        [find_keypoints(draw_individual(each, 0)) for each in range(10)],
        find_keypoints(draw_individual(0, 1)),
    )
    alone = make_keypoint_index(images, range(10)).match_keypoints(query)[0].score
    with_burst = make_keypoint_index(images + [query] * 30, [*range(10), *[10] * 30])
    assert with_burst.match_keypoints(query)[0].score > 0.5 * alone > 10
    assert with_burst.match_keypoints(query, lambda rows: rows < 10).keys() <= set(range(10))
    assert 0 not in make_keypoint_index(images + [query] * 30, range(40)).match_keypoints(query)


@pytest.fixture(scope="module")
def spotted(run, tmp_path_factory):
    """The directory of the images, the queries, and a gallery with two images of each individual."""
    directory, sides = tmp_path_factory.mktemp("spotted"), []
    for name, seeds in (("query", [0]), ("gallery", [1, 2])):
        rows = [(f"{each}-{seed}.png", f"animal{each}") for each in range(INDIVIDUAL_COUNT) for seed in seeds]
        for image, _ in rows:
            Image.fromarray(draw_individual(*map(int, image[:-4].split("-")))).save(directory / image)
        table = write_csv(directory / f"{name}.csv", ["image", "label"], rows)
        with pytest.MonkeyPatch.context() as patch:  # The tiny network's features know no foreground.
            patch.setattr(local_features, "compute_foreground_scores", lambda cosines: np.ones(cosines.shape[:2], "f"))
            sides.append(tpu_training.embed(run, table, out=directory / name, local=True))
    return directory, *sides


@pytest.mark.parametrize(
    "max_whole_index_size", [20_000, pytest.param(5, marks=pytest.mark.slow)], ids=["whole index", "shortlist"]
)
def test_every_verb_finds_individuals_that_the_vectors_miss(spotted, tmp_path, monkeypatch, max_whole_index_size):
    monkeypatch.setattr(local_index, "MAX_WHOLE_INDEX_SIZE", max_whole_index_size)
    _, queries, gallery = spotted
    result = tpu_training.search(queries, gallery, tmp_path / "out.csv")
    assert result.scores["none"] < 0.7 and result.scores["auto"] > 0.95
    assert ("each query's best 100" in result.reason) == (max_whole_index_size == 5)
    assert result.show(queries=2).count("<line") == 24
    assert tpu_training.identify(queries, gallery, tmp_path / "answers.csv", -1).score == 1
    assert tpu_training.evaluate(queries, gallery).as_dict()["top1"] == 1
    assert tpu_training.evaluate(queries, gallery, rerank="none").as_dict()["top1"] < 0.8
    with mock.patch.object(Dendrogram, "from_ranking", wraps=Dendrogram.from_ranking) as from_ranking:
        tpu_training.cluster(gallery, tmp_path / "clusters.csv")
    nearest_rows = from_ranking.call_args.args[0].rows[:, 0]
    assert np.mean(np.array(gallery.labels)[nearest_rows] == gallery.labels) > 0.9


def test_a_dominant_match_does_not_hide_an_images_other_matches_from_clustering():
    rows = np.array([[1, 2, 3], [0, 2, 3], [0, 1, 3], [2, 1, 0]])
    similarities = [
        grouping.NeighbourLists(
            Ranking(np.tile([best, 0.8, 0.1], (4, 1)), rows), np.full((4, 1), 0.9), None, *[np.arange(4)] * 2
        )
        .build_dendrogram(2)
        .shared_neighbour_similarity.toarray()
        for best in (0.9, 9)
    ]
    np.testing.assert_allclose(*similarities)


def test_keypoints_find_a_match_beyond_the_vectors_candidates(spotted, tmp_path, monkeypatch):
    from tpu_training.reranking import stages

    monkeypatch.setattr(stages, "MIN_RERANK_CANDIDATES", 4)
    _, queries, gallery = spotted
    best_rows = tpu_training.search(queries, gallery, tmp_path / "out.csv", k=1).rows[:, 0]
    assert np.array(gallery.labels)[best_rows].tolist() == queries.labels


@pytest.mark.parametrize("quarter_turns", [0, 1, 3])
def test_drawn_matches_are_the_same_points_also_when_sideways(spotted, quarter_turns):
    _, _, gallery = spotted
    query = gallery.select_rows(np.array([0]))
    keypoints = find_keypoints(np.rot90(draw_individual(0, 1), quarter_turns))
    query.local_features = np.hstack([query.local_features[:, :PATCH_FEATURE_BYTES], keypoints.to_bytes()[None]])
    points = np.array(MatchInspector(query, gallery).find_matched_points(0, 0))
    y, x = points[:, 2:].T
    expected = {0: (y, x), 1: (100 - x, y), 3: (x, 100 - y)}[quarter_turns]
    assert len(points) == 12
    np.testing.assert_allclose(points[:, :2].T, expected, atol=2)


@pytest.mark.slow
def test_the_review_page_holds_verified_matches(spotted, tmp_path):
    _, queries, gallery = spotted
    tpu_training.identify(queries, gallery, tmp_path / "answers.csv", -1, review=tmp_path / "review.html")
    expected = (
        MatchInspector(queries, gallery).find_matched_points(0, 0),
        MatchInspector(queries, gallery).find_matched_points(0, 1),
    )
    page = (tmp_path / "review.html").read_text().replace(" ", "")
    assert any(len(each) == 12 and json.dumps(each).replace(" ", "") in page for each in expected)


def test_near_identical_frames_are_one_burst_without_labels(spotted):
    gallery = spotted[2].select_rows(np.array([0, 2, 0, 4, 6]))
    gallery.labels, gallery.columns = [""] * 5, {"encounter": ["", "", "", "a", "a"]}
    assert find_bursts(gallery).tolist() == [0, 1, 0, 2, 2]


@pytest.mark.slow
def test_a_gallery_of_patches_takes_new_images_and_gains_keypoints_by_refresh(run, spotted, tmp_path, monkeypatch):
    monkeypatch.setattr(local_features, "compute_foreground_scores", lambda cosines: np.ones(cosines.shape[:2], "f"))
    directory, queries, embedded = spotted
    items = replace(
        embedded.select_items(np.arange(22)), local_features=embedded.local_features[:22, :PATCH_FEATURE_BYTES]
    )
    embeddings_writer.write_embeddings(tmp_path / "g", items, [embedded.vectors[:22]], **embedded.manifest.to_dict())
    gallery = tpu_training.Gallery(run, tmp_path / "g")
    gallery.add(directory / "11-1.png", "animal11", new=True)
    assert gallery.look_up(directory / "11-1.png")[0].label == "animal11"
    mixed = gallery.save(tmp_path / "g").local_features[:]
    np.testing.assert_array_equal(mixed[:22, :PATCH_FEATURE_BYTES], items.local_features)
    assert mixed[:, PATCH_FEATURE_BYTES:].any(axis=1).tolist() == [False] * 22 + [True]
    # The one image with keypoints would otherwise collect every query's votes.
    assert "patches only" in tpu_training.search(queries, tmp_path / "g", tmp_path / "out.csv").reason
    gallery.refresh(run)
    assert [gallery.look_up(directory / id_)[0].label for id_ in queries.ids] == queries.labels
    Image.fromarray(draw_individual(12, 1)).save(tmp_path / "unsaved.png")
    gallery.add(tmp_path / "unsaved.png", "newcomer", new=True)
    assert gallery.look_up(Image.fromarray(draw_individual(12, 0)))[0].label == "newcomer"


def make_match_scores(seed, candidate_count=60):
    random = np.random.default_rng(seed)
    cosines = -np.sort(-random.uniform(-1, 1, (40, candidate_count)), axis=1)
    return MatchScores(np.tile(np.arange(candidate_count), (40, 1)), cosines, *np.zeros((2, *cosines.shape)))


@given(st.integers(0, 999), st.integers(1, 80), st.floats(0, 50), st.floats(0, 1))
def test_scores_that_every_candidate_gets_are_no_evidence(seed, candidate_count, keypoint_score, patch_score):
    scores = make_match_scores(seed, candidate_count)
    scores.keypoint_scores[:], scores.patch_scores[:] = keypoint_score, patch_score
    fused = scores.fuse_scores(FusionWeights())
    assert (np.diff(fused, axis=1) < 0).all()
    np.testing.assert_allclose(
        fused[:, candidate_count // 2 :], scores.global_scores[:, candidate_count // 2 :], atol=1e-5
    )


def test_labels_switch_off_a_misleading_matcher_and_strengthen_a_reliable_one():
    scores, is_relevant = make_match_scores(0), np.zeros((40, 60), bool)
    scores.keypoint_scores[:, 5] = 20_000
    is_relevant[:, 0] = True
    assert scores.fit_weights(is_relevant).keypoints < FusionWeights().keypoints
    scores.keypoint_scores[:, 5] = 1
    assert scores.fit_weights(np.roll(is_relevant, 5, axis=1)).keypoints > FusionWeights().keypoints
    is_relevant[20:] = False
    assert scores.fit_weights(is_relevant) == FusionWeights()


@pytest.mark.parametrize(
    ("keypoint_column", "patch_column", "expected"), [(0, 0, (0.25, 0.7)), (30, 30, (1, 2.8)), (30, 0, (1, 0))]
)
def test_a_matcher_that_misses_decisive_keypoint_matches_loses_weight(keypoint_column, patch_column, expected):
    scores = make_match_scores(0)
    scores.patch_scores[:, patch_column] = 50
    assert select_weights_by_agreement(scores) == FusionWeights()
    scores.keypoint_scores[:, keypoint_column] = 100
    assert select_weights_by_agreement(scores) == pytest.approx(expected)


@pytest.mark.parametrize(("class_size", "expected"), [(2, FusionWeights()), (25, FusionWeights(0, 0))])
def test_large_tight_classes_get_no_local_matching(class_size, expected):
    random = np.random.default_rng(0)
    vectors = np.repeat(random.normal(size=(200 // class_size, 64)), class_size, axis=0) + 0.6 * random.normal(
        size=(200, 64)
    )
    index = local_index.LocalIndex(np.zeros((200, PATCH_FEATURE_BYTES), np.uint8), lambda: np.arange(200))
    assert select_unlabelled_weights(vectors, index) == expected


def test_a_model_that_validated_well_gets_no_local_matching(run, spotted, tmp_path):
    directory, queries, _ = spotted
    validated = tpu_training.Run.open(run.path)
    validated.manifest.validation = {"value": 0.97}
    index = tpu_training.embed(
        validated, directory / "gallery.csv", out=tmp_path / "index", images=directory, local=True
    )
    assert index.manifest.validation_score == 0.97
    assert tpu_training.concat(spotted[2], index, out=tmp_path / "joined").manifest.validation_score == 0.97
    assert "No local matching" in tpu_training.search(queries, index, tmp_path / "out.csv").reason


def test_subject_crops_are_the_same_in_every_verb(run, photos, records, tmp_path, monkeypatch):
    monkeypatch.setattr(subjects, "SUBJECT_BACKBONE", run.path)
    monkeypatch.setattr(subjects, "SUBJECT_IMAGE_SIZE", None)
    monkeypatch.setattr(subjects, "find_subject_box", lambda _: (0.25, 0.0, 0.75, 0.5))
    table = photos / "train.csv"
    stored = tpu_training.records(table, tmp_path / "records", crop="subject")
    assert stored.get_box_counts() == {"subject": 60}
    expected, *others = (
        tpu_training.embed(run, source, out=tmp_path / f"vectors{number}", crop="subject")
        for number, source in enumerate((stored, records, table))
    )
    width, height = Image.open(photos / "images" / expected.ids[0]).size
    for each in (expected, *others):
        np.testing.assert_allclose(each.vectors, expected.vectors, atol=1e-5)
        assert ImageResolver(each).load_thumbnail(0, 999).size == pytest.approx((width / 2, height / 2), abs=1)
    gallery = tpu_training.Gallery(run, others[1])
    np.testing.assert_allclose(gallery.embed(photos / "images" / expected.ids[0]), expected.vectors[0], atol=1e-5)
    plan = tpu_training.train(records, tmp_path / "run", crop="subject", **{**TINY_SETTINGS, "epochs": 0})
    assert tpu_training.embed(plan, table, out=tmp_path / "trained").manifest.crop == "subject"
    with pytest.raises(InputError, match="takes only 'subject'"):
        tpu_training.records(table, tmp_path / "other", crop="fin")


@pytest.mark.slow
def test_the_pretrained_backbone_finds_an_off_centre_subject(monkeypatch):
    monkeypatch.setattr(subjects.host, "is_single_cpu_device", lambda: False)
    finder = subjects.SubjectFinder()

    def draw_texture(blur):
        noise = cv2.GaussianBlur(np.random.default_rng(0).normal(size=(300, 400)), (0, 0), blur)
        return (60 * noise[..., None] + [70, 130, 60]).astype(np.uint8)

    assert [finder.find_box(encode_image(Image.fromarray(draw_texture(blur)))) for blur in (1, 3)] == [None, None]
    pixels = cv2.circle(draw_texture(3), (310, 80), 50, (200, 40, 30), -1)
    left, top, right, bottom = finder.find_box(encode_image(Image.fromarray(pixels)))
    assert 0.4 < left < 260 / 400 and top < 30 / 300 and right > 360 / 400 and 130 / 300 < bottom < 0.7
