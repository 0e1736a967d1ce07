"""How much of an ensemble's gain a distilled model keeps, on the split of training_ablation.py.

usage: TPU_TRAINING_DATA=… python benchmarks/distillation.py WORK SET "KEY=VALUE KEY=VALUE"...

Each argument holds one member's settings. The students have those of the first.
The second student also gets, without labels, the images of the classes that are neither trained on nor scored.
The third gets all other images of the training table without labels, so the split cannot score it.
Each model is then scored on the set's own queries and index.
"""

import sys
from pathlib import Path

import pandas as pd
from common import get_data_directory
from training_ablation import print_scores, split_table, train_variant, write_records, write_split

import tpu_training as tt

WHOLE_TABLE_STUDENT = "distillation-with-whole-table"


def embed_ensemble(runs, records, directory):
    """Returns each member's vectors, and their concatenation."""
    parts = [tt.embed(run, records, out=directory / f"member-{number}") for number, run in enumerate(runs)]
    return [*parts, tt.concat(*parts, out=directory / "teacher")]


def main(work, name, variants):
    trained, scored = write_split(work, name)
    runs = [train_variant(work, name, each, trained, scored)[0] for each in variants]
    labelled, _, others = split_table(name)
    extended = write_records(work, name, "extended", pd.concat([labelled, others.assign(label="")]))
    table = pd.read_csv(get_data_directory() / name / "train.csv", dtype=str)
    table.loc[~table["image"].isin(labelled["image"]), "label"] = ""
    students, student_records = {}, {"distillation": trained, "distillation-with-unlabelled": extended}
    student_records[WHOLE_TABLE_STUDENT] = write_records(work, name, "whole-table", table)
    for title, records in student_records.items():
        teacher = embed_ensemble(runs, records, work / name / title)[-1]
        settings = f"{variants[0]} teacher.embeddings={teacher.path}"
        students[title] = train_variant(work, name, settings, records, scored)[0]

    def embed_with_each_model(records, directory):
        by_title = dict(zip([*variants, "ensemble"], embed_ensemble(runs, records, directory), strict=True))
        return by_title | {title: tt.embed(run, records, out=directory / title) for title, run in students.items()}

    for title, vectors in embed_with_each_model(scored, work / name / "scores").items():
        if title != WHOLE_TABLE_STUDENT:
            print_scores(name, title, vectors)
    queries, index = (
        embed_with_each_model(
            write_records(work, name, part, get_data_directory() / name / f"{part}.csv"),
            work / name / f"{part}-vectors",
        )
        for part in ("query", "index")
    )
    for title in queries:
        print_scores(f"{name}, queries", title, queries[title], index[title], group="none", threshold=0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
