"""Running a recipe: records, training, embedding, joining, the submission and the report."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.messages import logger
from tfrecords_tools.common.outputs import lock_output_directory
from tfrecords_tools.common.path_like import PathLikeResult
from tfrecords_tools.records.reader import Records
from tpu_training import config, engines
from tpu_training.config import FuseConfig, TrainConfig
from tpu_training.formats import pipelines
from tpu_training.formats import run as run_folder
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.manifests import PipelineManifest
from tpu_training.formats.migrations import load_versioned_settings
from tpu_training.formats.run import StoredRun
from tpu_training.identification.identifying import IdentificationOptions
from tpu_training.pipelines import cross_validation
from tpu_training.pipelines.members import EnsembleMember, build_ensemble_members, resolve_run_directory
from tpu_training.pipelines.preflight import check_members
from tpu_training.pipelines.recipe import Recipe
from tpu_training.pipelines.steps import Verbs
from tpu_training.pipelines.submitting import REVIEW_FILE_NAME, SHEET_FILE_NAME, generate_submission, identify_queries

EmbeddingDirectories = dict[str, str]
"""Embeddings by the name of their set. Paths, as open ones would keep their local copies alive."""


@dataclass(repr=False)
class Outcome(PathLikeResult):
    path: str
    finished: bool
    summary: list[str] = field(default_factory=list)
    submission: str | None = None
    report: str | None = None

    def __repr__(self) -> str:
        if not self.finished:
            return f"{self.path}: stopped before the end. The same command carries on."
        return "\n".join([*self.summary, f"Submission: {self.submission}", f"Report: {self.report}"])


class _TrainingStoppedError(Exception):
    """Training met its time limit or a SIGTERM."""


def run_recipe(verbs: Verbs, recipe: Recipe, out: storage.PathLike, continue_from: storage.PathLike | None) -> Outcome:
    """A step is redone only if its inputs changed. All hosts train and embed, and the first does the rest."""
    if continue_from and not storage.is_directory(storage.join_path(continue_from, "runs")):
        raise InputError(f"{continue_from} holds no pipeline with runs to continue from.")
    output_directories = [
        storage.to_absolute_path(output_directory) for output_directory in (out, continue_from) if output_directory
    ]
    with ExitStack() as stack:
        engines.run_on_chief(lambda: stack.enter_context(lock_output_directory(out, "pipeline")))
        try:
            return _Pipeline(verbs, recipe, output_directories).run()
        except _TrainingStoppedError:
            return Outcome(output_directories[0], finished=False)


class _Pipeline:
    def __init__(self, verbs: Verbs, recipe: Recipe, output_directories: list[str]) -> None:
        self.verbs = verbs
        self.recipe, self.output_directories, self.output_directory, self.start_time = (
            recipe,
            output_directories,
            output_directories[0],
            time.monotonic(),
        )
        self.records_by_set: dict[str, Records] = {}
        self.run_directories: dict[str, str] = {}
        self.fold_summaries: list[str] = []
        self.member_embedding_directories: dict[str, list[str]] = {}
        """Each set's embeddings, one a member."""

    def run(self) -> Outcome:
        self._make_records()
        vectors = self._train_and_embed("", {})
        if self.recipe.task == "identification" and self.recipe.identify.pseudo_share:
            table = storage.join_path(self.output_directory, "pseudo-labels.csv")
            engines.run_on_chief(partial(self._write_pseudo_labels, vectors, table))
            vectors = self._train_and_embed(
                "-pseudo", {"pseudo_labels": {"records": self.records_by_set["query"].path, "table": table}}
            )
        engines.run_on_chief(lambda: self._write_submission_and_report(vectors))
        submission, manifest = (
            storage.join_path(self.output_directory, pipelines.SUBMISSION_FILE),
            pipelines.read_pipeline(self.output_directory),
        )
        summary = [*self.fold_summaries, *manifest.ranking]
        if self.recipe.identify.review:
            summary += [
                f"Answers: {storage.join_path(self.output_directory, SHEET_FILE_NAME)}",
                f"Review: {storage.join_path(self.output_directory, REVIEW_FILE_NAME)}",
            ]
        if manifest.solution:
            summary.append(f"Against the solution: {self.verbs.score(submission, manifest.solution)}")
        return Outcome(
            self.output_directory, True, summary, submission, storage.join_path(self.output_directory, "report.html")
        )

    def _make_records(self) -> None:
        for name, source in self.recipe.sets.items():
            if source:
                directory = storage.join_path(self.output_directory, "records", name)
                options = self.recipe.get_records_options(source)
                engines.run_on_chief(partial(self._write_records, directory, options))
                self.records_by_set[name] = Records.open(directory)

    def _write_records(self, directory: str, options: dict[str, Any]) -> None:
        logger.info(repr(self.verbs.records(out=directory, **options)))

    def _train_and_embed(self, suffix: str, extra_settings: Mapping[str, Any]) -> EmbeddingDirectories:
        """Trains and applies every member, then joins them."""
        recipe = self.recipe
        needs_train = recipe.fuse is not None or recipe.folds
        needed = [
            name for name in self.records_by_set if name in ("query", "index", recipe.labelled_set) or needs_train
        ]
        members = build_ensemble_members(
            recipe, self.records_by_set.get("train"), self.output_directories, suffix, extra_settings
        )
        for member in members:
            self._copy_previous_run(member.run_directory)
        check_members(self.verbs, members, self.records_by_set, needed, self.output_directory)
        self.member_embedding_directories = {name: [] for name in needed}
        for member in members:
            model, options = self._prepare_member_model(member)
            # Joined vectors keep only their first part's local features.
            options |= recipe.embed.model_dump(
                exclude=None if member.model_name == members[0].model_name else {"local"}
            )
            for name in needed:
                self.member_embedding_directories[name].append(
                    storage.join_path(self.output_directory, "embeddings", member.name, name)
                )
                self.verbs.embed(
                    model,
                    self.records_by_set[name],
                    out=self.member_embedding_directories[name][-1],
                    **options,
                )
        if recipe.folds:
            self._summarise_folds(members, suffix)

        joined = {name: storage.join_path(self.output_directory, f"joined{suffix}", name) for name in needed}
        if recipe.fuse is not None:
            fusion = self._train_fusion(f"fusion{suffix}", recipe.fuse, members[-1].explicit_settings)
            for name in needed:
                self.verbs.embed(fusion, *self.member_embedding_directories[name], out=joined[name])
        elif len(members) > 1:
            weights = [recipe.concat_weights.get(member.model_name, 1.0) for member in members]
            for name in needed:
                engines.run_on_chief(
                    partial(
                        self.verbs.concat, *self.member_embedding_directories[name], out=joined[name], weights=weights
                    )
                )
        else:
            return {name: self.member_embedding_directories[name][0] for name in needed}
        return joined

    def _prepare_member_model(self, member: EnsembleMember) -> tuple[storage.PathLike, dict[str, Any]]:
        """What to embed with, and how."""
        if member.run_directory:
            run = self.verbs.train(
                self.records_by_set["train"],
                member.run_directory,
                **member.explicit_settings | self._get_remaining_time_settings(member.explicit_settings),
            )
            return self._register_finished_run(member.name, run), {}
        settings = config.load_settings(TrainConfig, member.explicit_settings)
        model = settings.backbone if settings.weights == "pretrained" else settings.weights
        return model, {
            "size": member.explicit_settings.get("image_size") and settings.image_size,
            "crop": settings.main_crop,
        }

    def _train_fusion(self, name: str, given: dict[str, Any], of_a_model: Mapping[str, Any]) -> StoredRun:
        data = [Embeddings.open(directory).fingerprint for directory in self.member_embedding_directories["train"]]
        directory = resolve_run_directory(
            self.output_directories, name, lambda version: load_versioned_settings(version, FuseConfig, given), data
        )
        self._copy_previous_run(directory)
        return self._register_finished_run(
            name,
            self.verbs.fuse(
                *self.member_embedding_directories["train"],
                out=directory,
                **given | self._get_remaining_time_settings({**of_a_model, **given}),
            ),
        )

    def _copy_previous_run(self, directory: str | None) -> None:
        """Copies a run that an earlier, read-only pipeline has begun."""
        for output_directory in self.output_directories[1:] if directory else ():
            earlier = storage.join_path(output_directory, "runs", storage.get_base_name(directory or ""))
            if run_folder.find_started_run(earlier):
                engines.run_on_chief(partial(run_folder.copy_run_for_resume, earlier, directory or ""))

    def _get_remaining_time_settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The limit counts from the start of the pipeline, not of each model."""
        hours = given.get("time_limit_hours")
        return {"time_limit_hours": hours and max(1e-9, float(hours) - (time.monotonic() - self.start_time) / 3600)}

    def _register_finished_run(self, name: str, run: Any) -> StoredRun:
        if not run.finished or run.stop_requested:
            raise _TrainingStoppedError
        self.run_directories[name] = run.path
        return run

    def _summarise_folds(self, members: list[EnsembleMember], suffix: str) -> None:
        for model in dict.fromkeys(member.model_name for member in members):
            own = [number for number, member in enumerate(members) if member.model_name == model]
            runs = [StoredRun.open(self.run_directories[members[number].name]) for number in own]
            directories, out = (
                [self.member_embedding_directories["train"][number] for number in own],
                storage.join_path(self.output_directory, "out-of-fold", model + suffix),
            )
            engines.run_on_chief(partial(cross_validation.write_out_of_fold_embeddings, directories, runs, out))
            self.fold_summaries.append(cross_validation.describe_folds(model + suffix, runs))

    def _resolve_new_share(self) -> float | None:
        recipe, settings, directories = self.recipe, self.recipe.identify, self.member_embedding_directories
        is_estimated = recipe.task == "identification" and settings.threshold is None and settings.new_share is None
        if is_estimated and recipe.folds and recipe.labelled_set == "train":
            options = IdentificationOptions(centre_weight=settings.centre_weight, group=settings.group)
            return cross_validation.estimate_new_share(directories["query"], directories["train"], options)
        return settings.new_share

    def _write_pseudo_labels(self, vectors: EmbeddingDirectories, table: str) -> None:
        storage.remove_file(table)
        first_round, share = (
            storage.join_path(self.output_directory, "first-round.csv"),
            self.recipe.identify.pseudo_share,
        )
        identify_queries(
            self.verbs,
            self.recipe,
            vectors,
            first_round,
            self._resolve_new_share(),
            confident=table,
            confident_share=share,
        )

    def _write_submission_and_report(self, vectors: EmbeddingDirectories) -> None:
        recipe = self.recipe
        manifest = PipelineManifest(
            task=recipe.task,
            runs={
                name: storage.to_relative_path(path, self.output_directory)
                for name, path in self.run_directories.items()
            },
            embeddings={
                "labelled" if name == recipe.labelled_set else name: storage.to_relative_path(
                    directory, self.output_directory
                )
                for name, directory in vectors.items()
            },
            centre_weight=recipe.identify.centre_weight,
            solution=storage.to_absolute_path(recipe.resolve_path(recipe.solution)) if recipe.solution else None,
            notes=self.fold_summaries,
        )
        pipelines.write_pipeline(
            self.output_directory,
            generate_submission(
                self.verbs, recipe, manifest, vectors, self.output_directory, self._resolve_new_share()
            ),
        )
        self.verbs.report(self.output_directory)
