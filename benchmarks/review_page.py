"""How soon a review page of 5,000 queries works, and how quickly it answers a key. Prints rows for docs/performance.md.

usage: TPU_TRAINING_DATA=… python benchmarks/review_page.py WORK

The images are those of `whales`. Their vectors are generated, as the page's speed does not depend on them.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import get_data_directory, print_row

import tpu_training as tt
from tpu_training.formats.embeddings_writer import write_embeddings
from tpu_training.formats.items import Items, make_file_array

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from browsers import BROWSER_NAMES, launch_browser

QUERY_COUNT, GALLERY_SIZE, INDIVIDUAL_COUNT, KEY_COUNT = 5000, 2100, 700, 60
IS_READY = "[...document.querySelectorAll('#pair img')].filter((image) => image.naturalWidth).length === 2"
TIME_KEY = """
const [key, done] = arguments, start = performance.now();
document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
requestAnimationFrame(() => setTimeout(() => done(performance.now() - start)));
"""


def write_page(work):
    data, random = get_data_directory() / "whales", np.random.default_rng(0)
    names, centres = pd.read_csv(data / "train.csv")["image"].tolist(), random.normal(size=(1000, 512))

    def write_side(name, ids, individuals, labels):
        files = make_file_array([str(data / "images" / id_) for id_ in ids], [None] * len(ids))
        vectors = centres[individuals] + 1.5 * random.normal(size=(len(ids), 512))
        return write_embeddings(work / name, Items(ids, labels, files=files), [vectors.astype(np.float32)])

    known = np.arange(GALLERY_SIZE) % INDIVIDUAL_COUNT
    gallery = write_side("gallery", names[-GALLERY_SIZE:], known, [f"whale {each}" for each in known])
    season = write_side("season", names[:QUERY_COUNT], random.integers(1000, size=QUERY_COUNT), [""] * QUERY_COUNT)
    tt.identify(season, gallery, review=work / "review.html")


def measure_page(name, path):
    with launch_browser(name, path.parent, waits_for_load=False) as browser:
        start = time.perf_counter()
        browser.open_page(path)
        browser.wait_until(lambda: browser.evaluate(IS_READY))
        ready_seconds = time.perf_counter() - start
        browser.wait_until(lambda: browser.evaluate("document.readyState") == "complete")
        loaded_seconds = time.perf_counter() - start
        keys = np.resize(["n", "2", "Enter", "ArrowRight", "+"], KEY_COUNT).tolist()
        milliseconds = [browser.driver.execute_async_script(TIME_KEY, key) for key in keys]
    key_times = f"{np.median(milliseconds):.0f} ms; {max(milliseconds):.0f} ms"
    print_row(name, f"{ready_seconds:.1f} s", f"{loaded_seconds:.1f} s", key_times)


if __name__ == "__main__":
    page_path = Path(sys.argv[1]).resolve() / "review.html"
    if not page_path.exists():
        write_page(page_path.parent)
    print(f"{page_path.stat().st_size / 1e6:.0f} MB")
    for browser_name in BROWSER_NAMES:
        measure_page(browser_name, page_path)
