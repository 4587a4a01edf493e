import errno
import json
import os
import random
import shutil
from unittest.mock import Mock

import pytest

from tests.files.helpers import PREFIX, Folder, assert_migrated, copies, crc64_twin, noise, references, sample_tree
from torch_dedup.errors import LogError, SetupError
from torch_dedup.files import duplicates, migrate, migration, restore, scan, verify
from torch_dedup.files.election import Election
from torch_dedup.files.entry import FileError


@pytest.mark.parametrize("to", ["local", "s3"])
def test_a_migration_copies_each_content_once_and_restores_the_tree(place, store, to, catalog):
    files = sample_tree()
    source, destination, target = place(store).put(files), place(to), place(store)
    plan = migrate(source.url, destination.url, catalog=catalog, dry_run=True)
    assert destination.everything() == {}
    report = migrate(source.url, destination.url, catalog=catalog)
    assert (report[:3], report.copied, list(report.skipped)) == ((12, 7, 5), 7, [])
    assert (plan.copied, plan.bytes_copied) == (7, report.bytes - report.bytes_saved)
    assert_migrated(files, source, destination)
    assert copies(destination).items() <= files.items()
    assert source.everything() == files
    assert len(list(duplicates(f"{source.url}/a/big.bin", catalog=catalog))) == 3

    before = destination.everything()
    again = migrate(source.url, destination.url, catalog=catalog)
    assert (again.copied, again.bytes_read, destination.everything()) == (0, 0, before)

    checked = verify(destination.url, source=source.url)
    assert (checked.files, checked.copies, list(checked.problems)) == (12, 7, [])
    restored = restore(destination.url, target.url)
    assert (restored.files, list(restored.skipped), target.everything()) == (12, [], files)


def test_a_crafted_crc_collision_loses_no_file_within_or_between_runs(place, store):
    data, destination = noise(PREFIX + 50), place(store)
    twins = [data, crc64_twin(data), crc64_twin(data[:-1]) + data[-1:]]
    for files in ({"a": twins[0], "b": twins[1]}, {"c": twins[2]}):
        source = place(store).put(files, ChecksumAlgorithm="CRC64NVME", ServerSideEncryption="aws:kms")
        migrate(source.url, destination.url)
    assert sorted(references(destination).values()) == sorted(copies(destination).values()) == sorted(twins)


def test_sources_with_the_same_names_share_one_destination(place, store, catalog):
    one = place(store).put({"x": b"mine", "y": b"shared"})
    other, destination = place().put({"x": b"your", "z": b"shared"}), place(store)
    migrate(one.url, destination.url, catalog=catalog)
    assert migrate(other.url, destination.url, catalog=catalog, dry_run=True).copied == 1
    assert migrate(other.url, destination.url, catalog=catalog).copied == 1
    assert sorted(copies(destination).values()) == [b"mine", b"shared", b"your"]
    target = place()
    restore(destination.url, target.url)
    names = (one.path.name, other.path.name) if store == "local" else (f"s3/{one.url[5:]}", other.url[1:])
    assert [Folder(target.path / name).everything() for name in names] == [one.everything(), other.everything()]


def test_other_files_at_the_destination_are_never_overwritten(place, store):
    files = {"same": b"equal", "clash": b"ours", "dir/x": b"below", "file": b"above"}
    theirs = {"same": b"equal", "clash": b"them", "dir": b"in the way", "file/x": b"in the way too"}
    source, destination = place().put(files), place(store).put(theirs)
    assert migrate(source.url, destination.url).copied == 3
    assert theirs.items() <= destination.everything().items()
    assert references(destination) == {f"{source.url}/{name}": data for name, data in files.items()}


def test_links_at_the_destination_are_neither_followed_nor_taken_for_copies(place):
    files = {"a/x": b"one", "b/y": b"three", "soft": b"four", "hard": b"eleven"}
    source, destination, outside = place().put(files), place().put({"other": b""}), place().put({"other": b""})
    os.symlink(source.path / "a", destination.path / "a")
    os.symlink(outside.path, destination.path / "b")
    os.symlink(source.path / "soft", destination.path / "soft")
    os.link(source.path / "hard", destination.path / "hard")
    assert migrate(source.url, destination.url).copied == 4
    source.put(dict.fromkeys(files, b"overwritten"))
    assert not list(verify(destination.url).problems)
    assert outside.everything() == {"other": b""}


def test_a_destination_that_overlaps_the_source_is_refused(place, tmp_path):
    source = place().put({"a/x": b"x"})
    os.symlink(source.path, tmp_path / "alias")
    for destination in (source.url, source.path / "inside", tmp_path, tmp_path / "alias" / "inside"):
        with pytest.raises(SetupError, match="overlaps"):
            migrate(source.url, destination)
    with pytest.raises(SetupError, match="overlaps"):
        restore(source.url, source.path / "inside")
    assert os.listdir(source.path) == ["a"]


