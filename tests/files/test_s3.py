import base64
import hashlib
import itertools
import random

import pytest
import urllib3
from botocore.response import StreamingBody
from werkzeug.wrappers import Response

from tests.files.helpers import (
    PREFIX,
    assert_migrated,
    copies,
    crc64_twin,
    expected_groups,
    found_groups,
    noise,
    references,
)
from torch_dedup.errors import DedupError, SetupError, SourceError
from torch_dedup.files import migrate, restore, scan, signature, verify
from torch_dedup.files.signatures import ALGORITHMS
from torch_dedup.files.stores import s3

CHECK_VALUES = {
    "crc64nvme": "ae8b14860a799888",
    "crc32": "cbf43926",
    "crc32c": "e3069283",
    "md5": hashlib.md5(b"123456789").hexdigest(),
    "sha1": hashlib.sha1(b"123456789").hexdigest(),
    "sha256": hashlib.sha256(b"123456789").hexdigest(),
}


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 1)
    monkeypatch.setattr(s3, "UPLOAD_PART_BYTES", 1000)
    monkeypatch.setattr(s3, "COPY_PART_BYTES", 1000)


def refusal(status, code):
    return Response(f"<Error><Code>{code}</Code><Message>Refused</Message></Error>", status)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_file_and_its_upload_have_one_signature_which_s3_stores(place, wire, algorithm):
    source, bucket = place().put({"x": b"123456789"}), place("s3")
    migrate(source.url, bucket.url, **({} if algorithm == "crc64nvme" else {"algorithm": algorithm.upper()}))
    assert signature(f"{source.url}/x", algorithm) == signature(f"{bucket.url}/x", algorithm) == CHECK_VALUES[algorithm]
    assert not wire.paths("GET", bucket)
    other = "sha1" if algorithm != "sha1" else "crc32"
    assert signature(f"{bucket.url}/x", other) == CHECK_VALUES[other]


def test_only_checksums_of_the_whole_object_count_as_signatures():
    value, tag = base64.b64encode(b"\1\2\3\4").decode(), "a" * 32

    def kinds(**head):
        return sorted(s3.stored_signatures({"ETag": f'"{tag}"'} | head))

    assert kinds(ChecksumCRC32=value) == ["crc32", "md5"]
    assert kinds(ChecksumCRC32=value, ETag=f'"{tag}-2"', ChecksumType="FULL_OBJECT") == ["crc32"]
    assert kinds(ChecksumCRC64NVME=value, ETag=f'"{tag}-2"') == ["crc64nvme"]
    assert kinds(ChecksumCRC32=value, ETag=f'"{tag}-2"') == []
    assert kinds(ChecksumSHA256=f"{value}-2", ETag=f'"{tag}-2"', ChecksumType="COMPOSITE") == []
    assert kinds(ServerSideEncryption="AES256") == ["md5"]
    assert kinds(ServerSideEncryption="aws:kms") == kinds(SSECustomerAlgorithm="AES256") == []


@pytest.mark.parametrize("trust", [False, True])
def test_equal_files_are_found_however_each_was_uploaded(place, small_parts, trust):
    bucket, data = place("s3"), noise(PREFIX + 500)
    local = place().put({"x": data})
    bucket.put({"plain": data, "odd": data[:-1] + b"?"}).put({"kms": data}, ServerSideEncryption="aws:kms")
    for algorithm in ("CRC64NVME", "CRC32", "CRC32C", "SHA1", "SHA256"):
        bucket.put({algorithm: data}, ChecksumAlgorithm=algorithm)
    for algorithm, part_bytes in itertools.product((None, "CRC32", "SHA256"), (6000, 9000)):
        bucket.put_in_parts(f"{algorithm}-{part_bytes}", data, part_bytes, algorithm)
    report = scan([bucket.url, local.url], trust_crc64=trust)
    assert (report[:3], list(report.skipped)) == ((15, 2, 13), [])


@pytest.mark.parametrize("seed", range(4))
def test_mixed_uploads_agree_with_a_model(place, seed):
    rng, bucket, files = random.Random(seed), place("s3"), {}
    for index in range(14):
        files[str(index)] = noise(rng.choice([9, PREFIX + 9]))[:-1] + bytes([rng.randrange(2)])
        options = rng.choice([{}, *({"ChecksumAlgorithm": name} for name in ("CRC64NVME", "CRC32", "SHA256"))])
        bucket.put({str(index): files[str(index)]}, **options, **rng.choice([{}, {"ServerSideEncryption": "aws:kms"}]))
    assert found_groups(scan(bucket.url, trust_crc64=seed % 2 == 1), bucket) == expected_groups(files)


