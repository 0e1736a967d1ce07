"""A pipeline's directory: which runs and embeddings are behind its submission."""

from tfrecords_tools.common import storage
from tfrecords_tools.common.outputs import read_manifest
from tpu_training.formats.manifests import PIPELINE_FORMAT_VERSION, PipelineManifest

PIPELINE_MANIFEST_FILE, SUBMISSION_FILE = "pipeline.json", "submission.csv"


def is_pipeline(directory: storage.PathLike) -> bool:
    return storage.exists(storage.join_path(directory, PIPELINE_MANIFEST_FILE))


def read_pipeline(directory: storage.PathLike) -> PipelineManifest:
    return PipelineManifest.from_dict(
        read_manifest(directory, PIPELINE_MANIFEST_FILE, "pipeline", PIPELINE_FORMAT_VERSION)
    )


def write_pipeline(directory: storage.PathLike, manifest: PipelineManifest) -> None:
    storage.write_json(storage.join_path(directory, PIPELINE_MANIFEST_FILE), manifest.to_dict())