def test_a_later_run_keeps_the_references_of_files_that_have_left_the_source(place):
    source, destination, target = place().put({"a": b"same", "b": b"same", "c": b"old"}), place(), place()
    migrate(source.url, destination.url)
    source.delete("b")
    source.put({"a": b"edit", "c": b"new", "d": b"same"})
    assert [reason[:11] for _, reason in verify(destination.url, source=source.url).problems] == [
        "has changed",
        "has changed",
        "is not in t",
    ]
    assert migrate(source.url, destination.url).copied == 2
    restore(destination.url, target.url)
    assert target.everything() == {"a": b"edit", "b": b"same", "c": b"new", "d": b"same"}


@pytest.mark.parametrize("damage", ["deleted", "altered"])
def test_verify_and_restore_name_a_damaged_copy_and_a_rerun_mends_it(place, store, damage):
    files = {"a": b"same", "b": b"same", "c": b"fine!"}
    source, destination, target = place().put(files), place(store), place(store)
    migrate(source.url, destination.url)
    destination.delete("a") if damage == "deleted" else destination.put({"a": b"SAME"})
    for problems in (verify(destination.url).problems, restore(destination.url, target.url).skipped):
        assert [location[-1] for location, _ in problems] == ["a", "b"]
    assert target.everything() == {"c": b"fine!"}
    assert migrate(source.url, destination.url).copied == 1
    assert not list(verify(destination.url).problems)
    assert restore(destination.url, target.url).files == 3
    assert target.everything() == files


def test_a_catalog_that_outlives_its_destination_refers_to_no_missing_copy(place):
    files = sample_tree()
    source, destination = place().put(files), place()
    migrate(source.url, destination.url)
    shutil.rmtree(destination.path)
    assert migrate(source.url, destination.url).copied == 7
    assert_migrated(files, source, destination)


def test_a_destination_that_has_moved_and_lost_its_catalog_gets_no_second_copy(place, store, tmp_path):
    files = sample_tree()
    source, first = place().put(files), place()
    migrate(source.url, first.url)
    moved = place(store).put(first.everything())
    more = place().put({"new": files["lonely.bin"], "newer": files["a/other-end.bin"]})
    for each in (more, source):
        assert migrate(each.url, moved.url, catalog=tmp_path / "new.sqlite").copied == 0
    assert len(copies(moved)) == 7
    assert not list(verify(moved.url).problems)


def test_when_a_file_changes_before_it_is_copied_its_duplicate_takes_over(place, catalog, monkeypatch):
    source, destination = place().put({"a": b"same", "b": b"same", "c": b"same"}), place()
    placing = Election.place

    def change_first(self, entry, *arguments, **options):
        if entry.location.endswith("/a"):
            source.put({"a": b"else"})
        return placing(self, entry, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Election, "place", change_first)
        report = migrate(source.url, destination.url, catalog=catalog)
    assert [location[-1] for location, _ in report.skipped] == ["a"]
    assert_migrated({"b": b"same", "c": b"same"}, source, destination)
    migrate(source.url, destination.url, catalog=catalog)
    assert copies(destination)["a"] == b"else"


def test_a_large_group_that_cannot_be_copied_takes_few_rounds(place, monkeypatch):
    source, rounds, fill = place().put(dict.fromkeys(map(str, range(300)), b"same")), [], migration._Job._fill_queue
    monkeypatch.setattr(migration._Job, "_fill_queue", lambda job, width: rounds.append(width) or fill(job, width))
    monkeypatch.setattr(Election, "place", Mock(side_effect=FileError("is archived")))
    assert len(migrate(source.url, place().url).skipped) == 300
    assert len(rounds) < 10


def test_a_full_disk_stops_the_run_and_a_rerun_finishes(place, monkeypatch):
    files = sample_tree()
    source, destination, real, calls = place().put(files), place(), os.link, iter(range(4))

    def link(*arguments):
        if next(calls, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "link", link)
        migrate(source.url, destination.url)
    with pytest.raises(SetupError, match="no manifest"):
        verify(destination.url)
    assert migrate(source.url, destination.url).copied == 4
    assert_migrated(files, source, destination)