def test_with_trust_an_object_takes_one_head_at_most_and_is_never_downloaded(place, wire):
    files = {"a": noise(PREFIX * 2), "b": noise(PREFIX * 2), "c": noise(PREFIX * 2, 1), "lonely": b"x"}
    bucket, destination = place("s3").put(files, ChecksumAlgorithm="CRC64NVME"), place("s3")
    for _ in range(2):
        assert found_groups(scan(bucket.url, trust_crc64=True), bucket) == [["a", "b"]]
        assert wire.paths("HEAD", bucket) == ["a", "b", "c"]
    migrate(bucket.url, destination.url, trust_crc64=True)
    later = place("s3").put({"d": files["a"], "e": b"x", "f": b"y"}, ChecksumAlgorithm="CRC64NVME")
    assert migrate(later.url, destination.url, trust_crc64=True).copied == 1
    assert not verify(destination.url, trust_crc64=True).problems
    assert [wire.paths("GET", each) for each in (bucket, later, destination)] == [[], [], []]


def test_stored_checksums_that_differ_or_are_sha256_spare_the_download(place, wire):
    size = 2 * PREFIX
    bucket = place("s3").put({f"crc{i}": bytes(size - 1) + bytes([i]) for i in range(4)}, ChecksumAlgorithm="CRC32")
    bucket.put({"sha1": noise(99), "sha2": noise(99)}, ChecksumAlgorithm="SHA256").put({"lonely": b"x"})
    assert scan([bucket.url, place().put({"sha3": noise(99)}).url]).duplicates == 2
    destination = place("s3")
    assert migrate(bucket.url, destination.url).copied == 6
    assert wire.paths("GET", bucket) == wire.paths("GET", destination) == []


def test_a_crc_collision_among_objects_without_an_md5_loses_no_file(place):
    files = {"a": noise(PREFIX + 50), "b": crc64_twin(noise(PREFIX + 50))}
    bucket = place("s3").put(files, ChecksumAlgorithm="CRC64NVME", ServerSideEncryption="aws:kms")
    destination = place()
    assert migrate(bucket.url, destination.url, trust_crc64=True).copied == 1
    # A run without the flag does not take a trusting run's word.
    assert migrate(bucket.url, destination.url).copied == 1
    assert_migrated(files, bucket, destination)


