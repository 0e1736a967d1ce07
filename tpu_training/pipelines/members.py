"""A pipeline's members: each model of the recipe or, with cross-validation, each of its folds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tfrecords_tools.common import storage
from tfrecords_tools.records.reader import Records
from tpu_training import config
from tpu_training.config import Settings
from tpu_training.data.pseudo import add_pseudo_labelled_images
from tpu_training.formats.manifests import RUN_FORMAT_VERSION
from tpu_training.formats.migrations import LEGACY_DEFAULTS, get_result_affecting_settings, has_data_defaults
from tpu_training.formats.run import find_started_run
from tpu_training.pipelines.recipe import Recipe
from tpu_training.training.data_defaults import list_derivable_keys
from tpu_training.training.initialization import compute_weights_checksum
from tpu_training.training.planning import compute_training_fingerprint
from tpu_training.training.settings import resolve_train_config


@dataclass
class EnsembleMember:
    name: str
    model_name: str
    """The recipe's name for it."""
    explicit_settings: dict[str, Any]
    """Its training settings, without defaults."""
    run_directory: str | None = None
    """None where its backbone is used as it is."""


def build_ensemble_members(
    recipe: Recipe, train: Records | None, output_directories: list[str], suffix: str, extra: Mapping[str, Any]
) -> list[EnsembleMember]:
    """`output_directories` are the pipeline's directory, and any earlier one that it continues."""
    folds: dict[str, dict[str, Any]] = {"": {}}
    if recipe.folds:
        folds = {f"-fold{n}": {"validation.share": 1 / recipe.folds, "validation.fold": n} for n in range(recipe.folds)}
    members = [
        EnsembleMember(model + fold_name + suffix, model, config.merge_settings(given, fold, extra))
        for model, given in recipe.models.items()
        if given is not None
        for fold_name, fold in folds.items()
    ]
    for member in members if train else ():
        assert train is not None
        settings = resolve_train_config(member.explicit_settings)
        images = add_pseudo_labelled_images(train, settings.pseudo_labels)
        data = [compute_training_fingerprint(images, settings), compute_weights_checksum(settings)]
        member.run_directory = resolve_run_directory(
            output_directories,
            member.name,
            partial(resolve_train_config, member.explicit_settings),
            data,
            list_derivable_keys(member.explicit_settings),
        )
    return members


def resolve_run_directory(
    output_directories: list[str],
    name: str,
    resolve_settings: Callable[[int], Settings],
    data: object,
    derivable_keys: Sequence[str] = (),
) -> str:
    """Named after what decides the result, so that a changed setting never costs an earlier run."""

    def format_run_name(version: int) -> str:
        # Left unset, these follow from the data, and so may differ from the same values given explicitly.
        unset = [derivable_keys] if derivable_keys and has_data_defaults(version) else []
        settings = get_result_affecting_settings(resolve_settings(version))
        return f"{name}-{storage.compute_fingerprint(settings, data, *unset)[:8]}"

    def has_begun_under(version: int) -> bool:
        runs = (
            find_started_run(storage.join_path(output_directory, "runs", format_run_name(version)))
            for output_directory in output_directories
        )
        return any(run and run.format_version == version for run in runs)

    # The same job, begun when the defaults were others, is carried on.
    version = next(filter(has_begun_under, LEGACY_DEFAULTS), RUN_FORMAT_VERSION)
    return storage.join_path(output_directories[0], "runs", format_run_name(version))