def test_a_file_system_without_hard_links_will_do(place, monkeypatch):
    def link(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", link)
    source, destination = place().put(sample_tree()), place()
    migrate(source.url, destination.url)
    assert_migrated(sample_tree(), source, destination)


def test_restore_brings_back_modes_times_links_and_empty_folders(place, store):
    odd = os.fsdecode(b"caf\xe9")
    source = place().put({"run.sh": b"same", "private/key": b"secret", "twin": b"same", odd: b"latin"})
    (source.path / "void").mkdir()
    os.symlink("../elsewhere", source.path / "link")
    for name, mode in {"run.sh": 0o755, "twin": 0o600, "private": 0o700, "void": 0o3775}.items():
        os.chmod(source.path / name, mode)
    os.utime(source.path / "twin", ns=(0, 10**18))
    destination, target = place(store), place()
    assert not migrate(source.url, destination.url).skipped
    for _ in range(2):
        assert not list(restore(destination.url, target.url).skipped)

    def tree(root):
        return {
            str(path.relative_to(root)): (path.lstat().st_mode, path.is_file() and path.stat().st_mtime_ns)
            for path in root.rglob("*")
        }

    assert (tree(target.path), target.everything()) == (tree(source.path), source.everything())
    assert os.readlink(target.path / "link") == "../elsewhere"


def test_a_copy_is_no_more_public_than_its_source(place):
    source, destination = place().put({"key": b"secret", "home/diary": b"dear diary"}), place()
    os.chmod(source.path / "key", 0o600)
    os.chmod(source.path / "home", 0o700)
    migrate(source.url, destination.url)
    assert [(destination.path / name).stat().st_mode & 0o077 for name in ("key", "home", ".torch-dedup")] == [0] * 3


def test_restore_overwrites_nothing_and_follows_no_link(place):
    source, destination = place().put({"a": b"ours", "b": b"equal", "sub/c": b"deep"}), place()
    migrate(source.url, destination.url)
    target, outside = place().put({"a": b"them", "b": b"equal"}), place().put({"other": b""})
    os.symlink(outside.path, target.path / "sub")
    report = restore(destination.url, target.url)
    assert (report.files, [location[-1] for location, _ in report.skipped]) == (1, ["a", "c"])
    assert (target.everything(), outside.everything()) == ({"a": b"them", "b": b"equal"}, {"other": b""})


def test_a_file_that_has_replaced_a_folder_is_what_comes_back(place):
    source, destination, target = place().put({"a/sub/x": b"old"}), place(), place()
    migrate(source.url, destination.url)
    shutil.rmtree(source.path / "a")
    migrate(source.put({"a": b"newer"}).url, destination.url)
    [(location, reason)] = restore(destination.url, target.url).skipped
    assert (location, target.everything()) == (f"{source.url}/a/sub/x", {"a": b"newer"})
    assert reason.endswith(f"its content is in {destination.url}/a/sub/x")


def test_one_file_can_be_a_source(place):
    source, destination, target = place().put({"a": b"one", "b": b"two"}), place(), place()
    migrate(source.path / "a", destination.url)
    restore(destination.url, target.url)
    assert copies(destination) == target.everything() == {"a": b"one"}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[: text.rindex("\n", 0, -1)], "1 of its 2 lines"),
        (lambda text: text[:-20], "Cannot read the manifest"),
        (lambda text: "", "no header"),
        (lambda text: text + "[]\n", "Cannot read the manifest"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "Upgrade"),
        (lambda text: text.replace('"copy": "a"', '"copy": "../a"'), "outside the destination"),
        (lambda text: text.replace('"location": "/', '"location": "/etc/'), "outside its source"),
    ],
)
def test_a_damaged_manifest_is_refused(place, edit, message):
    source, destination = place().put({"a": b"x"}), place()
    migrate(source.url, destination.url)
    path = destination.path / ".torch-dedup/manifests/000001.jsonl"
    path.write_text(edit(path.read_text()))
    for job in (lambda: verify(destination.url), lambda: migrate(source.url, destination.url)):
        with pytest.raises(LogError, match=message):
            job()


def test_a_gap_among_the_manifests_is_refused_and_the_remedy_works(place):
    source, destination = place(), place()
    for name in "ab":
        migrate(source.put({name: name.encode()}).url, destination.url)
    destination.delete(".torch-dedup/manifests/000001.jsonl")
    with pytest.raises(LogError, match="missing, though later ones exist"):
        restore(destination.url, place().url)
    shutil.rmtree(destination.path / ".torch-dedup/manifests")
    assert migrate(source.url, destination.url).copied == 0
    assert_migrated({"a": b"a", "b": b"b"}, source, destination)


