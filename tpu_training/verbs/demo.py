"""The `demo` verb."""

from tfrecords_tools.common import storage
from tfrecords_tools.common.arguments import check_argument_types
from tfrecords_tools.common.outputs import lock_output_directory
from tpu_training.pipelines.demo import DEMO_RECIPE, generate_demo_dataset
from tpu_training.pipelines.pipeline import Outcome
from tpu_training.verbs.pipeline import pipeline


@check_argument_types
def demo(out: storage.PathLike = "demo") -> Outcome:
    """Draws a data set into `out`/data, and runs a pipeline on it into `out`/results."""
    data = storage.join_path(out, "data")
    with lock_output_directory(out, "demo"):
        if not storage.exists(storage.join_path(out, "recipe.yaml")):
            generate_demo_dataset(data)
            storage.write_bytes(storage.join_path(out, "recipe.yaml"), DEMO_RECIPE.encode())
        return pipeline(storage.join_path(out, "recipe.yaml"), storage.join_path(out, "results"), data=data)
