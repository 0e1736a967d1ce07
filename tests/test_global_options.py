from helpers import run_cli

import tpu_training


def test_version_option_prints_the_package_version():
    assert run_cli("--version").stdout == f"tpu-training {tpu_training.__version__}\n"


def test_quiet_option_hides_progress_and_keeps_the_result(photos, tmp_path):
    arguments = "records", photos / "train.csv", "--boxes", f"fin={photos / 'fin.csv'}", "--out", tmp_path
    default, quiet = run_cli(*arguments), run_cli("--quiet", *arguments)
    assert "check the fin boxes" in default.stderr
    assert "check the fin boxes" not in quiet.stderr
    assert quiet.stdout == default.stdout != ""
