"""Every cell runs, on a CPU, with the host's directories under a temporary one. Only pip and Drive are left out."""

import re
import shutil

import pytest
from helpers import REPOSITORY_ROOT, TINY_SETTINGS, read_csv
from test_recipes import write_landmark_dataset

pytestmark = pytest.mark.slow
LAYOUTS = {
    "flat": {"competition": "", "data set": "", "notebook": ""},
    "nested": {"competition": "competitions", "data set": "datasets/owner", "notebook": "notebooks/owner"},
}


def execute_notebooks(root, *names, **settings):
    """Several notebooks share one kernel, which saves importing for each."""
    import nbclient
    import nbformat

    notebook = nbformat.v4.new_notebook()
    for name in names:
        if not name.endswith(".ipynb"):
            notebook.cells.append(nbformat.v4.new_code_cell(name))
            continue
        for cell in nbformat.read(REPOSITORY_ROOT / "notebooks" / name, 4).cells:
            cell.source = re.sub(r"(?m)^(%pip|from google.colab|drive.mount).*", "", cell.source)
            cell.source = re.sub(r'"/(kaggle|content|tmp)/', rf'"{root}/\1/', cell.source)
            if "parameters" in cell.metadata.get("tags", []) and "SETTINGS" in cell.source:
                cell.source += f"\nSETTINGS |= {TINY_SETTINGS | settings!r} | globals().get('THIS_TIME', {{}})"
            notebook.cells.append(
                nbformat.v4.new_code_cell(cell.source) if cell.cell_type == "code" else nbformat.v4.new_raw_cell()
            )
    nbclient.execute(notebook, cwd=str(root), timeout=300)
    return str([cell.get("outputs") for cell in notebook.cells])


@pytest.mark.parametrize(("layout", "engine"), [("flat", "jax"), ("nested", "tensorflow")])
def test_kaggle(photos, tmp_path, monkeypatch, layout, engine):
    input_directories = {kind: tmp_path / "kaggle/input" / below for kind, below in LAYOUTS[layout].items()}
    whales, earlier = (
        input_directories["competition"] / "happy-whale-and-dolphin",
        input_directories["notebook"] / "earlier",
    )
    for directory in ("train_images", "test_images"):
        shutil.copytree(photos / "images", whales / directory)
    shutil.copy(photos / "train.csv", whales)
    write_landmark_dataset(input_directories["competition"] / "landmark-retrieval-2021")
    (input_directories["data set"] / "tpu-training").mkdir(parents=True)
    (tmp_path / "kaggle/working/wheels").mkdir(parents=True)
    working = tmp_path / "kaggle/working"
    keep_output = f"shutil.copytree(WORK, {str(earlier)!r}, dirs_exist_ok=True); shutil.rmtree(WORK)"
    monkeypatch.setenv("KERAS_BACKEND", engine)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    printed = execute_notebooks(
        tmp_path,
        "THIS_TIME = {'time_limit_hours': 1e-9}",
        "kaggle.ipynb",
        f"{keep_output}; THIS_TIME = {{}}",
        "kaggle.ipynb",
        keep_output,
        "kaggle-wheels.ipynb",
        "kaggle-inference.ipynb",
        "shutil.move(WORK + '/submission.csv', 'whales.csv'); shutil.rmtree(SCRATCH)",
        "kaggle-landmark.ipynb",
        epochs=1,
        **{"validation.share": 0.3},
    )
    assert "Resuming at step 1 of" in printed and "data:image/jpeg" in printed
    assert (
        read_csv(tmp_path / "whales.csv") == read_csv(earlier / "submission.csv")
        and len(read_csv(tmp_path / "whales.csv")) == 61
    )
    assert len(read_csv(working / "submission.csv")) == 9


def test_colab(photos, tmp_path):
    shutil.copytree(photos, tmp_path / "content/drive/MyDrive/photos")
    assert "data:image/jpeg" in execute_notebooks(tmp_path, "colab.ipynb", epochs=1)
    assert len(read_csv(tmp_path / "content/drive/MyDrive/retrieval/matches.csv")) == 61
