"""`identify` on seasons with 10%, 30% and 70% new individuals. Prints the table of docs/results.md.

usage: TPU_TRAINING_DATA=… python benchmarks/open_set.py WORK [SEASON]...

Each season is matched once. Its queries are then drawn several times, and the figures are means over the samples.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from common import get_data_directory, print_row
from markings import embed_sides

import tpu_training as tt
from tpu_training.formats.label_codes import encode_labels
from tpu_training.identification.candidates import NEW_INDIVIDUAL_CODE, NO_CANDIDATE, Candidates
from tpu_training.identification.decision import ReviewedAnswers, decide_answers
from tpu_training.identification.matching import IdentityMatcher
from tpu_training.identification.open_set import OpenSetModel
from tpu_training.identification.probes import build_probes

SEASONS = ("seals", "seals-one", "nyala", "nyala-one", "whales", "buildings", "holidays")
NEW_FRACTIONS, SAMPLE_COUNT, REVIEWED_COUNT, MAX_QUERY_COUNT = (0.1, 0.3, 0.7), 20, 20, 400


def load_season(work, name):
    """Returns the gallery, the queries of known individuals, and those of unknown ones.

    A name that ends in "-one" keeps each individual's first encounter in the gallery.
    """
    species, has_one_encounter = name.removesuffix("-one"), name.endswith("-one")
    directory = "seals0" if species == "seals" else species
    model, options = ("efficientnetv2-b0", {"size": 128}) if species == "whales" else ("dinov2-s", {})
    known, gallery = embed_sides(work, directory, model, **options)
    if species in ("buildings", "holidays"):  # Every second class leaves the gallery.
        is_kept, is_known = (codes % 2 == 0 for codes in encode_labels(gallery.labels, known.labels))
        unknown, known = (known.select_rows(np.flatnonzero(mask)) for mask in (~is_known, is_known))
        gallery = gallery.select_rows(np.flatnonzero(is_kept))
    else:
        table = "train" if species == "nyala" else "strangers"
        source = get_data_directory() / directory / f"{table}.csv"
        unknown = tt.embed(model, source, out=work / directory / table, local=True, **options)
    encounters = pd.Series(gallery.columns.get("encounter", gallery.ids)).groupby(gallery.labels)
    is_first, is_last = (encounters.rank(method="dense", ascending=each).to_numpy() == 1 for each in (True, False))
    if species == "seals":
        is_query = ~is_first & (has_one_encounter | is_last)
        known, gallery = (gallery.select_rows(np.flatnonzero(mask)) for mask in (is_query, ~is_query))
    elif has_one_encounter:
        gallery = gallery.select_rows(np.flatnonzero(is_first))
    random = np.random.default_rng(0)
    return gallery, *(
        each.select_rows(np.sort(random.permutation(len(each))[:MAX_QUERY_COUNT])) for each in (known, unknown)
    )


def compute_calibration_error(probabilities, is_correct):
    bins = np.minimum(10 * probabilities, 9).astype(int)
    return np.abs(np.bincount(bins, probabilities - is_correct)).sum() / len(bins)


def find_best_threshold_scores(candidates, truth):
    """The highest accuracy and the highest MAP@5 that any --threshold gives."""
    thresholds = np.quantile(candidates.scores[:, 0], np.linspace(0, 1, 41))
    ranks = [
        decide_answers(candidates, None, threshold=each).compute_reciprocal_ranks(truth) for each in (-2, *thresholds)
    ]
    return max(np.mean(each == 1) for each in ranks), max(map(np.mean, ranks))


def score_sample(model, candidates, plain_candidates, truth, random):
    predictions = decide_answers(candidates, model)
    ranks, (low, high) = predictions.compute_reciprocal_ranks(truth), predictions.new_fraction_interval
    is_reviewed, is_confident = random.permutation(len(truth)) < REVIEWED_COUNT, predictions.confidences >= 0.9
    labels = np.where(is_reviewed, truth, NO_CANDIDATE)
    later = decide_answers(candidates, model, reviewed=ReviewedAnswers(labels, np.zeros_like(labels), is_reviewed))
    later_ranks = later.compute_reciprocal_ranks(truth)
    return {
        "error": compute_calibration_error(predictions.confidences, ranks == 1),
        "later_error": compute_calibration_error(later.confidences[~is_reviewed], later_ranks[~is_reviewed] == 1),
        "confident": is_confident.sum(),
        "confident_correct": np.sum(is_confident & (ranks == 1)),
        "accuracy": np.mean(ranks == 1),
        "cosine_accuracy": find_best_threshold_scores(plain_candidates, truth)[0],
        "map": ranks.mean(),
        "threshold_map": find_best_threshold_scores(candidates, truth)[1],
        "low": low,
        "high": high,
    }


def match_season(work, name):
    gallery, known, unknown = load_season(work, name)
    labels, known_labels = encode_labels(gallery.labels, known.labels)
    matcher = IdentityMatcher(stages="auto").with_local_features(known, gallery, None)
    candidates = (
        Candidates.concatenate_queries([each.find_candidates(queries, gallery, labels) for queries in (known, unknown)])
        for each in (matcher, IdentityMatcher())
    )
    truth = np.append(known_labels, [NEW_INDIVIDUAL_CODE] * len(unknown))
    return build_probes(gallery, matcher, None), *candidates, truth


def print_season(name, probes, candidates, plain_candidates, truth):
    model, random = OpenSetModel.fit(probes), np.random.default_rng(0)
    sides = np.flatnonzero(truth != NEW_INDIVIDUAL_CODE), np.flatnonzero(truth == NEW_INDIVIDUAL_CODE)
    for fraction in NEW_FRACTIONS:
        count, samples = min(len(sides[0]) / (1 - fraction), len(sides[1]) / fraction), []
        for _ in range(SAMPLE_COUNT):
            parts = zip(sides, (1 - fraction, fraction), strict=True)
            rows = np.concatenate([random.permutation(side)[: round(count * part)] for side, part in parts])
            drawn = (each.select_queries(rows) for each in (candidates, plain_candidates))
            samples.append(score_sample(model, *drawn, truth[rows], random))
        mean = pd.DataFrame(samples).mean()
        print_row(
            f"{name}, {fraction:.0%} of {count:.0f}",
            f"{mean.low:.0%} to {mean.high:.0%}",
            f"{mean.error:.2f}; {mean.later_error:.2f}",
            f"{mean.confident_correct / mean.confident:.0%} of {mean.confident:.0f}" if mean.confident >= 1 else "none",
            f"{mean.accuracy:.3f}; {mean.cosine_accuracy:.3f}",
            f"{mean['map']:.3f}; {mean.threshold_map:.3f}",
        )


if __name__ == "__main__":
    print_row(
        "Season, new queries",
        "Estimate",
        "Calibration error; after review",
        "Correct at p ≥ 0.9",
        "Accuracy; cosine's best",
        "MAP@5; best threshold's",
    )
    for season in sys.argv[2:] or SEASONS:
        print_season(season, *match_season(Path(sys.argv[1]), season))
