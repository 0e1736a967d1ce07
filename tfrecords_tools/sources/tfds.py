"""`tfds:NAME[@SPLIT]` sources, through tensorflow-datasets."""

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.images.signatures import compute_image_digest
from tfrecords_tools.sources.items import ImageSource, SourceItem

TFDS_PREFIX = "tfds:"


def unpack_dataset(source: str, directory: str, label_feature: str | None = None) -> ImageSource:
    """Writes a split's encoded images to a local directory, so that they are stored like any files."""
    try:
        import tensorflow_datasets as tfds
    except ImportError:
        raise InputError(f"{source} needs tensorflow-datasets: install tpu-training with its [tfds] extra.") from None
    name, _, split = source.removeprefix(TFDS_PREFIX).partition("@")
    try:
        builder = tfds.builder(name)
    except tfds.core.DatasetNotFoundError:
        raise InputError(f"{source}: tensorflow-datasets has no such data set.") from None
    features = builder.info.features
    if "image" not in features or (label_feature and label_feature not in features):
        raise InputError(f"{source}: needs {label_feature or 'image'!r}, but has {', '.join(features.keys())}.")
    label_feature = label_feature or ("label" if "label" in features else None)
    builder.download_and_prepare()
    try:
        dataset = builder.as_dataset(
            split or "train",
            decoders={"image": tfds.decode.SkipDecoding()},
            read_config=tfds.ReadConfig(add_tfds_id=True, try_autocache=False),
        )
    except ValueError as error:
        raise InputError(f"{source}: {error}") from None
    items = []
    for example in tfds.as_numpy(dataset):
        id_, label = example["tfds_id"].decode(), ""
        if label_feature:
            value = example[label_feature]
            if isinstance(features[label_feature], tfds.features.ClassLabel):
                label = features[label_feature].int2str(value) if value >= 0 else ""
            else:
                label = value.decode() if isinstance(value, bytes) else str(value)
        with open(storage.join_path(directory, id_), "wb") as file:
            file.write(example["image"])
        items.append(SourceItem(id_, label, file.name, compute_image_digest(example["image"])))
    return ImageSource(source, items)
