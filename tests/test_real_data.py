import json
import re
import shutil

import pytest
from helpers import read_csv, require_real_dataset, run_cli, write_csv

import tpu_training

CLASS_STRIDE = 4


def write_class_subset(source_directory, output_directory):
    """Copies the train, index and query rows and images of every `CLASS_STRIDE`-th class."""
    labels = sorted({label for _, label in read_csv(source_directory / "train.csv")[1:]})[1::CLASS_STRIDE]
    (output_directory / "images").mkdir(parents=True)
    for name in ("train.csv", "index.csv", "query.csv"):
        header, *rows = read_csv(source_directory / name)
        rows = [(image, label) for image, label in rows if label in labels]
        write_csv(output_directory / name, header, rows)
        for image, _ in rows:
            shutil.copy(source_directory / "images" / image, output_directory / "images")
    return output_directory


@pytest.mark.slow
def test_a_short_run_on_grocery_through_the_command_line(tmp_path):
    data = write_class_subset(require_real_dataset("grocery"), tmp_path / "data")
    run_cli("records", data / "train.csv", "--out", tmp_path / "train")
    # This model runs for longer than it compiles, so XLA's optimisations stay on.
    run_cli("train", tmp_path / "train", "--out", tmp_path / "run", "image_size=42", "epochs=1", XLA_FLAGS="")
    assert tpu_training.Run.open(tmp_path / "run").config.backbone == "dinov2-s"
    for name in ("index", "query"):
        run_cli("embed", tmp_path / "run", data / f"{name}.csv", "--out", tmp_path / f"{name}-vectors")
    index = read_csv(data / "index.csv")[1:]
    relevant = [
        (image, " ".join(other for other, its in index if its == label))
        for image, label in read_csv(data / "query.csv")[1:]
    ]
    solution, scores = write_csv(tmp_path / "solution.csv", ["id", "images"], relevant), {}
    for rerank in ("none", "auto"):
        sides = ("--query", tmp_path / "query-vectors", "--index", tmp_path / "index-vectors")
        printed = run_cli("search", *sides, "--rerank", rerank, "--out", tmp_path / "out.csv").stdout
        scores[rerank] = json.loads(run_cli("score", tmp_path / "out.csv", solution, "--json").stdout)["map@100"]
        # The subset leaves out the one query with a copy in the index, which `score` counts and `search` does not.
        assert float(re.findall(r"^  mAP@100 (\S+)", printed, re.M)[-1]) == pytest.approx(scores[rerank], abs=5e-4)
    print(scores)
    # Training gives 0.64. The pretrained features alone give 0.34 on this subset at this image_size.
    assert scores["none"] > 0.55 and scores["auto"] > scores["none"] + 0.03
