"""What each step of the landmark recipe adds, on grocery. Prints rows for docs/results.md.

Run accuracy.py on the same directory first: its grocery model is the first of the ensemble.
usage: TPU_TRAINING_DATA=… python benchmarks/steps.py WORK_FOLDER
"""

import sys
from pathlib import Path

from common import print_row

import tpu_training as tt


def print_step(title, metric, before, after):
    print_row(title, metric, f"{before:.3f}", f"{after:.3f}", f"{after - before:+.3f}")


def measure_retrieval(work):
    """Grocery, after accuracy.py, with a second model of another backbone and size."""
    directory, parts = work / "grocery", ("query", "index")
    second = tt.train(
        directory / "records/train", directory / "second", backbone="efficientnet-b0", image_size=96, epochs=2
    )

    def embed_parts(name, run, parts=parts, **options):
        return [tt.embed(run, directory / "records" / part, out=directory / name / part, **options) for part in parts]

    def score(query, index, train=None, rerank="none"):
        return tt.search(query, index, work / "out.csv", train, rerank=rerank).scores[rerank]

    first, other = (
        [directory / part for part in (*parts, "train")],
        embed_parts("second-vectors", second, (*parts, "train")),
    )
    joined = [tt.concat(a, b, out=directory / "joined" / a.name) for a, b in zip(first, other, strict=True)]
    print_step("Concatenation, over the better model", "mAP@100", max(score(*first), score(*other)), score(*joined))
    print_step(
        "Inference at √2", "mAP@100", score(*first), score(*embed_parts("larger", directory / "run", scale=2**0.5))
    )
    print_step("Soft labels, on the concatenation", "mAP@100", score(*joined), score(*joined, "soft-label"))


if __name__ == "__main__":
    print_row("Step", "Metric", "Without", "With", "Change")
    measure_retrieval(Path(sys.argv[1]))