def test_a_prefix_is_a_folder_or_one_key_and_is_listed_through_every_page(place, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    bucket = place("s3").put({"a/1": b"1", "a/2": b"22", "a/3": b"333", "ab/1": b"", "a/sub/": b"", "a/odd/": b"4444"})
    assert scan(f"{bucket.url}/a").files == scan(f"{bucket.url}/a/").files == 4
    assert scan(f"{bucket.url}/a/2").files == 1
    assert scan(f"s3://{bucket.name}").files == 5
    with pytest.raises(SourceError, match="no object"):
        scan(f"{bucket.url}/a/su")
    with pytest.raises(SetupError, match="NoSuchBucket"):
        scan("s3://no-such-bucket-here")
    with pytest.raises(SetupError, match="NoSuchBucket"):
        migrate(bucket.url, "s3://no-such-bucket-here")


def test_odd_keys_stay_inside_the_destination_and_keep_their_content(place, tmp_path, store):
    names = [
        "../up",
        "a/../../../far",
        "/rooted",
        "a//b",
        "./dot",
        "z",
        "z/b",
        "tab\tbed",
        "a+b %20",
        "x" * 300,
        "slash/",
    ]
    files = {name: f"content {index}".encode() for index, name in enumerate([*names, ".torch-dedup/id"])}
    bucket, destination, target = place("s3").put(files), place(store), place(store)
    assert not migrate(bucket.url, destination.url).skipped
    assert_migrated(files, bucket, destination)
    report = restore(destination.url, target.url)
    if store == "s3":
        assert target.everything() == files
        assert not any(".." in key for key in destination.keys())  # noqa: SIM118
    else:
        assert sorted(target.everything()) == [".torch-dedup/id", "a+b %20", "tab\tbed", "z"]
        assert len(report.skipped) == 8
        assert all("its content is in" in reason for _, reason in report.skipped)
        assert {path.name for path in tmp_path.iterdir()} == {"cache", destination.path.name, target.path.name}


def test_folder_markers_are_no_files_and_come_back(place):
    bucket, destination = place("s3").put({"": b"", "void/": b"", "a": b"x"}), place("s3")
    assert migrate(bucket.url, destination.url).files == 1
    on_disk, on_s3 = place(), place("s3")
    assert not restore(destination.url, on_disk.url).skipped
    assert not restore(destination.url, on_s3.url).skipped
    assert (on_disk.path / "void").is_dir()
    assert on_s3.everything() == bucket.everything()


def test_an_archived_object_is_skipped_unless_a_proven_twin_can_be_read(place, store):
    bucket = place("s3").put(
        {"cold": b"frozen", "a-cold-twin": b"twin"}, StorageClass="GLACIER", ChecksumAlgorithm="SHA256"
    )
    bucket.put({"warm-twin": b"twin"})
    destination = place(store)
    report = migrate(bucket.url, destination.url)
    assert list(report.skipped) == [(f"{bucket.url}/cold", "is archived; restore it on S3, then run again")]
    assert_migrated({"a-cold-twin": b"twin", "warm-twin": b"twin"}, bucket, destination)
    assert [location for location, _ in verify(destination.url).problems] == [f"{bucket.url}/cold"]
    bucket.put({"cold": b"frozen"})
    assert migrate(bucket.url, destination.url).copied == 1
    assert not verify(destination.url).problems


def test_a_forbidden_object_is_skipped(place, wire):
    bucket = place("s3").put(dict.fromkeys("abc", b"same"))
    wire.interfere = lambda request, _: refusal(403, "AccessDenied") if request.path.endswith("/a") else None
    report = scan(bucket.url)
    assert (found_groups(report, bucket), [location for location, _ in report.skipped]) == (
        [["b", "c"]],
        [f"{bucket.url}/a"],
    )


def test_throttling_conflicts_and_lost_answers_are_ridden_out(place, wire, no_backoff):
    files = {"a": b"same", "b": b"same", "c": b"else"}
    source, destination, seen = place("s3").put(files), place("s3"), {}

    def interfere(request, forward):
        count = seen[request[:2]] = seen.get(request[:2], 0) + 1
        if count <= 5:
            return refusal(503, "SlowDown")
        if request.operation in ("PUT", "COPY") and count == 6:
            return refusal(409, "ConditionalRequestConflict")
        if request.operation in ("PUT", "COPY") and count == 7:
            forward()
            return refusal(500, "InternalError")

    wire.interfere = interfere
    assert not migrate(source.url, destination.url).skipped
    wire.interfere = None
    assert_migrated(files, source, destination)


def test_a_download_that_breaks_off_is_resumed(place, wire, monkeypatch):
    monkeypatch.setattr(s3, "CHUNK_BYTES", 1000)
    files = {"a": noise(5000)}
    source, destination = place("s3").put(files), place()

    def interfere(request, forward):
        if request.operation == "GET":
            response = forward()
            response.response = [response.data[:2500]]
            return response

    wire.interfere = interfere
    assert not migrate(source.url, destination.url).skipped
    assert len(wire.paths("GET", source)) > 1
    assert_migrated(files, source, destination)


def test_an_object_that_does_not_match_its_stored_checksum_is_not_copied(place):
    source, destination = (
        place("s3").put(
            {"a": b"rotten"}, ChecksumAlgorithm="SHA256", ChecksumSHA256=base64.b64encode(bytes(32)).decode()
        ),
        place(),
    )
    [(_, reason)] = migrate(source.url, destination.url).skipped
    assert ("do not match" in reason, copies(destination)) == (True, {})


def test_an_object_replaced_while_it_is_copied_gets_no_reference(place, wire):
    source, destination = place("s3").put({"a": b"old"}), place("s3")

    def interfere(request, _):
        if request.operation == "COPY":
            source.put({"a": b"new"})

    wire.interfere = interfere
    assert len(migrate(source.url, destination.url).skipped) == 1
    wire.interfere = None
    assert not migrate(source.url, destination.url).skipped
    assert_migrated({"a": b"new"}, source, destination)


def test_objects_past_the_copy_limit_are_copied_on_the_server_in_parts(place, wire, small_parts, monkeypatch):
    monkeypatch.setattr(s3, "COPY_OBJECT_LIMIT", 2000)
    source, destination = place("s3"), place("s3")
    files = {"huge": noise(3500), "parted": noise(3600)}
    source.put({"huge": files["huge"]}, ContentType="image/png", Metadata={"owner": "lab"})
    source.put_in_parts("parted", files["parted"], 1500)
    assert not migrate(source.url, destination.url, algorithm="md5").skipped
    assert wire.paths("COPY", destination) == ["huge"] * 4 + ["parted"] * 3
    assert wire.paths("PUT", destination) == wire.paths("GET", source) == []
    assert destination.head("parted")["ETag"] == source.head("parted")["ETag"]
    assert (destination.head("huge")["ContentType"], destination.head("huge")["Metadata"]) == (
        "image/png",
        {"owner": "lab"},
    )
    assert_migrated(files, source, destination)
    assert not verify(destination.url).problems


@pytest.mark.parametrize("algorithm", ["crc64nvme", "sha256", "md5"])
def test_large_files_are_uploaded_and_copied_in_parts(place, wire, small_parts, algorithm):
    files = {"large": noise(3500)}
    source, destination, further = place().put(files), place("s3"), place("s3")
    assert not list(migrate(source.url, destination.url, algorithm=algorithm).skipped)
    assert wire.paths("PUT", destination) == ["large"] * 4
    assert not list(migrate(f"{destination.url}/large", further.url, algorithm=algorithm).skipped)
    assert copies(destination) == copies(further) == files
    assert not list(verify(destination.url).problems) + list(verify(further.url).problems)


def test_an_upload_whose_source_changes_is_aborted(place, wire, small_parts):
    source, destination = place().put({"large": noise(9500)}), place("s3")

    def interfere(request, _):
        if request.operation == "POST":
            source.put({"large": noise(9500, 1)})

    wire.interfere = interfere
    assert len(migrate(source.url, destination.url).skipped) == 1
    assert copies(destination) == {}
    assert not destination.client.list_multipart_uploads(Bucket=destination.name).get("Uploads")


def test_an_archived_copy_does_not_hold_up_later_files_of_its_size(place, wire):
    first, later, destination = place("s3").put({"a": b"same"}), place("s3").put({"b": b"else"}), place("s3")
    migrate(first.url, destination.url)
    archived = f"/{destination.name}/data/a"
    wire.interfere = lambda r, _: refusal(403, "InvalidObjectState") if r[:2] == ("GET", archived) else None
    report = migrate(later.put({"c": b"same"}).url, destination.url)
    wire.interfere = None
    assert not report.skipped
    assert references(destination) == {f"{first.url}/a": b"same", f"{later.url}/b": b"else", f"{later.url}/c": b"same"}


def test_an_upload_is_read_back_from_a_server_that_ignores_its_checksum(place, wire):
    source, destination = place().put({"good": b"intact", "bad": b"garbled"}), place("s3")

    def interfere(request, forward):
        for name in [name for name in request.environ if "CHECKSUM" in name]:
            del request.environ[name]
        return forward(request.body.replace(b"garbled", b"GARBLED"))

    wire.interfere = interfere
    [(location, reason)] = migrate(source.url, destination.url).skipped
    assert (location, "another checksum" in reason) == (f"{source.url}/bad", True)
    wire.interfere = None
    assert references(destination) == {f"{source.url}/good": b"intact"}


def test_a_download_that_a_tls_error_ends_is_resumed(place, monkeypatch):
    files = {"a": noise(5000)}
    source, destination = place("s3").put(files), place()
    read, failures = StreamingBody.read, [urllib3.exceptions.SSLError("bad record mac")]

    def flaky(body, amt=None):
        if failures:
            raise failures.pop()
        return read(body, amt)

    monkeypatch.setattr(StreamingBody, "read", flaky)
    assert not migrate(source.url, destination.url).skipped
    assert not failures
    assert_migrated(files, source, destination)


def test_a_web_server_is_not_taken_for_an_empty_bucket_or_a_table(place, wire):
    wire.interfere = lambda *_: Response("<html>Welcome</html>")
    for job in (
        lambda: scan("s3://bucket"),
        lambda: signature("s3://bucket/key"),
        lambda: scan(place().put({"a": b"x"}).url, catalog="dynamodb://table"),
    ):
        with pytest.raises(SetupError, match="does not answer as"):
            job()


def test_a_source_of_one_part_is_copied_without_a_range(place, wire, small_parts):
    source, destination = place("s3"), place("s3")
    source.put_in_parts("small", noise(500), 1000)
    ranged = "HTTP_X_AMZ_COPY_SOURCE_RANGE"
    wire.interfere = lambda request, _: refusal(400, "InvalidRequest") if ranged in request.environ else None
    assert not migrate(source.url, destination.url).skipped
    assert destination.head("small")["ETag"] == source.head("small")["ETag"]


@pytest.mark.parametrize(("bucket", "cause"), [("b--use1-az4--x-s3", "directory bucket"), ("paid", "requester-pays")])
def test_directory_and_requester_pays_buckets_are_refused(place, wire, bucket, cause):
    local, url = place().put({"a": b"x"}).url, f"s3://{bucket}/data"
    wire.interfere = lambda *_: refusal(403, "AccessDenied")
    for job in (scan, signature, verify, lambda to: migrate(local, to), lambda source: migrate(source, local)):
        with pytest.raises(DedupError, match=cause):
            job(url)
    assert bool(wire.requests) == (bucket == "paid")


def test_a_prefix_or_key_that_is_not_utf8_is_refused(place):
    odd = f"{place('s3').url}/caf\udce9"
    for job in (scan, signature, verify, lambda name: migrate(place().put({"a": b"x"}).url, name)):
        with pytest.raises(SetupError, match="not UTF-8"):
            job(odd)
