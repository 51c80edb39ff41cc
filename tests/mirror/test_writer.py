"""The mirror's decisions, and its writer with a fault at each of its requests."""

import itertools
import shutil
from pathlib import Path

import pytest

import busrun
from busrun.checkpoint.files import read_checkpoint
from busrun.checkpoint.manifest import check_files, digest, entries_in, read_manifest
from busrun.files import mirror_url
from busrun.mirror import directory as local
from busrun.mirror.bucket import Bucket
from busrun.mirror.index import Contents, File, Home, Index, plan_start
from busrun.mirror.messages import without_secrets
from busrun.mirror.writer import NotOurs, Writer

HERE, THERE, OTHER = (Home(run=run, directory=place) for run, place in (("a", "x"), ("a", "y"), ("b", "z")))


def index_of(home, *serials):
    files = {f"{each:06d}-step-0/manifest.json": File(size=1) for each in serials}
    return Index(home=home, writer="w", contents=Contents(files=files))


@pytest.mark.parametrize(
    ("index", "home", "serial", "plan"),
    [
        (None, None, 0, "keep"),
        (None, HERE, 5, "keep"),
        (index_of(HERE, 4), None, 0, "fetch"),
        (index_of(HERE, 4), HERE, 0, "fetch"),
        (index_of(HERE, 4), HERE, 5, "keep"),
        (index_of(HERE, 9), HERE, 5, "fetch"),
        (index_of(THERE, 4), HERE, 5, "fetch"),
        (index_of(THERE), HERE, 5, "keep"),
        (index_of(OTHER, 4), HERE, 5, "refuse"),
        (index_of(OTHER, 4), None, 5, "refuse"),
        (index_of(OTHER), HERE, 5, "keep"),
    ],
)
def test_what_a_start_does(index, home, serial, plan):
    assert plan_start(index, home, serial, starts_over=False) == plan
    assert plan_start(index, home, serial, starts_over=True) == "keep"


def train_to(steps):
    with busrun.attach(state={}, checkpoint_dir="saved", checkpoint_every=1, keep=2, resume="always") as run:
        for _ in run.batches(range(100), until_step=steps):
            pass
    return Path("saved").absolute()


class Failing:
    """It fails at one request, before or after that has had its effect."""

    def __init__(self, bucket):
        self.bucket, self.count, self.fails_at = bucket, itertools.count(), None

    def __getattr__(self, name):
        def request(*arguments):
            number = next(self.count)
            result = None if self.fails_at == 2 * number else getattr(self.bucket, name)(*arguments)
            if self.fails_at in (2 * number, 2 * number + 1):
                raise ConnectionError
            return result

        return request


def test_whatever_request_fails_the_mirror_lists_whole_checkpoints_and_the_next_try_mends_it(tmp_path):
    directory, bucket = train_to(1), Bucket(f"file://{tmp_path}/mirror", "trainer")
    writer = Writer(failing := Failing(bucket), starts_over=False)
    writer.claim(directory)
    for fails_at in itertools.count():
        train_to(2 + fails_at)
        failing.count, failing.fails_at = itertools.count(), fails_at
        try:
            while not writer.update(directory, HERE, lambda _: None):
                pass
        except ConnectionError:
            failing.fails_at = None
        home = tmp_path / "mirror" / "trainer" / HERE.run
        assert all(read_checkpoint(home / each) for each in bucket.read_index()[1].contents.checkpoints())
        assert all(read_checkpoint(each.parent) for each in home.glob("*/manifest.json"))
        if failing.fails_at is not None:
            break
        while not writer.update(directory, HERE, lambda _: None):
            pass
        assert [each.path.name for each in entries_in(home)] == [each.path.name for each in entries_in(directory)]
    assert fails_at > 20


def test_a_writer_that_was_taken_for_dead_writes_no_more(tmp_path):
    directory, bucket = train_to(1), Bucket(f"file://{tmp_path}/mirror", "trainer")
    first, second = Writer(bucket, starts_over=False), Writer(bucket, starts_over=False)
    first.claim(directory)
    first.update(directory, HERE, lambda _: None)
    first.release()
    (empty := tmp_path / "empty").mkdir()
    assert second.claim(empty) == "fetch" and second.index.serial == local.last_serial(directory)
    before = bucket.sizes("")
    with pytest.raises(NotOurs):
        first.update(train_to(2), HERE, lambda _: None)
    assert bucket.sizes("") == before


def test_pins_go_with_the_head_and_outlive_the_directory_and_strangers_files_stay_behind(tmp_path):
    directory, writer = train_to(3), Writer(Bucket(f"file://{tmp_path}/mirror", "trainer"), starts_over=False)
    (pinned := entries_in(directory)[0].path).joinpath("pin-gold").touch()
    (best := directory / "bests" / "step-1").mkdir(parents=True)
    for name in ("score.json", "score (copy).json"):
        (best / name).write_text("{}")
    writer.claim(directory)
    assert writer.update(directory, HERE, lambda _: None) and writer.index.contents.pinned() == {pinned.name}
    newer = train_to(6)
    for each in (pinned, best):
        shutil.rmtree(each)
    writer.has_lost_directory = True
    while not writer.update(newer, HERE, lambda _: None):
        pass
    assert {f"{pinned.name}/state.pt", "bests/step-1/score.json"} < writer.index.contents.files.keys()


@pytest.mark.parametrize("name", ["best model.ckpt", "epoch:1,loss(0.5)[a].ckpt"])
def test_a_frameworks_file_goes_along_whatever_its_job_has_called_it(tmp_path, name):
    directory, writer = train_to(1), Writer(Bucket(f"file://{tmp_path}/mirror", "trainer"), starts_over=False)
    head = entries_in(directory)[-1].path
    (head / "framework-best").mkdir()
    (head / (part := f"framework-best/{name}")).write_text("weights")
    manifest = read_manifest(head).replace(parts={part: digest(head / part)})
    (head / "manifest.json").write_bytes(manifest.encode())
    writer.claim(directory)
    writer.update(directory, HERE, lambda _: None)
    (empty := tmp_path / "empty").mkdir()
    writer.fetch(empty)
    assert check_files(empty / local.DOWNLOAD / head.name) == manifest


def test_a_url_as_people_type_it(tmp_path):
    assert mirror_url(" s3://bucket/run/ ") == "s3://bucket/run" and mirror_url("") is None
    assert (
        mirror_url("copy")
        == mirror_url("file://copy")
        == mirror_url(f"file://{tmp_path}/copy/")
        == f"file://{tmp_path}/copy"
    )
    with pytest.raises(busrun.BusrunError, match="lacks a slash"):
        mirror_url("s3:/bucket")
    url = "sftp://me:sec/ret@host/runs?signature=x"
    assert without_secrets(f"cannot open {url}", url) == "cannot open sftp://host/runs"
