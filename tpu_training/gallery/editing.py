"""The operations that change names and membership: rename, remove, relabel and undo. None of them copies a vector."""

from collections.abc import Iterable

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError, format_list, make_unknown_name_error
from tfrecords_tools.common.labels import is_individual, normalize_label
from tfrecords_tools.common.messages import logger
from tpu_training.formats.gallery.state import GalleryState
from tpu_training.gallery.labels import set_label
from tpu_training.gallery.names import NameIndex, is_placeholder
from tpu_training.gallery.transaction import open_transaction


def rename_individual(directory: storage.PathLike, old: str, new: str) -> str:
    """Merges the two if `new` exists. `old` stays as an alias, so a stale table or directory means `new`."""
    with open_transaction(directory, ["gallery", "rename", old, new]) as transaction:
        state, names = transaction.state, NameIndex(transaction.state)
        old_key, new_key, new = normalize_label(old), normalize_label(new), new.strip()
        if not is_individual(new) or (is_placeholder(new) and new_key not in names.current):
            raise InputError(f"{new!r} is a placeholder, not an individual's name.")
        # An earlier release may have stored a name that is a placeholder now.
        stored_labels = (image.label for image in state.get_live_images().values() if image.label == old)
        if not (old_name := names.current.get(old_key) or next(stored_labels, "")):
            raise _make_unknown_error("individual", old, names, names.current.values())
        if new_key not in names.current and (similar := set(names.find_variants(new)) - {old_name}):
            logger.warning(f"{new!r} is another individual than {min(similar)!r}. To merge them, rename it to that.")
        renamed = {old_name, names.current.get(new_key)}
        for serial, image in state.images.items():
            if image.label in renamed:
                state.update_image(serial, label=new)
        state.add_alias(old, new)
        is_merge = new_key in names.current and new_key != old_key
        _merge_attributes(state, old_key, new_key, is_merge)
        return transaction.commit_changes(f"merged {old} into {new}" if is_merge else f"renamed {old} to {new}")


def remove_entries(directory: storage.PathLike, *entries: str) -> str:
    """Each of `entries` is an individual's name, or an image's id or key. A tombstone keeps it from coming back."""
    if not entries:
        raise InputError("gallery remove: name at least one individual or image.")
    with open_transaction(directory, ["gallery", "remove", *entries]) as transaction:
        state, names = transaction.state, NameIndex(transaction.state)
        serials_by_image, serials_by_name = index_by_id(state), dict[str | None, set[int]]()
        for serial, image in state.get_live_images().items():
            serials_by_name.setdefault(image.label, set()).add(serial)
        removed: set[int] = set()
        for entry in entries:
            name, image_serial = names.current.get(normalize_label(entry)), serials_by_image.get(entry)
            if name and image_serial is not None and image_serial not in serials_by_name[name]:
                raise InputError(f"{entry!r} is both an individual and another's image. Rename the individual first.")
            if name:
                state.removed_names[normalize_label(name)] = name
                removed |= serials_by_name[name]
            elif image_serial is not None:
                removed.add(image_serial)
                _warn_reused_id(state, entry)
            else:
                ids = (image.id for image in state.get_live_images().values())
                raise _make_unknown_error("individual or image", entry, names, [*names.current.values(), *ids])
        for serial in removed:
            state.update_image(serial, is_removed=True)
        owners = sorted({state.images[serial].label for serial in removed})
        owner = (owners[0] or "no individual") if len(owners) == 1 else f"{len(owners):,} individuals"
        return transaction.commit_changes(f"removed {len(removed):,} images of {owner}")


def relabel_image(directory: storage.PathLike, image: str, name: str, new: bool = False) -> str:
    """Gives one image, named by its id or key, a reviewed label. With `new`, `name` may start an individual."""
    with open_transaction(directory, ["gallery", "relabel", image, name, *["--new"] * new]) as transaction:
        state, names = transaction.state, NameIndex(transaction.state)
        serial = index_by_id(state).get(image)
        if serial is None:
            raise make_unknown_name_error("image", image, [each.id for each in state.get_live_images().values()])
        label = names.resolve_name(name)
        if not new and (label is None or names.is_removed(label)):
            raise InputError(f"The gallery has no individual {names.describe_unknown(name)}. Pass --new to create it.")
        if new and label and not names.is_removed(label):
            raise InputError(f"{name!r} is not new: it names {label!r}. Leave out --new, or choose another name.")
        label = names.resolve_label(name, is_marked_new=True)
        state.removed_names.pop(normalize_label(label), None)
        previous = state.images[serial]
        _warn_reused_id(state, image)
        set_label(state, serial, label)
        return transaction.commit_changes(f"relabelled {previous.id} from {previous.label or 'no name'} to {label}")


def undo_change(directory: storage.PathLike, to: int | None = None) -> str:
    """Takes back the latest change that is in effect or, with `to`, restores that version as a new change."""
    with open_transaction(directory, ["gallery", "undo", *(["--to", to] if to is not None else [])]) as transaction:
        history = transaction.history
        if to is not None:
            if to not in range(1, history.version + 1):
                raise InputError(f"--to must be a version from 1 to {history.version:,}, not {to!r}.")
            transaction.state = history.replay_entries(to)
            return transaction.commit_changes(f"restored version {to}")
        if not (versions := history.list_undoable_versions()):
            raise InputError(f"{transaction.directory} has no change to undo.")
        transaction.state = history.replay_entries(versions[-1] - 1)
        return transaction.commit_changes(f"undid: {history.entries[versions[-1] - 1].summary}", undoes=versions[-1])


def index_by_id(state: GalleryState) -> dict[str, int]:
    """Returns each live image's serial number, under its id and under its key."""
    images = state.get_live_images().items()
    return {image.key: serial for serial, image in images} | {image.id: serial for serial, image in images}


def _warn_reused_id(state: GalleryState, image_id: str) -> None:
    if others := [
        f"{each.id} ({each.label})" for each in state.get_live_images().values() if each.source_id == image_id
    ]:
        logger.warning(f"Later images had the file name {image_id} too. They are unchanged:{format_list(others, 5)}")


def _merge_attributes(state: GalleryState, old_key: str, new_key: str, is_merge: bool) -> None:
    moved = state.attributes.pop(old_key, {})
    existing = state.attributes.pop(new_key, {})  # Without a merge, these are a removed individual's.
    kept = existing if is_merge else {}
    for column in moved.keys() & kept.keys():
        if moved[column] != kept[column]:
            logger.warning(
                f"{old_key} has {column}={moved[column]}, but {new_key} has {column}={kept[column]}, which is kept."
            )
    if moved or kept:
        state.attributes[new_key] = moved | kept


def _make_unknown_error(kind: str, name: str, names: NameIndex, choices: Iterable[str]) -> InputError:
    if target := names.resolve_name(name):
        return InputError(f"{name!r} has been {'removed' if names.is_removed(target) else f'renamed to {target!r}'}.")
    return make_unknown_name_error(kind, name, choices)
