import json
import shutil
import sqlite3
import uuid
from pathlib import Path

import boto3
import pytest
from werkzeug.wrappers import Response

from tests.files.helpers import assert_migrated, expected_groups, found_groups, sample_tree, sha256
from torch_dedup.errors import LogError, PeerError, SetupError
from torch_dedup.files import duplicates, migrate, restore, scan, verify
from torch_dedup.files.catalogs import open_catalog

SAMPLE = Path(__file__).parent / "version_1"


def answer(content, status=200):
    return Response(json.dumps(content), status, content_type="application/x-amz-json-1.0")


def test_a_swap_succeeds_only_from_the_current_value(catalog):
    one, other = open_catalog(catalog), open_catalog(catalog)
    key = "k" * 3000
    assert one.read(key) is None
    assert not one.swap(key, "old", "a")
    assert one.swap(key, None, "a")
    assert not other.swap(key, None, "b")
    assert not other.swap(key, "b", "c")
    assert other.swap(key, "a", "c")
    assert one.read(key) == "c"
    one.close()
    other.close()


@pytest.mark.parametrize("content", [b"same", b""])
def test_a_group_is_listed_oldest_first_through_every_page(place, catalog, wire, monkeypatch, content):
    def short_pages(request, forward):
        if request.operation in ("Query", "Scan"):
            return forward(json.dumps(json.loads(request.body) | {"Limit": 4}).encode())

    wire.interfere = short_pages
    source = place()
    for day, names in enumerate(("xyz", "abcdefghij"), 1):
        monkeypatch.setattr("torch_dedup.files.inventory._now", lambda day=day: f"2030-01-0{day}T00:00:00Z")
        scan(source.put(dict.fromkeys(names, content)).url, catalog=catalog)
    names = [member.location[-1] for member in duplicates(sha256(content), catalog=catalog)]
    assert (sorted(names[:3]), sorted(names[3:])) == (list("xyz"), list("abcdefghij"))
    assert scan(source.url, catalog=catalog).bytes_read == 0


def test_the_table_is_created_only_on_request_with_the_known_key_and_index(place, wire):
    source, table = place().put(dict.fromkeys(map(str, range(20)), b"")), f"t{uuid.uuid4().hex}"
    with pytest.raises(SetupError, match="--create-table"):
        scan(source.url, catalog=f"dynamodb://{table}")
    for _ in range(2):
        scan(source.url, catalog=f"dynamodb://{table}", create_table=True)
    client = boto3.Session().client("dynamodb")
    described = client.describe_table(TableName=table)["Table"]
    keys = described["KeySchema"] + described["GlobalSecondaryIndexes"][0]["KeySchema"]
    assert [key["AttributeName"] for key in keys] == ["location", "file_hash", "created_at"]
    # Empty files are spread over the index's partitions.
    assert len({item["file_hash"]["S"] for item in client.scan(TableName=table)["Items"] if "file_hash" in item}) > 4

    client.create_table(
        TableName=f"{table}-theirs",
        KeySchema=[{"AttributeName": "id", "KeyType": "HASH"}],
        AttributeDefinitions=[{"AttributeName": "id", "AttributeType": "S"}],
        BillingMode="PAY_PER_REQUEST",
    )
    with pytest.raises(SetupError, match="not a catalog"):
        scan(source.url, catalog=f"dynamodb://{table}-theirs", create_table=True)
    client.delete_item(TableName=table, Key={"location": {"S": "#format"}})
    with pytest.raises(SetupError, match="another program's items"):
        scan(source.url, catalog=f"dynamodb://{table}")


