"""Shards written by Apache Beam's workers, for sets too large for one machine."""

import dataclasses
from collections.abc import Sequence

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.records.shards import ShardJob, write_shard
from tfrecords_tools.sources.items import SourceItem


def write_shards_on_beam(jobs: Sequence[ShardJob], options: Sequence[str]) -> None:
    """`options` are Beam's own flags, such as `--runner=DataflowRunner`."""
    try:
        import apache_beam as beam
        from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions
    except ImportError:
        raise InputError("--beam needs Apache Beam: install tpu-training with its [beam] extra.") from None

    settings = PipelineOptions(list(options))
    local = [path for path in (jobs[0].path, jobs[0].items[0].path) if not storage.is_remote(path)]
    if local and "dataflow" in (settings.view_as(StandardOptions).runner or "").lower():
        raise InputError(f"Dataflow's workers cannot reach {local[0]}. Put the images and --out in a bucket.")

    # Millions of rows would not fit in the job's graph, so each worker is sent a file's name.
    plans = [f"{job.path}.plan" for job in jobs]
    for job, plan in zip(jobs, plans, strict=True):
        storage.write_json(plan, dataclasses.asdict(job))
    try:
        with beam.Pipeline(options=settings) as pipeline:
            _ = pipeline | beam.Create(plans) | beam.Reshuffle() | beam.Map(_write_shard_from_plan)
    finally:
        for plan in plans:
            storage.remove_file(plan)


def _write_shard_from_plan(plan: str) -> None:
    job = storage.read_json(plan)
    write_shard(ShardJob(job["path"], [SourceItem(**item) for item in job["items"]], job["max_side"]))
