"""The command line. Each command calls the function of the same name in `tpu_training`."""

import dataclasses
import gc
import inspect
import io
import json
import logging
import shlex
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

import tpu_training
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.messages import logger
from tfrecords_tools.sources.options import SourceOptions
from tpu_training.verbs.importing import import_part, is_reference, register_part

QUIET_OPTION, REGISTER_OPTION = "--quiet", "--register"

app = typer.Typer(
    help="Image retrieval and re-identification on TPUs. Any path may be gs://.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def make_option(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar)


def make_argument(metavar: str, help: str | None = None) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


OutputDirectoryOption = Annotated[str, make_option("The directory to write.", "DIR")]
OutputFileOption = Annotated[str, make_option("The file to write.", "CSV")]
RunArgument = Annotated[str, make_argument("RUN", "A run, or a backbone such as dinov2-s or timm/NAME.")]
QueryOption = Annotated[str, make_option("The queries' embeddings.", "EMB")]
OverridesArgument = Annotated[
    list[str] | None, make_argument("[KEY=VALUE]...", "Settings, such as epochs=6 or augment.flip=false.")
]
ScaleOption = Annotated[
    str, make_option("Image size over the training size. Several, such as 1,1.41, are averaged.", "X")
]
SizeOption = Annotated[
    str | None, make_option("The image size, such as 224 or 256,128. By default the training size.", "PX")
]
GroupOption = Annotated[
    str | None, make_option("The column of encounters, if it has an unusual name; or 'none'.", "COLUMN")
]
ContinueFromOption = Annotated[
    str | None, make_option("An earlier, read-only --out of this job, to carry on from.", "DIR")
]
SameOption = Annotated[list[str] | None, make_option("Match only within this column, such as species.", "COLUMN")]
OtherOption = Annotated[list[str] | None, make_option("Match only across this column, such as encounter.", "COLUMN")]
ReviewOption = Annotated[str | None, make_option("Also write a page for checking the answers.", "HTML")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
FlipOption = Annotated[bool, typer.Option("--flip", help="Average each image with its mirror.")]


SkipBadOption = Annotated[bool, typer.Option("--skip-bad", help="Leave out missing and damaged images.")]


def with_source_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives `command` an option for each field of `SourceOptions`. It receives them parsed, as `**source_options`."""
    signature = inspect.signature(command)
    parameters = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
    for field in dataclasses.fields(SourceOptions):
        is_pairs = "=" in (field.metadata["metavar"] or "")
        value_type = field.type if field.type in (bool, float | None) else list[str] | None if is_pairs else str | None
        annotation = Annotated[value_type, typer.Option(f"--{field.name.replace('_', '-')}", **field.metadata)]  # type: ignore[valid-type]
        kind = inspect.Parameter.KEYWORD_ONLY
        parameters.append(inspect.Parameter(field.name, kind, default=field.default, annotation=annotation))

    def run_command(**arguments: Any) -> None:
        levels = arguments["label_level"] and _parse_numbers(arguments["label_level"], int, "label-level")
        command(
            **arguments
            | {name: _parse_optional_pairs(arguments[name]) for name in ("boxes", "where")}
            | {"label_level": levels}
        )

    run_command.__name__, run_command.__doc__ = command.__name__, command.__doc__
    run_command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"tpu-training {tpu_training.__version__}")
        raise typer.Exit


@app.callback()
def apply_global_options(
    quiet: Annotated[bool, typer.Option(QUIET_OPTION, help="Show no progress: only warnings and the result.")] = False,
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
    register: Annotated[
        list[str] | None, make_option("Import your own backbone or objective. May be repeated.", "MODULE:ATTRIBUTE")
    ] = None,
) -> None:
    logger.setLevel(logging.WARNING if quiet else logging.INFO)
    for reference in register or ():
        register_part(reference)


def _parse_settings(arguments: list[str] | None, *own_names: str) -> dict[str, Any]:
    from tpu_training.config import parse_overrides

    settings = parse_overrides(arguments or [])
    for name in settings.keys() & {"out", *own_names}:
        raise InputError(f"{name} is not a setting; see --help for how to pass it.")
    for key, value in settings.items():
        if f".{key}".endswith((".backbone", ".head.kind")) and is_reference(value):
            settings[key] = register_part(value)
    return settings


def _hoist_global_options(words: list[str]) -> list[str]:
    """They belong before the verb, but are accepted anywhere."""
    is_global = [
        word == QUIET_OPTION or REGISTER_OPTION in (word.partition("=")[0], previous)
        for previous, word in zip(["", *words], words, strict=False)
    ]
    return [word for _, word in sorted(zip(is_global, words, strict=True), key=lambda pair: not pair[0])]


def _parse_numbers(text: str, kind: Any, name: str) -> list[Any]:
    try:
        return [kind(part) for part in text.strip("[]").split(",")]
    except ValueError:
        raise InputError(f"--{name} takes numbers joined by commas, not {text!r}.") from None


def _parse_size(text: str | None) -> Any:
    sides = _parse_numbers(text, int, "size") if text else [None]
    if len(sides) > 2:
        raise InputError(f"--size takes one side, or a height and a width, not {text!r}.")
    return sides if len(sides) == 2 else sides[0]


def _parse_optional_pairs(arguments: list[str] | None) -> dict[str, str]:
    if not arguments:  # Spares loading the settings' library.
        return {}
    from tpu_training.config import parse_pairs

    return parse_pairs(arguments)


@app.command()
def demo(out: OutputDirectoryOption = "demo") -> None:
    """The whole job, on images that it draws itself."""
    print(tpu_training.demo(out))


@app.command()
@with_source_options
def records(
    source: Annotated[
        str, make_argument("SOURCE", "A table, a directory, tfds:NAME[@SPLIT], or a pattern of existing TFRecords.")
    ],
    out: OutputDirectoryOption,
    max_side: Annotated[int | None, make_option("Shrink larger images and crops to this side.", "PX")] = None,
    skip_bad: SkipBadOption = False,
    features: Annotated[
        list[str] | None, make_option("An existing TFRecord's image, id or label feature.", "ROLE=NAME")
    ] = None,
    beam: Annotated[str | None, make_option("Write on Apache Beam, with these pipeline options.", "OPTIONS")] = None,
    labels: Annotated[str | None, make_option("A table of labels for existing TFRecords, joined on id.", "CSV")] = None,
    crop: Annotated[str | None, make_option("'subject' finds and stores a box around each subject.", "NAME")] = None,
    **source_options: Any,
) -> None:
    """Store images as shuffled TFRecords."""
    options = source_options | {
        "skip_bad": skip_bad,
        "features": _parse_optional_pairs(features),
        "beam": shlex.split(beam) if beam else None,
    }
    print(tpu_training.records(source, out, max_side=max_side, labels=labels, crop=crop, **options))


@app.command()
def train(
    records: Annotated[str, make_argument("RECORDS")],
    out: OutputDirectoryOption,
    settings: OverridesArgument = None,
    config: Annotated[str | None, make_option("A file of settings.", "YAML")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check data and settings, and estimate memory.")] = False,
    continue_from: ContinueFromOption = None,
    crop: Annotated[str | None, make_option("The one box source to train on, such as 'subject'.", "NAME")] = None,
) -> None:
    """Train an embedding model. Running it again resumes."""
    given = _parse_settings(settings, "records", "config", "dry_run", "continue_from", "crop")
    if is_reference(given.get("augment.custom")):
        given["augmentation"] = import_part(given.pop("augment.custom"))
    print(tpu_training.train(records, out, config, dry_run, continue_from, crop=crop, **given))


@app.command()
def sweep(
    records: Annotated[str, make_argument("RECORDS")],
    out: OutputDirectoryOption,
    vary: Annotated[list[str], make_option("A setting and the values to try. May be repeated.", "KEY=A,B")],
    settings: OverridesArgument = None,
    trials: Annotated[int, make_option("The most combinations to try.")] = 27,
    config: Annotated[str | None, make_option("A file of the settings that all trials share.", "YAML")] = None,
) -> None:
    """Compare settings by validation, training only the best for long. Running it again resumes."""
    from tpu_training.config import parse_pairs, parse_yaml

    choices = {key: parse_yaml(f"[{values}]", key) for key, values in parse_pairs(vary).items()}
    shared = _parse_settings(settings, "records", "vary", "trials", "config")
    print(tpu_training.sweep(records, out, choices, trials, config, **shared))


@app.command()
def adapt(
    records: Annotated[str, make_argument("RECORDS")],
    out: OutputDirectoryOption,
    settings: OverridesArgument = None,
    rounds: Annotated[int, make_option("How often to cluster and train.")] = 2,
    config: Annotated[str | None, make_option("A file of training settings.", "YAML")] = None,
) -> None:
    """Train without labels, on groups that local matching finds. Running it again resumes."""
    print(tpu_training.adapt(records, out, rounds, config, **_parse_settings(settings, "records", "rounds", "config")))


@app.command()
@with_source_options
def embed(
    run: RunArgument,
    source: Annotated[
        list[str], make_argument("SOURCE...", "Records, a directory or a table; for a fusion run, embeddings.")
    ],
    out: OutputDirectoryOption,
    crop: Annotated[
        str | None, make_option("A box source, 'subject' or 'whole'. By default the run's main one.", "NAME")
    ] = None,
    scale: ScaleOption = "1",
    flip: FlipOption = False,
    batch_size: Annotated[int | None, make_option("Images at a time, over all replicas.")] = None,
    size: SizeOption = None,
    local: Annotated[
        bool, typer.Option("--local", help="Also store keypoints and patches, to compare markings.")
    ] = False,
    skip_bad: SkipBadOption = False,
    **source_options: Any,
) -> None:
    """Turn images into vectors."""
    options = source_options | {
        "skip_bad": skip_bad,
        "scale": _parse_numbers(scale, float, "scale"),
        "size": _parse_size(size),
    }
    run = register_part(run) if is_reference(run) else run
    print(
        tpu_training.embed(run, *source, out=out, crop=crop, flip=flip, batch_size=batch_size, local=local, **options)
    )


@app.command()
def concat(
    embeddings: Annotated[list[str], make_argument("EMB...")],
    out: OutputDirectoryOption,
    weights: Annotated[str | None, make_option("One a part, such as 2,1,1.", "LIST")] = None,
) -> None:
    """Join several models' embeddings by id."""
    shares = _parse_numbers(weights, float, "weights") if weights else None
    print(tpu_training.concat(*embeddings, out=out, weights=shares))


@app.command()
def fuse(arguments: Annotated[list[str], make_argument("EMB... [KEY=VALUE]...")], out: OutputDirectoryOption) -> None:
    """Train an MLP on several models' embeddings."""
    settings = [each for each in arguments if "=" in each and "/" not in each.partition("=")[0]]
    print(
        tpu_training.fuse(*(each for each in arguments if each not in settings), out=out, **_parse_settings(settings))
    )


@app.command()
def search(
    query: QueryOption,
    index: Annotated[str, make_option("The embeddings to search.", "EMB")],
    out: OutputFileOption,
    train: Annotated[str | None, make_option("Labelled embeddings, for re-ranking.", "EMB")] = None,
    k: Annotated[int, make_option("Matches a query.")] = 100,
    rerank: Annotated[
        str, make_option("auto, none, local, diffusion, expansion, soft-label or label-term; join with +.", "METHOD")
    ] = "auto",
    knn: Annotated[str, make_option("Where the products run: auto, engine or numpy.", "BACKEND")] = "auto",
    same: SameOption = None,
    other: OtherOption = None,
    table: Annotated[str | None, make_option("Also write a row a match, with its score.", "CSV")] = None,
) -> None:
    """Rank the index for each query."""
    from tpu_training.verbs.search import search

    print(search(query, index, out, train, k, rerank, knn, same or (), other or (), table))


@app.command()
def index(
    embeddings: Annotated[str, make_argument("EMB")],
    approximate: Annotated[bool, typer.Option("--approximate", help="Make its searches quick and inexact.")] = False,
) -> None:
    """Store what later searches of these embeddings reuse."""
    print(tpu_training.index(embeddings, approximate))


@app.command()
def identify(
    query: QueryOption,
    gallery: Annotated[str, make_option("Labelled embeddings.", "EMB")],
    out: Annotated[str | None, make_option("A competition's submission: five names an image.", "CSV")] = None,
    sheet: Annotated[str | None, make_option("Answers with probabilities, as .csv or .xlsx.", "FILE")] = None,
    review: ReviewOption = None,
    threshold: Annotated[
        float | None, make_option("Put new_individual before scores up to this, not by probability.")
    ] = None,
    new_share: Annotated[float | None, make_option("Call this share of the queries new.")] = None,
    centre_weight: Annotated[float, make_option("Share of the score taken from an identity's mean vector.")] = 0.0,
    confident: Annotated[str | None, make_option("Also write the surest predictions, as pseudo labels.", "CSV")] = None,
    precision: Annotated[float, make_option("The probability from which an answer counts as sure.")] = 0.95,
    confident_share: Annotated[float | None, make_option("Or: the share of the queries that counts as sure.")] = None,
    group: Annotated[str | None, make_option("A column of encounters. Each gets one answer.", "COLUMN")] = None,
    rerank: Annotated[
        str, make_option("auto, which matches any local features; none; or as in search.", "METHOD")
    ] = "auto",
    same: SameOption = None,
    other: OtherOption = None,
    decisions: Annotated[str | None, make_option("Answers already reviewed, which improve the others.", "FILE")] = None,
) -> None:
    """Name the individual in each query."""
    if not (out or sheet or review):
        raise InputError("Pass --out for a submission, --sheet for a spreadsheet, or --review for a page.")
    print(tpu_training.identify(**locals() | {"same": same or (), "other": other or ()}))


@app.command()
def cluster(
    embeddings: Annotated[str, make_argument("EMB")],
    out: OutputFileOption,
    train: Annotated[str | None, make_option("Labelled embeddings, which set how finely to split.", "EMB")] = None,
    review: ReviewOption = None,
    group: GroupOption = None,
    new_in: Annotated[
        str | None, make_option("Take only the images that a sheet or decisions call new.", "FILE")
    ] = None,
) -> None:
    """Group images by individual, without labels."""
    print(tpu_training.cluster(**locals()))


gallery = typer.Typer(help="Keep a catalogue of named images.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(gallery, name="gallery")
GalleryArgument = Annotated[str, make_argument("EMB", "The gallery's directory.")]
GalleryRunOption = Annotated[str | None, make_option("The model. By default the gallery's own, or dinov2-s.", "RUN")]
NewNamesOption = Annotated[
    list[str] | None, make_option("A name that starts a new individual. May be repeated.", "NAME")
]
RestoreOption = Annotated[bool, typer.Option("--restore", help="Bring back removed images and individuals.")]


def _run_gallery_action(action: str, *arguments: Any, as_json: bool = False, **options: Any) -> None:
    from tpu_training.verbs.gallery import gallery

    result: Any = gallery(action, *arguments, **options)
    print(json.dumps(result.rows) if as_json else result)


@gallery.command()
@with_source_options
def add(
    embeddings: GalleryArgument,
    source: Annotated[
        str, make_argument("SOURCE", "A directory with a subdirectory an individual, a table or records.")
    ],
    label: Annotated[str | None, make_option("One name for all these images.", "NAME")] = None,
    run: GalleryRunOption = None,
    crop: Annotated[str | None, make_option("A box source, if there are several, or 'whole'.", "NAME")] = None,
    new: NewNamesOption = None,
    restore: RestoreOption = False,
    skip_bad: SkipBadOption = False,
    **source_options: Any,
) -> None:
    """Add named images, or start a gallery. Only new ones are embedded."""
    options: dict[str, Any] = source_options | {
        "skip_bad": skip_bad,
        "crop": crop,
        "new": new or (),
        "restore": restore,
    }
    _run_gallery_action("add", embeddings, source, run=run, label=label, **options)


@gallery.command()
def confirm(
    embeddings: GalleryArgument,
    table: Annotated[str, make_argument("TABLE", "A review's decisions, or an edited sheet or table of clusters.")],
    query: Annotated[
        str | None, make_option("Those images' embeddings. By default, those in the table.", "EMB")
    ] = None,
    new: NewNamesOption = None,
    reviewed: Annotated[bool, typer.Option("--reviewed", help="A person checked the unedited answers too.")] = False,
    keep_unreviewed: Annotated[
        bool, typer.Option("--keep-unreviewed", help="Store unchecked answers too, marked as unreviewed.")
    ] = False,
    restore: RestoreOption = False,
    run: GalleryRunOption = None,
) -> None:
    """Add the images that a person named."""
    flags = {"reviewed": reviewed, "keep_unreviewed": keep_unreviewed, "restore": restore}
    _run_gallery_action("confirm", embeddings, table, query=query, new=new or (), run=run, **flags)


@gallery.command()
def rename(embeddings: GalleryArgument, old: str, new: str) -> None:
    """Rename an individual. If the new name exists, the two are merged."""
    _run_gallery_action("rename", embeddings, old, new)


@gallery.command()
def remove(
    embeddings: GalleryArgument, names: Annotated[list[str], make_argument("NAME...", "Individuals or images.")]
) -> None:
    """Take individuals or images out. Their files stay."""
    _run_gallery_action("remove", embeddings, *names)


@gallery.command()
def relabel(
    embeddings: GalleryArgument,
    image: Annotated[str, make_argument("IMAGE", "Its id or digest, as `gallery list EMB NAME` shows them.")],
    name: Annotated[str, make_argument("NAME")],
    new: Annotated[bool, typer.Option("--new", help="NAME starts a new individual.")] = False,
) -> None:
    """Give one image to another individual."""
    _run_gallery_action("relabel", embeddings, image, name, new)


@gallery.command()
def annotate(
    embeddings: GalleryArgument,
    table: Annotated[str, make_argument("TABLE", "A row an image or an individual, and any other columns.")],
    query: Annotated[str | None, make_option("The embeddings whose ids the table uses.", "EMB")] = None,
) -> None:
    """Store metadata, such as dates, sites and sexes."""
    _run_gallery_action("annotate", embeddings, table, query)


@gallery.command()
def refresh(embeddings: GalleryArgument, run: RunArgument, skip_bad: SkipBadOption = False) -> None:
    """Embed every image again, with another model."""
    _run_gallery_action("refresh", embeddings, run, skip_bad)


@gallery.command()
def undo(
    embeddings: GalleryArgument,
    to: Annotated[
        int | None, make_option("Restore this version, as `gallery history` numbers them.", "VERSION")
    ] = None,
) -> None:
    """Take back the last change."""
    _run_gallery_action("undo", embeddings, to)


@gallery.command("list")
def list_gallery(
    embeddings: GalleryArgument,
    name: Annotated[str | None, make_argument("[NAME]", "List this individual's images.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show the individuals and their counts."""
    _run_gallery_action("list", embeddings, name, as_json=as_json)


@gallery.command()
def history(
    embeddings: GalleryArgument,
    name: Annotated[str | None, make_argument("[NAME]", "Show the labels of this individual or image.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show who changed what, and when."""
    _run_gallery_action("history", embeddings, name, as_json=as_json)


@gallery.command("export")
def export_gallery(
    embeddings: GalleryArgument,
    sightings: Annotated[str | None, make_option("A row an image, as .csv or .xlsx.", "FILE")] = None,
    captures: Annotated[str | None, make_option("Capture histories, as .csv, .xlsx or MARK's .inp.", "FILE")] = None,
    copy: Annotated[str | None, make_option("A self-contained copy of the gallery, with its history.", "DIR")] = None,
    period: Annotated[
        str, make_option("An occasion: year, quarter, month, week, day, or a column.", "PERIOD")
    ] = "year",
    by: Annotated[str | None, make_option("A column that groups the capture histories, such as sex.", "COLUMN")] = None,
    include_unreviewed: Annotated[
        bool, typer.Option("--include-unreviewed", help="Count unreviewed labels as captures.")
    ] = False,
    skip_undated: Annotated[bool, typer.Option("--skip-undated", help="Leave out images with no occasion.")] = False,
) -> None:
    """Write sightings, capture histories or a portable copy."""
    _run_gallery_action("export", embeddings, sightings, captures, copy, period, by, include_unreviewed, skip_undated)


@app.command()
def evaluate(
    embeddings: Annotated[str, make_argument("EMB", "Labelled embeddings: the queries.")],
    gallery: Annotated[str | None, make_option("What they search. By default, one another.", "EMB")] = None,
    group: GroupOption = None,
    time: Annotated[str | None, make_option("A column of dates: later images search earlier ones.", "COLUMN")] = None,
    since: Annotated[str | None, make_option("The queries' first day. By default, the middle one.", "DATE")] = None,
    by: Annotated[
        list[str] | None, make_option("A column to break the scores down by. May be repeated.", "COLUMN")
    ] = None,
    threshold: Annotated[float | None, make_option("For the open-set score, in place of identify's answers.")] = None,
    rerank: Annotated[str, make_option("auto, which matches any local features, or none.", "METHOD")] = "auto",
    as_json: JsonOption = False,
) -> None:
    """Score embeddings by their labels, across encounters."""
    result = tpu_training.evaluate(embeddings, gallery, group, time, since, by or (), threshold, rerank)
    print(json.dumps(result.as_dict()) if as_json else result)


@app.command()
def balance(csv: Annotated[str, make_argument("CSV")], out: OutputFileOption) -> None:
    """Balance the classes of an identification submission."""
    print(tpu_training.balance(csv, out))


@app.command()
def score(
    submission: Annotated[str, make_argument("SUBMISSION")],
    solution: Annotated[str, make_argument("SOLUTION")],
    as_json: JsonOption = False,
) -> None:
    """Score a submission: mAP@100 or MAP@5."""
    result = tpu_training.score(submission, solution)
    print(json.dumps(result.as_dict()) if as_json else result)


@app.command()
def pipeline(
    recipe: Annotated[str, make_argument("RECIPE", "A YAML file, landmark, happywhale or season.")],
    out: OutputDirectoryOption,
    settings: OverridesArgument = None,
    continue_from: ContinueFromOption = None,
) -> None:
    """Run a whole recipe. Finished steps are kept."""
    print(tpu_training.pipeline(recipe, out, continue_from, **_parse_settings(settings, "recipe", "continue_from")))


@app.command()
def report(
    folder: Annotated[
        list[str], make_argument("FOLDER...", "A run, a pipeline or a gallery; or several runs, to compare.")
    ],
    out: Annotated[str | None, make_option("By default, report.html in that directory.", "HTML")] = None,
) -> None:
    """Write one HTML page of curves and matches."""
    print(tpu_training.report(folder, out))


@app.command()
def export(
    run: RunArgument,
    out: OutputDirectoryOption,
    scale: ScaleOption = "1",
    flip: FlipOption = False,
    size: SizeOption = None,
    format: Annotated[list[str] | None, make_option("Also write onnx or litert. May be repeated.", "NAME")] = None,
) -> None:
    """Write a SavedModel and a .keras file."""
    print(tpu_training.export(run, out, _parse_numbers(scale, float, "scale"), flip, _parse_size(size), format or ()))


@app.command()
def doctor() -> None:
    """Show devices, engine, versions and conflicts."""
    diagnosis = tpu_training.doctor()
    print(diagnosis)
    raise typer.Exit(0 if diagnosis.engine else 1)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A finished job must not fail on printing a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    logger.propagate = False  # Some frameworks give the root logger a handler with a format of its own.
    gc.set_threshold(100_000)  # Importing and tracing make millions of objects that all stay.
    try:
        app(_hoist_global_options(sys.argv[1:]), prog_name="tpu-training")
    except Exception as error:
        from_bucket = type(error).__module__.startswith(("gcsfs", "aiohttp", "google.auth"))
        if not from_bucket and not isinstance(error, InputError | OSError | MemoryError):
            raise
        sys.exit(f"Error: {str(error) or type(error).__name__}")
    finally:
        gc.freeze()  # Or Python spends over a second on those objects as it exits.


if __name__ == "__main__":
    main()