def test_unprocessed_items_throttling_and_lost_answers_lose_nothing(place, wire, new_catalog, no_backoff):
    catalog, files = new_catalog("dynamodb"), sample_tree() | {f"n/{i}": b"many" for i in range(110)}
    source, destination, seen = place().put(files), place(), set()

    def interfere(request, forward):
        if request[::3] not in seen:
            seen.add(request[::3])
            if request.operation == "PutItem":
                forward()
            return answer({"__type": "ProvisionedThroughputExceededException"}, 400)
        if request.operation.startswith("Batch"):
            [(table, asked)] = json.loads(request.body)["RequestItems"].items()
            writing = request.operation == "BatchWriteItem"
            items = asked if writing else asked["Keys"]
            assert len(items) <= (25 if writing else 100)
            cut = max(len(items) * 2 // 3, 4)
            done, left = (part if writing else asked | {"Keys": part} for part in (items[:cut], items[cut:]))
            content = json.loads(forward(json.dumps({"RequestItems": {table: done}}).encode()).data)
            name = "UnprocessedItems" if writing else "UnprocessedKeys"
            return answer(content | ({name: {table: left}} if items[cut:] else {}))

    wire.interfere = interfere
    assert migrate(source.url, destination.url, catalog=catalog).copied == 8
    assert_migrated(files, source, destination)
    assert len(list(duplicates(source.path / "n/0", catalog=catalog))) == 110
    assert scan(source.url, catalog=catalog).bytes_read == 0


def test_a_table_that_never_takes_the_items_is_an_error(place, wire, new_catalog, no_backoff):
    catalog = new_catalog("dynamodb")

    def interfere(request, _):
        if request.operation == "BatchWriteItem":
            return answer({"UnprocessedItems": json.loads(request.body)["RequestItems"]})

    wire.interfere = interfere
    with pytest.raises(PeerError, match="keeps throttling"):
        scan(place().put({"a": b"x"}).url, catalog=catalog)


def test_scans_and_migrations_never_consult_the_index_and_read_consistently(place, wire, new_catalog):
    catalog, files = new_catalog("dynamodb"), sample_tree()
    source, destination = place().put(files), place()
    assert found_groups(scan(source.url, catalog=catalog), source) == expected_groups(files)
    migrate(source.url, destination.url, catalog=catalog)
    assert_migrated(files, source, destination)
    reads = [request for request in wire.requests if request.operation in ("GetItem", "BatchGetItem", "Scan", "Query")]
    assert reads
    assert all(
        b'"ConsistentRead": true' in r.body.replace(b'":t', b'": t') and b"IndexName" not in r.body for r in reads
    )


def test_an_index_that_lags_never_makes_a_group_wrong(place, wire, new_catalog):
    catalog, source, frozen = new_catalog("dynamodb"), place().put(dict.fromkeys("abc", b"same")), []

    def lagging(request, forward):
        if request.operation == "Query":
            frozen.append(forward().data)
            return answer(json.loads(frozen[0]))

    wire.interfere = lagging
    scan(source.url, catalog=catalog)
    assert len(list(duplicates(source.path / "a", catalog=catalog))) == 3
    source.put({"b": b"else", "d": b"same"}).delete("c")
    scan(source.url, catalog=catalog)
    assert [member.location[-1] for member in duplicates(source.path / "d", catalog=catalog)] == ["a", "d"]


def test_a_catalog_of_a_later_format_is_refused(place, catalog):
    source = place().put({"a": b"x"})
    scan(source.url, catalog=catalog)
    if catalog.startswith("dynamodb"):
        open_catalog(catalog).swap("format", "1", "2")
    else:
        db = sqlite3.connect(catalog)
        db.execute("PRAGMA user_version = 2")
        db.close()
    with pytest.raises(LogError, match="has format 2"):
        scan(source.url, catalog=catalog)


@pytest.mark.parametrize("kind", ["sqlite", "dynamodb"])
def test_a_catalog_and_a_destination_of_version_1_still_serve(place, new_catalog, kind):
    catalog, destination, target = new_catalog(kind), place(), place()
    shutil.copytree(SAMPLE / "destination", destination.path)
    if kind == "sqlite":
        shutil.copyfile(SAMPLE / "catalog.sqlite", catalog)
    else:
        client = boto3.Session().client("dynamodb")
        for line in (SAMPLE / "dynamodb.jsonl").read_text().splitlines():
            client.put_item(TableName=catalog.removeprefix("dynamodb://"), Item=json.loads(line))
    group = duplicates("s3://sample/data/a.txt", catalog=catalog)
    assert sorted(member.location for member in group) == ["s3://sample/data/a.txt", "s3://sample/data/sub/b.txt"]
    assert not list(verify(destination.url).problems)
    restore(destination.url, target.url)
    assert target.everything() == {"a.txt": b"same", "sub/b.txt": b"same", "c.txt": b"else"}
    # The seats of version 1 lead to its copies.
    assert migrate(place().put({"x": b"same", "y": b"else"}).url, destination.url, catalog=catalog).copied == 0
