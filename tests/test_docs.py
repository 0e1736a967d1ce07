"""Every command and code block in the docs runs, unless a `not run` comment gives the reason."""

import re
import runpy
import shlex
import shutil
import sys
from types import SimpleNamespace

import pytest
from helpers import REPOSITORY_ROOT, TINY_SETTINGS, read_csv, write_csv
from typer.testing import CliRunner

from tpu_training import config
from tpu_training.engines import host
from tpu_training.models import settings as model_settings
from tpu_training.run import app

PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- not run: [^\n]* -->\n)?```(sh|python|yaml)\n(.*?)```", re.DOTALL)


def list_runnable_blocks(page):
    return [(language, code) for skipped, language, code in BLOCK.findall(page.read_text()) if not skipped]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if list_runnable_blocks(page)], ids=lambda page: page.name)
def test_blocks_run(page, photos, tmp_path, monkeypatch):
    shutil.copytree(photos, tmp_path, dirs_exist_ok=True)
    for name in ("index.csv", "query.csv"):
        shutil.copy(photos / "train.csv", tmp_path / name)
    for image, label, *_ in read_csv(photos / "train.csv")[1:]:
        (tmp_path / "photos" / label).mkdir(parents=True, exist_ok=True)
        shutil.copy(photos / "images" / image, tmp_path / "photos" / label)
    shutil.copytree(photos / "images", tmp_path / "new-photos")
    visits = [(f"{number:04d}.jpg", f"202{number % 4}-05-01") for number in range(60)]
    write_csv(tmp_path / "visits.csv", ["image", "date"], visits)
    monkeypatch.chdir(tmp_path)
    if page.name != "README.md":  # Converting a transformer for LiteRT is slow, so once will do.
        monkeypatch.setattr(host, "is_single_cpu_device", lambda: False)
    logged = []
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=lambda **_: SimpleNamespace(log=logged.append)))
    load, names = config.load_settings, {}
    tiny = {key: value for key, value in TINY_SETTINGS.items() if key != "backbone" or page.name != "extending.md"}
    if any("dinov2-s" in code for _, code in list_runnable_blocks(page)):
        tiny = {"image_size": 42, "epochs": 1}
    # A backbone that is only embedded with keeps its own settings, apart from the image size.
    validate, size = config.TrainConfig.model_validate, {"image_size": tiny["image_size"]}
    monkeypatch.setattr(config.TrainConfig, "model_validate", lambda values: validate(values | size))
    monkeypatch.setattr(model_settings, "config", SimpleNamespace(**vars(config)))
    monkeypatch.setattr(
        config, "load_settings", lambda kind, *layers: load(kind, *layers, *[tiny] * (kind is config.TrainConfig))
    )
    for language, code in list_runnable_blocks(page):
        if language == "yaml":
            (tmp_path / code.splitlines()[0].removeprefix("# ")).write_text(code)
        elif language == "python":
            exec(code, names)
        else:
            for program, *words in map(shlex.split, code.splitlines()):
                result = CliRunner().invoke(app, words, catch_exceptions=False)
                assert program == "tpu-training" and result.exit_code == 0 and result.stdout, result.output
    assert logged or "import wandb" not in page.read_text()


def test_the_configuration_page_is_current():
    assert (REPOSITORY_ROOT / "docs/configuration.md").read_text() == runpy.run_path(
        f"{REPOSITORY_ROOT}/docs/make_configuration.py"
    )["page"]()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert [
        target
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
        if not (page.parent / target).exists()
    ] == []
