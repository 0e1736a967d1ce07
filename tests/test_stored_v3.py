"""What format version 3 stored keeps its meaning."""

import shutil
from pathlib import Path

import numpy as np
from gallery_helpers import read_labels

import tpu_training

STORED = Path(__file__).parent / "stored"


def test_a_version_3_gallery_opens_with_its_history_and_images(tmp_path):
    directory = shutil.copytree(STORED / "v3/gallery", tmp_path / "gallery")
    season = tpu_training.Embeddings.open(STORED / "v3/embeddings")
    rows = tpu_training.gallery("list", directory).rows
    assert [(row["individual"], row["images"], row["unreviewed"]) for row in rows] == [
        ("Ada", 3, 1), ("Bea", 3, 1), ("Di", 3, 1),
    ]  # fmt: skip
    assert (rows[1]["former_names"], rows[1]["sex"]) == ("Bo", "F")
    assert "2 stay removed" in tpu_training.gallery("add", directory, STORED / "v2/catalogue/images").change
    tpu_training.gallery("undo", directory, to=2)
    tpu_training.gallery("refresh", directory, STORED / "v2/run")
    embeddings = tpu_training.Embeddings.open(directory)
    assert read_labels(directory)["Cy/0.jpg"] == "Cy" and embeddings.get_keys()[8:] == season.get_keys()
    np.testing.assert_allclose(embeddings.vectors[8:], season.vectors, atol=1e-3)