def test_a_manifest_cannot_steer_restore_out_of_its_target(place, tmp_path):
    source, destination, target = place().put({"a": b"x"}), place(), place()
    migrate(source.url, destination.url)
    path = destination.path / ".torch-dedup/manifests/000001.jsonl"
    header, _, line = map(json.loads, path.read_text().splitlines())
    lines = [
        line | {"location": f"{source.url}/../escaped"},
        {"location": f"{source.url}/../folder", "folder": True},
        {"location": f"{source.url}/door", "link": str(tmp_path)},
        {"location": f"{source.url}/door/link", "link": "x"},
    ]
    path.write_text("\n".join(map(json.dumps, [header | {"lines": len(lines)}, *lines])))
    assert restore(destination.url, target.url).files == 0
    assert {p.name for p in tmp_path.iterdir()} == {"cache", source.path.name, destination.path.name, target.path.name}


@pytest.mark.parametrize("seed", range(4))
def test_runs_on_changing_sources_agree_with_a_model(place, seed):
    rng, destination, model, contents = random.Random(seed), place(), {}, set()
    sources = [place(), place()]
    for _ in range(6):
        source = rng.choice(sources)
        for _ in range(8):
            data = bytearray(rng.choice([1, 5, PREFIX + 1]))
            data[rng.choice([0, -1])] = rng.randrange(3)
            source.put({f"{rng.randrange(2)}/{rng.randrange(5)}": bytes(data)})
        source.delete(rng.choice(sorted(source.everything())))
        catalog = destination.path.parent / f"catalog{rng.randrange(2)}"
        assert not migrate(source.url, destination.url, catalog=catalog, trust_crc64=rng.random() < 0.3).skipped
        model |= {f"{source.url}/{name}": data for name, data in source.everything().items()}
        contents |= set(model.values())
        assert references(destination) == model
        assert sorted(copies(destination).values()) == sorted(contents)


@pytest.mark.parametrize("hashed", [False, True])
def test_a_run_without_trust_replaces_a_crc_twin_that_a_trusting_run_adopted(place, hashed):
    data = noise(PREFIX + 100)
    files = {"a": data} | ({"b": data} if hashed else {})
    source, destination = place().put(files), place().put({"a": crc64_twin(data)})
    scan(source.url)
    assert migrate(source.url, destination.url, trust_crc64=True).copied == 0
    assert not verify(destination.url).problems
    assert migrate(source.url, destination.url).copied == 1
    assert references(destination) == {f"{source.url}/{name}": data for name in files}


def test_a_source_that_holds_the_catalog_passes_verification(place):
    source, destination, target = place().put({"a": b"x"}), place(), place()
    assert migrate(source.url, destination.url, catalog=source.path / "catalog").files == 1
    assert list(verify(destination.url, source=source.url).problems) == []
    assert not restore(destination.url, target.url).skipped
    assert target.everything() == {"a": b"x"}


@pytest.mark.parametrize("data", [b"1", b"12", noise(5000)], ids=len)
def test_a_file_that_is_named_as_the_catalog_by_mistake_is_left_alone(place, data):
    source = place().put({"a": data})
    with pytest.raises(LogError, match="as a catalog"):
        migrate(source.url, place().url, catalog=source.path / "a")
    assert source.everything() == {"a": data}


def test_a_private_folders_files_stay_private_in_a_destination_whose_folders_are_open(place):
    first, destination = place().put({"home/taken": b"public"}), place()
    second = place().put({"home/diary": b"dear diary", "home/taken": b"secret", "open": b"for all"})
    for source in (first, second):
        for path in (source.path, *source.path.rglob("*")):
            os.chmod(path, 0o755)
    os.chmod(second.path / "home", 0o700)
    for source in (first, second):
        migrate(source.url, destination.url)
    rights = {data: (destination.path / name).stat().st_mode & 0o077 for name, data in copies(destination).items()}
    assert rights == {b"public": 0o055, b"for all": 0o055, b"dear diary": 0, b"secret": 0}
    assert (destination.path / ".torch-dedup").stat().st_mode & 0o077 == 0
    target = place()
    restore(destination.url, target.url)
    assert (target.path / second.path.name / "home/diary").stat().st_mode & 0o777 == 0o755


@pytest.mark.parametrize("damage", [{"link": "a\0"}, {"link": "\ud800"}, {"copy": "\ud800"}, {"mtime_ns": 10**30}])
def test_a_manifest_value_that_no_file_system_takes_is_refused(place, damage):
    source, destination = place().put({"a": b"x"}), place()
    os.symlink("a", source.path / "b")
    migrate(source.url, destination.url)
    manifest = destination.path / ".torch-dedup/manifests/000001.jsonl"
    lines = map(json.loads, manifest.read_text().splitlines())
    manifest.write_text("\n".join(json.dumps(x | damage if damage.keys() <= x.keys() else x) for x in lines))
    with pytest.raises(LogError, match="Cannot read the manifest"):
        restore(destination.url, place().url)
