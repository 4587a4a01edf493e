import os
import random
import sqlite3

import pytest

from tests.files.helpers import PREFIX, crc64_twin, expected_groups, found_groups, noise, sample_tree, sha256
from torch_dedup.errors import LogError, SetupError, SourceError
from torch_dedup.files import duplicates, scan, signature
from torch_dedup.files.inventory import Inventory
from torch_dedup.files.stores import local


def after_listing(monkeypatch, action):
    listing = Inventory.list_sources
    monkeypatch.setattr(Inventory, "list_sources", lambda self: (listing(self), action()))


def test_a_scan_finds_the_groups_and_a_second_reads_only_what_changed(place, store, catalog):
    files = sample_tree()
    source = place(store).put(files)
    first = scan(source.url, catalog=catalog)
    assert (first.files, first.unique, first.duplicates, len(first.skipped)) == (12, 7, 5, 0)
    assert first.bytes - first.bytes_saved == sum(map(len, set(files.values())))
    assert found_groups(first, source) == expected_groups(files)
    assert next(first.groups()).file_hash == f"sha256:{sha256(files['a/big.bin'])}"

    second = scan(source.url, catalog=catalog)
    assert (second[:5], second.bytes_read) == (first[:5], 0)
    assert list(second.groups()) == list(first.groups())

    files["a/small.txt"] = b"small"
    source.put({"a/small.txt": b"small"}).delete("b/deep/big.bin")
    del files["b/deep/big.bin"]
    third = scan(source.url, catalog=catalog)
    assert (found_groups(third, source), third.bytes_read) == (expected_groups(files), 5)
    assert len(list(duplicates(f"{source.url}/a/big.bin", catalog=catalog))) == 2


def test_a_size_or_prefix_that_differs_spares_the_reading(place):
    size = 10 * PREFIX
    source = place().put({"a": noise(size, 1), "b": noise(size, 2), "c": noise(size + 1)})
    assert scan(source.url).bytes_read == 2 * PREFIX
    source.put({"d": noise(size, 1)})
    assert scan(source.url).bytes_read == PREFIX + 2 * size


def test_a_crafted_crc_collision_is_no_duplicate_unless_crc_is_trusted(place, store):
    data = noise(PREFIX + 50)
    source = place(store).put({"a": data, "b": crc64_twin(data)}, ChecksumAlgorithm="CRC64NVME")
    assert signature(f"{source.url}/a") == signature(f"{source.url}/b")
    assert scan(source.url).duplicates == 0
    if store == "local":
        assert scan(source.url, trust_crc64=True, catalog=source.path.parent / "other").duplicates == 1
        assert scan(source.url, catalog=source.path.parent / "other").duplicates == 0


