"""The Happywhale recipe on whales, scaled to a CPU, one step at a time. Prints rows for docs/results.md.

usage: TPU_TRAINING_DATA=… python benchmarks/happywhale.py WORK

After the recipe's steps, the fused models are distilled into one. As a control, so is the best single model.
The queries are those of known and of unknown whales. Only `score` sees their labels.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import get_data_directory, print_row

import tpu_training as tt
from tfrecords_tools.common.labels import NEW_INDIVIDUAL
from tpu_training.evaluation.metrics import compute_bootstrap_interval
from tpu_training.identification.candidates import SCORE_LOWER_BOUND
from tpu_training.pipelines.step_validation import validate_balancing

SETTINGS = {
    "backbone": "efficientnetv2-b0",
    "image_size": 96,
    "epochs": 4,
    "head.kind": "arcface",
    "validation": {"share": 0.1, "unseen_share": 0.15},
}
MODELS = {"whole": {}, "mix": {"crops": {"whole": 0.7, "subject": 0.3}, "seed": 1}}
PARTS, MAX_SIDE, PSEUDO_SHARE = ("query", "train"), 448, 0.25
NEVER_NEW = {"threshold": SCORE_LOWER_BOUND}


class RecipeBenchmark:
    def __init__(self, work):
        self.work, self.start_time, self.scores, data = work, time.perf_counter(), {}, get_data_directory() / "whales"
        known, unknown = (pd.read_csv(data / f"{name}.csv") for name in ("query", "strangers"))
        self.individuals = pd.concat([known, unknown]).set_index("image")["label"]
        self.solution = pd.concat([known, unknown.assign(label=NEW_INDIVIDUAL)])
        self.records = [
            tt.records(table, work / "records" / part, data / "images", max_side=MAX_SIDE, crop="subject")
            for part, table in zip(PARTS, [self.solution[["image"]], data / "train.csv"], strict=True)
        ]

    def train_members(self, suffix="", local=False, **settings):
        """Returns each model's embeddings of the queries and of the training images."""
        members = []
        for name, own in MODELS.items():
            directory = self.work / (name + suffix)
            run = tt.train(self.records[1], directory / "run", **SETTINGS, **own, **settings)
            members.append(self.embed_parts(run, directory, local=local and not members))
        return members

    def embed_parts(self, run, directory, **options):
        return [
            tt.embed(run, records, out=directory / part, **options)
            for part, records in zip(PARTS, self.records, strict=True)
        ]

    def score_student(self, teacher_name, teacher, baseline):
        """The student has the images and settings of the first model."""
        directory = self.work / f"student-of-{teacher_name}"
        run = tt.train(self.records[1], directory / "run", **SETTINGS, teacher={"embeddings": teacher.path})
        self.score_step(f"Student, {teacher_name}", self.embed_parts(run, directory), baseline, **NEVER_NEW)

    def fuse_members(self, name, members, **settings):
        sides = list(zip(*members, strict=True))
        run = tt.fuse(*sides[1], out=self.work / name / "run", **settings)
        return [tt.embed(run, *side, out=self.work / name / part) for part, side in zip(PARTS, sides, strict=True)]

    def score_step(self, title, vectors, baseline=None, **options):
        self.score_submission(title, tt.identify(*vectors, self.work / "answers.csv", **options), baseline)

    def score_submission(self, title, submission, baseline):
        self.scores[title] = pd.Series(tt.score(submission, self.solution).by_id)
        minutes = (time.perf_counter() - self.start_time) / 60
        change = [baseline, self.format_change(title, baseline)] if baseline else ["", ""]
        print_row(title, f"{self.scores[title].mean():.3f}", *change, f"{minutes:.0f} min")

    def format_change(self, title, baseline):
        """The paired difference, and its 95% interval over resampled individuals."""
        gains = self.scores[title] - self.scores[baseline]
        low, high = compute_bootstrap_interval(
            lambda weights: np.average(gains, weights=weights), self.individuals[gains.index].to_numpy()
        )
        return f"{gains.mean():+.3f} ({low:+.3f} to {high:+.3f})"

    def run_steps(self):
        members = self.train_members()
        self.score_step("One model", members[0], **NEVER_NEW)
        self.score_step("Mix-dataset", members[1], "One model", **NEVER_NEW)
        best_title = max(self.scores, key=lambda title: self.scores[title].mean())
        best_member = members[list(self.scores).index(best_title)]
        joined = [
            tt.concat(*side, out=self.work / "joined" / part) for part, *side in zip(PARTS, *members, strict=True)
        ]
        self.score_step("Concatenation", joined, best_title, **NEVER_NEW)
        published = self.fuse_members("published-fusion", members, residual=False)
        self.score_step("The MLP alone", published, "Concatenation", **NEVER_NEW)
        fused = self.fuse_members("fusion", members)
        self.score_step("MLP fusion", fused, "Concatenation", **NEVER_NEW)

        table = self.work / "pseudo-labels.csv"
        self.score_step("Threshold", fused, "MLP fusion", confident=table, confident_share=PSEUDO_SHARE)
        self.score_submission(
            "Balancing", tt.balance(self.work / "answers.csv", self.work / "balanced.csv"), "Threshold"
        )
        print(validate_balancing(fused[1], lambda *sides: tt.identify(*sides).predictions).summary)
        self.score_step("The best model with a threshold", best_member, best_title)

        members = self.train_members("-pseudo", True, pseudo_labels={"records": self.records[0], "table": table})
        final = self.fuse_members("fusion-pseudo", members)
        self.score_step("Pseudo labels", final, "Threshold", rerank="none")
        self.score_step("Keypoints", final, "Pseudo labels")
        for baseline in (best_title, "The best model with a threshold"):
            print_row("All steps", baseline, self.format_change("Keypoints", baseline))
        self.score_student("fusion", fused[1], best_title)
        self.score_student("one-model", best_member[1], best_title)


if __name__ == "__main__":
    print_row("Step", "MAP@5", "Compared with", "Change", "Elapsed")
    RecipeBenchmark(Path(sys.argv[1])).run_steps()
