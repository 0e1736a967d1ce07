"""One version of a gallery, and the difference between two versions."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tfrecords_tools.common import storage
from tfrecords_tools.common.labels import collect_individuals, normalize_label
from tpu_training.formats.manifests import VectorSettings

LABEL_FIELD = "label"
Diff = dict[str, Any]
"""JSON. `inserted`, `updated` and `deleted` concern images; every other key names a field of the state."""
_TABLE_NAMES = ("aliases", "removed_names", "attributes")


class GalleryImage(NamedTuple):
    """Immutable, so that versions share the images in which they do not differ."""

    id: str
    key: str
    """See `tfrecords_tools.image_keys`."""
    label: str
    segment: str
    row: int
    """The image's row in the segment's arrays."""
    is_reviewed: bool = True
    is_removed: bool = False
    """A tombstone: the image stays on record, so that no repeated command restores it."""
    copy: str = ""
    """The file name of the gallery's own copy of the crop. Empty if the original could not be read."""
    path: str = ""
    """Where the original was last seen."""
    box: list[float] | None = None
    """Left, top, right and bottom, as given: in pixels or in fractions."""
    source_id: str = ""
    """The id that the image arrived with, if that was taken."""
    source_label: str = ""
    """The label that a directory or table last stated. It shows whether the source has been corrected."""
    split: str = ""
    """Whether the gallery's model trained on the image or held it out."""
    columns: Mapping[str, str] = {}
    superseded: Mapping[str, Sequence[str]] = {}
    """By column, or under `LABEL_FIELD`: values that were corrected, and that a stale table must not restore."""


@dataclass
class GalleryState:
    images: dict[int, GalleryImage] = field(default_factory=dict)
    """By serial number, which gives their order. Tombstones are included."""
    settings: VectorSettings | None = None
    """None until the first images are added. It is replaced, never changed in place."""
    aliases: dict[str, str] = field(default_factory=dict)
    """From the `normalize_label` of a former name to the individual's current name."""
    removed_names: dict[str, str] = field(default_factory=dict)
    """The removed individuals, by `normalize_label`."""
    attributes: dict[str, dict[str, str]] = field(default_factory=dict)
    """By `normalize_label`: columns that hold for all of an individual's images, such as its sex."""

    def copy_state(self) -> "GalleryState":
        tables: dict[str, Any] = {name: dict(getattr(self, name)) for name in ("images", *_TABLE_NAMES)}
        return replace(self, **tables)

    @property
    def has_local(self) -> bool:
        return bool(self.settings and self.settings.local)

    def get_live_images(self) -> dict[int, GalleryImage]:
        return {serial: image for serial, image in sorted(self.images.items()) if not image.is_removed}

    def count_individuals(self) -> int:
        return len(collect_individuals(image.label for image in self.images.values() if not image.is_removed))

    def get_columns(self, image: GalleryImage) -> Mapping[str, str]:
        """Returns the image's metadata, completed by its individual's."""
        if not self.attributes:
            return image.columns
        return {**self.attributes.get(normalize_label(image.label), {}), **image.columns}

    def add_alias(self, old_name: str, new_name: str) -> None:
        """Makes `old_name`, and every alias of it, mean `new_name`, which stops being an alias or a removed name."""
        old_key, new_key = normalize_label(old_name), normalize_label(new_name)
        if self.removed_names.pop(new_key, None):  # The removed individual's aliases must not pass to this one.
            for key in [key for key, target in self.aliases.items() if normalize_label(target) == new_key]:
                self.removed_names[key] = key
                del self.aliases[key]
        self.aliases = {
            key: new_name if normalize_label(name) == old_key else name for key, name in self.aliases.items()
        }
        self.aliases[old_key] = new_name
        self.aliases.pop(new_key, None)

    def update_image(self, serial: int, **fields: Any) -> None:
        self.images[serial] = self.images[serial]._replace(**fields)

    def apply_diff(self, diff: Diff) -> None:
        for serial in diff.get("deleted", ()):
            del self.images[serial]
        for serial, fields in diff.get("inserted", ()):
            self.images[serial] = GalleryImage(**fields)
        for serials, fields in diff.get("updated", ()):
            for serial in serials:
                self.update_image(serial, **fields)
        if "settings" in diff:
            self.settings = VectorSettings.from_dict(diff["settings"])
        for name in _TABLE_NAMES:
            table = getattr(self, name)
            for key, value in diff.get(name, {}).items():
                if value is None:
                    del table[key]
                else:
                    table[key] = value


def compute_labels_checksum(ids_and_labels: Iterable[tuple[str, str]]) -> str:
    """Identifies a gallery's version by its named images, so that embeddings derived from it give the same value."""
    lines = "".join(f"{image_id}\t{label}\n" for image_id, label in ids_and_labels if label)
    return "v" + storage.compute_digest(lines.encode())[:12]  # The letter keeps a spreadsheet from reading a number.


def compute_diff(before: GalleryState, after: GalleryState) -> Diff:
    """Returns what `before.apply_diff` needs to equal `after`. It is empty if they are equal."""
    inserted = []
    serials_by_update: dict[str, list[int]] = {}  # A rename then costs a few bytes an image.
    for serial, image in after.images.items():
        previous = before.images.get(serial)
        if previous is None:
            fields = _get_changed_fields(GalleryImage._field_defaults, image)
            # The log states for every label whether it was reviewed.
            inserted.append([serial, {"is_reviewed": image.is_reviewed, **fields}])
        elif previous is not image and (fields := _get_changed_fields(previous._asdict(), image)):
            serials_by_update.setdefault(json.dumps(fields), []).append(serial)
    diff = {
        "deleted": sorted(before.images.keys() - after.images.keys()),
        "settings": after.settings.to_dict() if after.settings and after.settings != before.settings else None,
        "inserted": inserted,
        "updated": [[serials, json.loads(fields)] for fields, serials in serials_by_update.items()],
        **{name: _compute_table_diff(getattr(before, name), getattr(after, name)) for name in _TABLE_NAMES},
    }
    return {name: changes for name, changes in diff.items() if changes}


def list_changed_serials(diff: Diff) -> list[int]:
    """Returns the serial numbers of the images that `diff` inserts or updates."""
    updated = (serial for serials, _ in diff.get("updated", ()) for serial in serials)
    return [*(serial for serial, _ in diff.get("inserted", ())), *updated]


def _get_changed_fields(previous: Mapping[str, Any], image: GalleryImage) -> dict[str, Any]:
    return {name: value for name, value in image._asdict().items() if name not in previous or previous[name] != value}


def _compute_table_diff(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """None marks a deleted key, so a table never holds None."""
    return {key: after.get(key) for key in {**before, **after} if before.get(key) != after.get(key)}