def test_an_edit_that_keeps_size_and_modification_time_is_seen(place):
    source = place().put({"a": b"same", "b": b"same"})
    status = os.stat(source.path / "b")
    assert scan(source.url).duplicates == 1
    source.put({"b": b"else"})
    os.utime(source.path / "b", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert scan(source.url).duplicates == 0


def test_files_that_change_or_vanish_under_the_scan_are_skipped(place, store, monkeypatch):
    source = place(store).put(dict.fromkeys("abcd", b"same"))
    with monkeypatch.context() as patch:
        after_listing(patch, lambda: source.put({"a": b"else"}).delete("b"))
        report = scan(source.url)
    assert [(location[-1], reason[:7]) for location, reason in report.skipped] == [("a", "changed"), ("b", "changed")]
    assert (report.files, found_groups(report, source)) == (2, [["c", "d"]])
    assert scan(source.url)[:3] == (3, 2, 1)


@pytest.mark.parametrize("twin", [0, 1])
def test_a_file_that_changes_while_it_is_open_is_skipped(place, monkeypatch, twin):
    source, read = place().put({"a": noise(2 * PREFIX), "b": noise(2 * PREFIX, twin)}), os.read

    def read_then_edit(descriptor, size):
        chunk = read(descriptor, size)
        if os.path.samestat(os.fstat(descriptor), os.stat(source.path / "b")):
            source.put({"b": noise(2 * PREFIX, 2)})
        return chunk

    monkeypatch.setattr(os, "read", read_then_edit)
    report = scan(source.url)
    assert (report.duplicates, [location[-1] for location, _ in report.skipped]) == (0, ["b"])


def test_a_file_that_becomes_a_pipe_does_not_hang_the_scan(place, monkeypatch):
    source = place().put({"a": b"same", "b": b"same"})
    after_listing(monkeypatch, lambda: (source.delete("a"), os.mkfifo(source.path / "a")))
    assert [location[-1] for location, _ in scan(source.url).skipped] == ["a"]


def test_unreadable_files_and_folders_are_listed_each_time(place, monkeypatch):
    source = place().put({"a": b"same", "b": b"same", "locked": b"same", "shut/locked/x": b"same"})
    real = os.open

    def deny(path, *arguments, **options):  # Modes would not stop root.
        if str(path).endswith("/locked"):
            raise PermissionError(13, "Permission denied")
        return real(path, *arguments, **options)

    monkeypatch.setattr(os, "open", deny)
    for _ in range(2):
        report = scan(source.url)
        assert [reason for _, reason in report.skipped] == ["cannot be read: Permission denied"] * 2
        assert report[:3] == (2, 1, 1)


def test_symbolic_links_and_pipes_are_listed_and_hard_links_are_duplicates(place):
    source = place().put({"a": b"data"})
    os.link(source.path / "a", source.path / "hard")
    for name, target in {"soft": "a", "loop": ".", "broken": "nowhere"}.items():
        os.symlink(target, source.path / name)
    os.mkfifo(source.path / "pipe")
    for _ in range(2):
        report = scan(source.url)
        assert found_groups(report, source) == [["a", "hard"]]
        assert [os.path.basename(location) for location, _ in report.skipped] == ["broken", "loop", "pipe", "soft"]


def test_no_file_is_its_own_duplicate_however_it_is_named(place, tmp_path):
    source = place().put({"a/x": b"one", "a-b/x": b"two", "a0": b"six"})
    os.symlink(source.path, tmp_path / "alias")
    spellings = [source.url, f"{source.url}/", source.path / "a", tmp_path / "alias", source.path / "a0"]
    assert scan(spellings)[:3] == (3, 3, 0)
    assert scan([source.path / name for name in ("a", "a-b", "a/x", "a0")])[:3] == (3, 3, 0)
    assert scan(source.path / "a")[:3] == (1, 1, 0)


def test_a_catalog_inside_the_source_is_not_scanned(place):
    source = place().put({"a": b"x"})
    for _ in range(2):
        assert scan(source.url, catalog=source.path / "catalog.sqlite").files == 1


def test_odd_local_names_survive_the_catalog(place, catalog):
    deep = "/".join(["d" * 200] * 12)
    names = [os.fsdecode(b"caf\xe9"), os.fsdecode(b"caf\xe8"), "line\nbreak", "it's 100%", f"{deep}/x"]
    source = place().put(dict.fromkeys(names, b"same"))
    assert found_groups(scan(source.url, catalog=catalog), source) == [sorted(names)]
    group = duplicates(source.path / names[0], catalog=catalog)
    assert sorted(member.location for member in group) == sorted(f"{source.url}/{name}" for name in names)
    assert scan(source.url, catalog=catalog).bytes_read == 0


def test_separate_scans_into_one_catalog_find_each_others_files(place, store, catalog):
    one, other = place(store).put({"a": noise(99)}), place().put({"b": noise(99), "c": b"lonely"})
    assert scan(one.url, catalog=catalog).bytes_read == 0
    assert scan(other.url, catalog=catalog)[:3] == (2, 2, 0)
    for asked in (f"{one.url}/a", sha256(noise(99)).upper(), f"sha256:{sha256(noise(99))}"):
        assert {member.location for member in duplicates(asked, catalog=catalog)} == {f"{one.url}/a", f"{other.url}/b"}
    assert [member.location for member in duplicates(f"{other.url}/c", catalog=catalog)] == [f"{other.url}/c"]


def test_another_scans_vanished_files_cost_no_reading_and_no_complaint(place):
    gone = place().put({"a": noise(99)})
    scan(gone.url)
    gone.delete("a")
    report = scan(place().put({"b": noise(99)}).url)
    assert not report.skipped
    assert report.bytes_read == 0


def test_an_unchanged_source_is_reported_rightly_after_others_rewrote_its_rows(place, tmp_path):
    files = sample_tree()
    source, catalog = place().put(files), tmp_path / "catalog"
    first = list(scan(source.url, catalog=catalog).groups())
    scan(source.path / "b", catalog=catalog, trust_crc64=True)
    assert list(scan(source.url, catalog=catalog).groups()) == first
    with sqlite3.connect(catalog) as db:
        db.execute("DELETE FROM files WHERE file_hash IS NULL")
    db.close()
    scan(source.url, catalog=catalog)
    assert len(list(duplicates(source.path / "lonely.bin", catalog=catalog))) == 1


@pytest.mark.parametrize("seed", range(6))
def test_scans_of_a_changing_tree_agree_with_a_model(place, monkeypatch, seed):
    monkeypatch.setattr(local, "READ_BYTES", 5000)
    rng, source, files = random.Random(seed), place(), {}

    def content():
        data = bytearray(noise(rng.choice([0, 1, PREFIX, PREFIX + 1, 2 * PREFIX])))
        for _ in range(rng.randrange(3) if data else 0):
            data[rng.choice([0, len(data) * 3 // 4, -1])] ^= 1
        return bytes(data)

    for _ in range(4):
        changes = {f"{rng.randrange(3)}/{rng.randrange(40)}": content() for _ in range(50)}
        files |= changes
        source.put(changes)
        for name in rng.sample(sorted(files), 5):
            source.delete(name)
            del files[name]
        trust = rng.random() < 0.3
        scan(source.path / "1", trust_crc64=rng.random() < 0.3)
        report = scan(source.url, trust_crc64=trust)
        assert (report.files, found_groups(report, source)) == (len(files), expected_groups(files))
        for group in report.groups() if not trust else ():
            assert group.file_hash == f"sha256:{sha256(files[group.locations[0][len(source.url) + 1 :]])}"


def test_bad_input_is_refused_with_its_cause(place, tmp_path):
    source = place().put({"a": b"precious"})
    with pytest.raises(SourceError, match="no file or folder"):
        scan(tmp_path / "typo")
    with pytest.raises(SetupError, match="not a location"):
        scan("gs://bucket/prefix")
    with pytest.raises(SetupError, match="not a catalog"):
        scan(source.url, catalog="s3://bucket/catalog")
    with pytest.raises(LogError, match="not a database"):
        scan(source.url, catalog=source.path / "a")
    db = sqlite3.connect(tmp_path / "theirs.db")
    db.execute("CREATE TABLE files (name)")
    db.close()
    with pytest.raises(LogError, match="another program's"):
        scan(source.url, catalog=tmp_path / "theirs.db")
    with pytest.raises(SetupError, match="no catalog"):
        list(duplicates(source.path / "a", catalog=tmp_path / "typo"))
    scan(source.url)
    with pytest.raises(SourceError, match="Scan its folder"):
        list(duplicates(source.path / "b"))
    with pytest.raises(SourceError, match="no file with the hash"):
        list(duplicates("0" * 64))
    assert source.everything() == {"a": b"precious"}
