"""The packages form layers, and no import is exempt: not one inside a function, nor one for type checking."""

import ast
import graphlib

from helpers import REPOSITORY_ROOT

LAYERS = [
    "config", "engines", "models", "formats", "data", "search", "evaluation", "inference", "training", "reranking",
    "clustering", "identification", "gallery", "reports", "pipelines", "verbs", "run",
]  # fmt: skip
"""From the lowest. Each imports only from those before it."""
MODULE_PATHS = {
    ".".join(path.relative_to(REPOSITORY_ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("tfrecords_tools", "tpu_training")
    for path in REPOSITORY_ROOT.glob(f"{package}/**/*.py")
}


def list_imported_modules(module):
    names = set()
    for node in ast.walk(ast.parse(MODULE_PATHS[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            submodules = [f"{node.module}.{alias.name}" for alias in node.names]
            names |= {name if name in MODULE_PATHS else node.module for name in submodules}
    return names & MODULE_PATHS.keys()


IMPORTS = {module: list_imported_modules(module) for module in MODULE_PATHS}


def get_layer(module):
    """The top-level module exports the verbs, so it counts as one of them."""
    return -1 if module.startswith("tfrecords_tools") else LAYERS.index([*module.split("."), "verbs"][1])


def test_the_tree_has_exactly_the_designed_packages():
    children = {package: set() for package in ("tfrecords_tools", "tpu_training")}
    for package, child, *_ in (module.split(".") for module in MODULE_PATHS if "." in module):
        children[package].add(child)
    assert children == {"tfrecords_tools": {"common", "sources", "images", "records"}, "tpu_training": set(LAYERS)}


def test_every_import_points_down():
    edges = [(module, imported) for module, modules in IMPORTS.items() for imported in modules]
    assert [edge for edge in edges if get_layer(edge[1]) > get_layer(edge[0])] == []


def test_no_modules_import_each_other():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(IMPORTS)


def test_formats_build_no_network():
    imported = {name for module in IMPORTS if module.startswith("tpu_training.formats") for name in IMPORTS[module]}
    assert [name for name in imported if name.startswith(("tpu_training.models", "tpu_training.engines"))] == []


def test_reports_compute_no_results():
    modules = [module for module in IMPORTS if module.startswith("tpu_training.reports")]
    packages = ("tpu_training.inference", "tpu_training.training", "tpu_training.identification.report_analysis")
    assert [name for module in modules for name in IMPORTS[module] if name.startswith(packages)] == []
    prefixes = (
        "find_nearest",
        "search_",
        "score_",
        "tune_",
        "decide_answers",
        "build_probes",
        "compute_hit",
        "compute_paired_cosines",
        "find_matched_coordinates",
        "compute_reciprocal",
        "find_label_errors",
        "GroundTruth",
    )
    nodes = [node for module in modules for node in ast.walk(ast.parse(MODULE_PATHS[module].read_text("utf-8")))]
    names = [alias.name for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names]
    assert [name for name in names if name.startswith(prefixes)] == []
