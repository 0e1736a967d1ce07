"""Random sequences of gallery operations, file replacements, stale sheets, kills and rival writers.

The expected state is plain dictionaries. An image is a number, from which its pixels are drawn.
"""

import copy
import functools
import os
import shutil
import tempfile
import uuid
from pathlib import Path

import hypothesis
import numpy as np
import pandas as pd
import pytest
from bucket_emulator import serve_bucket
from gallery_helpers import read_rows, update_sheet
from helpers import encode_image, make_image
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import tpu_training
from tfrecords_tools.common import storage
from tfrecords_tools.images.signatures import compute_image_digest
from tpu_training import Embeddings, InputError, gallery
from tpu_training.formats.gallery.log import GalleryLog

NAMES = st.sampled_from("ABCD")
CHOICES = st.integers(0, 99)
INTERRUPTIONS = st.sampled_from([None, None, None, "rival"]) | st.integers(0, 12)
"""Nothing, another writer just before the commit, or a kill after so many writes."""


class Killed(BaseException):
    pass


@functools.cache
def draw_image(number):
    return encode_image(make_image(number, number))


def get_key(number):
    return f"sha256:{compute_image_digest(draw_image(number))}"


class GalleryMachine(RuleBasedStateMachine):
    def __init__(self, run, is_remote):
        super().__init__()
        self.run, self.root = run, Path(tempfile.mkdtemp())
        self.directory = f"gs://test/{uuid.uuid4().hex}" if is_remote else str(self.root / "gallery")
        self.embedder, self.image_count, self.fresh_name_count = tpu_training.Gallery(run), 0, 0
        self.get_vector = functools.cache(lambda number: self.embedder.embed(draw_image(number)))
        self.files, self.card, self.season, self.sheets = {}, [], [], []
        self.model = {"images": {}, "aliases": {}, "removed_names": set()}
        self.undo_stack = []

    def teardown(self):
        shutil.rmtree(self.root)

    def write_image(self, path):
        self.image_count += 1
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(draw_image(self.image_count))
        return self.image_count

    def get_live_labels(self, model=None):
        images = (model or self.model)["images"]
        return {number: image["label"] for number, image in images.items() if not image["is_removed"]}

    def choose_image(self, choice):
        numbers = sorted(self.get_live_labels())
        return numbers[choice % len(numbers)]

    def resolve_name(self, name):
        return name if name in self.get_live_labels().values() else self.model["aliases"].get(name, name)

    def is_removed_name(self, name):
        return name in self.model["removed_names"] and name not in self.get_live_labels().values()

    def apply_change(self, operation, expected, interruption, is_undo=False):
        """Runs `operation`, and moves the model to `expected` if the log has grown by its entry."""
        version, commit, rivals = GalleryLog.read(self.directory).version, GalleryLog.commit_entries, []

        def commit_after_rival(log, entries):
            patch.undo()
            number = min(self.get_live_labels())
            table = pd.DataFrame({"digest": [get_key(number)], "site": [uuid.uuid4().hex]})
            if storage.is_remote(self.directory):
                gallery("annotate", self.directory, table)
                rivals.append((number, table["site"][0]))
            else:
                with pytest.raises(InputError, match="another job is writing"):
                    gallery("annotate", self.directory, table)
            commit(log, entries)

        def make_killing_write(function, write_numbers):
            def write(path, *arguments):
                if os.fspath(path).startswith(self.directory) and next(write_numbers, None) is None:
                    raise Killed
                return function(path, *arguments)

            return write

        with pytest.MonkeyPatch.context() as patch:
            if interruption == "rival" and self.get_live_labels():
                patch.setattr(GalleryLog, "commit_entries", commit_after_rival)
            elif isinstance(interruption, int):
                write_numbers = iter(range(interruption))
                for name in ("write_atomically", "create_file", "remove_file"):
                    patch.setattr(storage, name, make_killing_write(getattr(storage, name), write_numbers))
            try:
                operation()
                was_killed = False
            except Killed:
                was_killed = True
            except InputError as error:
                assert rivals and "another job changed" in str(error)
                self.undo_stack.append(copy.deepcopy(self.model))
                self.model["images"][rivals[0][0]]["site"] = rivals[0][1]
                return
        assert not rivals
        entry_count = GalleryLog.read(self.directory).version - version
        assert entry_count in (0, 1) and (entry_count or was_killed or expected == self.model)
        if entry_count:
            self.undo_stack = self.undo_stack[:-1] if is_undo else [*self.undo_stack, self.model]
            self.model = expected
        if not was_killed:
            self.check_exported_files()

    def check_exported_files(self):
        if self.get_live_labels():
            embeddings, rows = Embeddings.open(self.directory), read_rows(f"{self.directory}/items.csv")
            assert [(row["id"], row["label"]) for row in rows] == list(
                zip(embeddings.ids, embeddings.labels, strict=True)
            )
            assert storage.read_bytes(f"{self.directory}/vectors.npy").endswith(embeddings.vectors.tobytes())

    @staticmethod
    def make_record(label, stated_label, has_copy=True):
        return {
            "label": label,
            "stated": stated_label,
            "former": set(),
            "is_removed": False,
            "has_copy": has_copy,
            "site": "",
        }

    @initialize()
    def create_gallery(self):
        for name in "AB":
            self.files[name, 0] = number = self.write_image(self.root / "images" / name / "0.jpg")
            self.model["images"][number] = self.make_record(name, name)
        gallery("add", self.directory, self.root / "images", run=self.run)
        self.opened = tpu_training.Gallery(self.run, self.directory)

    @rule(name=NAMES, slot=st.integers(0, 1), interruption=INTERRUPTIONS, restore=st.booleans())
    def replace_file_and_add(self, name, slot, interruption, restore):
        self.files[name, slot] = self.write_image(self.root / "images" / name / f"{slot}.jpg")
        expected = copy.deepcopy(self.model)
        for (stated_label, _), number in self.files.items():
            label, record = self.resolve_name(stated_label), self.model["images"].get(number)
            if (restore and (not record or record["is_removed"])) or (not record and not self.is_removed_name(label)):
                expected["images"][number] = self.make_record(label, stated_label) | {
                    "site": record["site"] if record else ""
                }
                expected["removed_names"].discard(label)
        self.apply_change(
            lambda: gallery("add", self.directory, self.root / "images", restore=restore), expected, interruption
        )

    @rule(name=NAMES, interruption=INTERRUPTIONS)
    def add_and_save(self, name, interruption):
        self.image_count += 1
        label, expected, opened = (
            self.resolve_name(name),
            copy.deepcopy(self.model),
            tpu_training.Gallery(self.run, self.directory),
        )
        if self.is_removed_name(label):
            with pytest.raises(InputError, match="was removed"):
                opened.add(draw_image(self.image_count), name)
            return
        opened.add(draw_image(self.image_count), name)
        expected["images"][self.image_count] = self.make_record(label, "")
        self.apply_change(lambda: opened.save(self.directory), expected, interruption)

    @precondition(get_live_labels)
    @rule(choice=CHOICES, target_choice=st.none() | CHOICES, interruption=INTERRUPTIONS)
    def rename_or_merge(self, choice, target_choice, interruption):
        self.fresh_name_count += 1
        labels, expected = self.get_live_labels(), copy.deepcopy(self.model)
        old = labels[self.choose_image(choice)]
        new = f"N{self.fresh_name_count}" if target_choice is None else labels[self.choose_image(target_choice)]
        for image in expected["images"].values():
            image["label"] = new if image["label"] == old else image["label"]
        if old != new:
            expected["aliases"] = {
                alias: new if name == old else name for alias, name in expected["aliases"].items()
            } | {old: new}
        self.apply_change(lambda: gallery("rename", self.directory, old, new), expected, interruption)

    @precondition(get_live_labels)
    @rule(choice=CHOICES, is_individual=st.booleans(), interruption=INTERRUPTIONS)
    def remove_entry(self, choice, is_individual, interruption):
        number, labels, expected = self.choose_image(choice), self.get_live_labels(), copy.deepcopy(self.model)
        for other, label in labels.items():
            expected["images"][other]["is_removed"] = other == number or (is_individual and label == labels[number])
        expected["removed_names"] |= {labels[number]} if is_individual else set()
        entry = labels[number] if is_individual else get_key(number)
        self.apply_change(lambda: gallery("remove", self.directory, entry), expected, interruption)

    @precondition(get_live_labels)
    @rule(choice=CHOICES, target_choice=CHOICES, interruption=INTERRUPTIONS)
    def relabel_image(self, choice, target_choice, interruption):
        number, expected = self.choose_image(choice), copy.deepcopy(self.model)
        record, label = expected["images"][number], self.get_live_labels()[self.choose_image(target_choice)]
        record.update(label=label, former=record["former"] | ({record["label"]} - {label}))
        self.apply_change(lambda: gallery("relabel", self.directory, get_key(number), label), expected, interruption)

    @precondition(get_live_labels)
    @rule(choice=CHOICES, site=st.sampled_from(["Bay", "Cove"]), interruption=INTERRUPTIONS)
    def annotate_image(self, choice, site, interruption):
        number, expected = self.choose_image(choice), copy.deepcopy(self.model)
        expected["images"][number]["site"], table = site, pd.DataFrame({"digest": [get_key(number)], "site": [site]})
        self.apply_change(lambda: gallery("annotate", self.directory, table), expected, interruption)

    @precondition(get_live_labels)
    @rule(interruption=INTERRUPTIONS)
    def refresh_vectors(self, interruption):
        if all(self.model["images"][number]["has_copy"] for number in self.get_live_labels()):
            self.apply_change(
                lambda: gallery("refresh", self.directory, self.run), copy.deepcopy(self.model), interruption
            )
        else:
            with pytest.raises(InputError, match="missing or have changed"):
                gallery("refresh", self.directory, self.run)

    @rule(interruption=INTERRUPTIONS)
    def undo_change(self, interruption):
        if self.undo_stack:
            self.apply_change(lambda: gallery("undo", self.directory), self.undo_stack[-1], interruption, is_undo=True)
        else:
            with pytest.raises(InputError, match="no change to undo"):
                gallery("undo", self.directory)

    @rule(is_embedded=st.booleans())
    def replace_card_images(self, is_embedded):
        self.card = [self.write_image(self.root / "card" / f"IMG_{slot}.jpg") for slot in range(2)]
        if is_embedded:
            tpu_training.embed(self.run, self.root / "card", out=self.root / "season", local=True)
            self.season = self.card

    @precondition(get_live_labels)
    @rule(choices=st.tuples(CHOICES, CHOICES), is_new_season=st.booleans())
    def write_reviewed_sheet(self, choices, is_new_season):
        if is_new_season or not self.season:
            self.replace_card_images(is_embedded=True)
        path = self.root / f"{len(self.sheets)}.csv"
        tpu_training.identify(self.root / "season", self.directory, sheet=path, threshold=0, rerank="none")
        answers = [self.get_live_labels()[self.choose_image(choice)] for choice in choices]
        # The check on names that have changed hands has a test of its own.
        update_sheet(path, answer=answers, reviewed="xx", gallery_version=["", ""])
        self.sheets.append((path, dict(zip(self.season, answers, strict=True))))

    @precondition(lambda self: self.sheets)
    @rule(age=st.sampled_from([1, 1, 2, 3]), interruption=INTERRUPTIONS)
    def confirm_sheet(self, age, interruption):
        (path, answers), expected = self.sheets[-min(age, len(self.sheets))], copy.deepcopy(self.model)
        live_names = set(self.get_live_labels().values())
        known_names, error = live_names | self.model["aliases"].keys() | self.model["removed_names"], None
        for number, answer in answers.items():
            record, label = expected["images"].get(number), self.resolve_name(answer)
            is_stale = record and (answer == record["stated"] or label in map(self.resolve_name, record["former"]))
            if not record and number not in self.season:
                error = "another image now"
            elif record and (record["is_removed"] or is_stale or label == record["label"]):
                continue
            elif answer not in known_names and live_names:
                error = error or "is not in the gallery"
            elif not record and not self.is_removed_name(label):
                expected["images"][number] = self.make_record(label, answer, has_copy=number in self.card)
            elif not self.is_removed_name(label):
                record.update(label=label, stated=answer, former=record["former"] | {record["label"]})
        if error:
            with pytest.raises(InputError, match=error):
                gallery("confirm", self.directory, path)
        else:
            self.apply_change(lambda: gallery("confirm", self.directory, path), expected, interruption)

    @precondition(get_live_labels)
    @rule()
    def export_copy(self):
        target = self.root / uuid.uuid4().hex
        gallery("export", self.directory, copy=target, sightings=f"{target}.csv")
        self.check_embeddings(Embeddings.open(target))
        sightings = {row["digest"]: row["individual"] for row in read_rows(f"{target}.csv")}
        assert sightings == {get_key(number): label for number, label in self.get_live_labels().items()}

    def check_embeddings(self, embeddings):
        numbers_by_key = {get_key(number): number for number in self.get_live_labels()}
        assert sorted(embeddings.get_keys()) == sorted(numbers_by_key) and len(set(embeddings.ids)) == len(embeddings)
        for row, number in enumerate(map(numbers_by_key.get, embeddings.get_keys())):
            record = self.model["images"][number]
            assert (embeddings.labels[row], embeddings.columns.get("site", [""] * 99)[row]) == (
                record["label"],
                record["site"],
            )
            np.testing.assert_allclose(embeddings.vectors[row], self.get_vector(number), atol=1e-5)
            assert not record["has_copy"] or storage.read_bytes(embeddings.files["path"][row].decode()) == draw_image(
                number
            )

    @invariant()
    def check_gallery(self):
        labels = self.get_live_labels()
        if labels:
            self.check_embeddings(Embeddings.open(self.directory))
        counts = {row["individual"]: row["images"] for row in gallery("list", self.directory).rows}
        assert counts == {label: list(labels.values()).count(label) for label in labels.values()}
        assert sorted(match.label for match in self.opened.look_up(draw_image(1), k=999)) == sorted(labels.values())


def run_machine(run, is_remote, example_count):
    settings = hypothesis.settings(
        max_examples=int(os.environ.get("GALLERY_SEQUENCES", example_count)),
        stateful_step_count=25,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    run_state_machine_as_test(lambda: GalleryMachine(run, is_remote), settings=settings)


@pytest.mark.slow
def test_a_local_gallery_equals_the_model(run):
    run_machine(run, False, 8)


@pytest.mark.slow
def test_a_gallery_in_a_bucket_equals_the_model(run):
    with serve_bucket():
        run_machine(run, True, 4)
