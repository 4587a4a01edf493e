"""A catalog in a DynamoDB table, for workers on any number of machines."""

import hashlib
import heapq
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from torch_dedup.errors import PeerError, SetupError
from torch_dedup.files import aws
from torch_dedup.files.catalogs.base import COLUMNS, FILES_SCHEMA, FORMAT, Catalog, Row, newer_format
from torch_dedup.threads import map_ahead

Item = dict[str, dict[str, Any]]

INDEX = "file_hash-created_at"
_KEY_BYTES = 2048
_NUMBERS = ("size", "probed")
# A partition of the index takes about 1,000 writes a second, and empty files come by the million.
_EMPTY = (f"sha256:{hashlib.sha256().hexdigest()}", f"crc64nvme:{0:016x}")
_EMPTY_SHARDS = 16
_TABLE_KEY = [{"AttributeName": "location", "KeyType": "HASH"}]
_INDEX_KEY = [
    {"AttributeName": "file_hash", "KeyType": "HASH"},
    {"AttributeName": "created_at", "KeyType": "RANGE"},
]


def _key(name: bytes) -> Item:
    """A location is its own key, unless it is too long or not UTF-8. None starts with "#"."""
    text = name.decode(errors="ignore")
    if len(name) > _KEY_BYTES or text.encode() != name:
        text = f"#long/{hashlib.sha256(name).hexdigest()}"
    return {"location": {"S": text}}


def _item(row: Row) -> Item:
    item = _key(row[0])
    if item["location"]["S"].startswith("#"):
        item["location_bytes"] = {"B": row[0]}
    for name, value in zip(COLUMNS[1:], row[1:], strict=True):
        if value is not None:
            item[name] = {"N" if name in _NUMBERS else "S": str(value)}
    if row[4] in _EMPTY:
        item["file_hash"]["S"] += f"#{hashlib.sha256(row[0]).digest()[0] % _EMPTY_SHARDS}"
    return item


def _row(item: Item) -> Row:
    values = {name: int(value["N"]) if "N" in value else value.get("S") for name, value in item.items()}
    values["location"] = item.get("location_bytes", {}).get("B") or item["location"]["S"].encode()
    if "file_hash" in item:
        values["file_hash"] = item["file_hash"]["S"].partition("#")[0]
    return tuple(values.get(name) for name in COLUMNS)


def _batches(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    items = iter(items)
    while batch := list(islice(items, size)):
        yield batch


class DynamoCatalog(Catalog):
    def __init__(self, table: str, *, create: bool) -> None:
        self._table, self._name = table, f"dynamodb://{table}"
        self._client = aws.client("dynamodb")
        self._index = self._find_index(create)
        found = self.read("format")
        if found is None and not self._call("scan", Limit=1, ConsistentRead=True)["Items"]:
            self.swap("format", None, str(FORMAT))
        found = found or self.read("format")
        if found is None:
            raise SetupError(
                f"{self._name} holds another program's items, which a scan would overwrite. Name a new table, "
                "and pass --create-table."
            )
        if found != str(FORMAT):
            raise newer_format(self._name, found)

    def _call(self, operation: str, *, expect: str = "", **parameters: Any) -> Any:
        """The answer, or None for the error that is expected."""
        if not operation.startswith("batch"):
            parameters["TableName"] = self._table
        try:
            return aws.call(self._client, operation, parameters)
        except (aws.ClientError, aws.BotoCoreError) as error:
            if expect and isinstance(error, aws.ClientError) and aws.code(error) == expect:
                return None
            raise aws.unreachable(self._name, error) from error

    def _find_index(self, create: bool) -> str:
        for _ in range(600):
            answer = self._call("describe_table", expect="ResourceNotFoundException")
            if answer and answer["Table"]["TableStatus"] != "CREATING":
                break
            if answer:
                time.sleep(0.5)
            elif create:
                self._create()
            else:
                raise SetupError(
                    f"There is no table {self._name} in this region. Pass --create-table (create_table=True) "
                    "to a scan or migration to create it."
                )
        else:
            raise PeerError(f"{self._name} is still being created. Run again when it is active.")
        table = answer["Table"]
        indexes = [i["IndexName"] for i in table.get("GlobalSecondaryIndexes", ()) if i["KeySchema"] == _INDEX_KEY]
        if table["KeySchema"] != _TABLE_KEY or not indexes:
            raise SetupError(
                f"{self._name} is not a catalog: it needs the key `location`, and an index on `file_hash` sorted "
                "by `created_at`. Name a new table, and pass --create-table."
            )
        return str(indexes[0])

    def _create(self) -> None:
        self._call(
            "create_table",
            expect="ResourceInUseException",
            KeySchema=_TABLE_KEY,
            AttributeDefinitions=[
                {"AttributeName": key["AttributeName"], "AttributeType": "S"} for key in _TABLE_KEY + _INDEX_KEY
            ],
            GlobalSecondaryIndexes=[
                {"IndexName": INDEX, "KeySchema": _INDEX_KEY, "Projection": {"ProjectionType": "KEYS_ONLY"}}
            ],
            BillingMode="PAY_PER_REQUEST",
        )

    def _pages(self, operation: str, **parameters: Any) -> Iterator[Item]:
        while True:
            page = self._call(operation, **parameters)
            yield from page["Items"]
            if "LastEvaluatedKey" not in page:
                return
            parameters["ExclusiveStartKey"] = page["LastEvaluatedKey"]

    def _until_processed(self, operation: str, request: Any, unprocessed: str) -> list[Item]:
        items: list[Item] = []
        stalls = 0
        while stalls < aws.ATTEMPTS:
            answer = self._call(operation, RequestItems={self._table: request})
            items += answer.get("Responses", {}).get(self._table, ())
            left = answer.get(unprocessed, {}).get(self._table)
            if not left:
                return items
            stalls = stalls + 1 if left == request else 0
            request = left
            aws.back_off(stalls)
        raise PeerError(f"{self._name} keeps throttling. Raise its capacity, and run again.")

    def _write(self, requests: Iterable[dict[str, Any]]) -> None:
        def write(batch: list[dict[str, Any]]) -> None:
            self._until_processed("batch_write_item", batch, "UnprocessedItems")

        for _ in map_ahead(write, _batches(requests, 25), threads=8):
            pass

    def _get(self, keys: Iterable[Item]) -> Iterator[Row]:
        for batch in _batches(keys, 100):
            order = {key["location"]["S"]: key for key in batch}
            request = {"Keys": list(order.values()), "ConsistentRead": True}
            items = self._until_processed("batch_get_item", request, "UnprocessedKeys")
            found = {item["location"]["S"]: item for item in items if "probed" in item}
            yield from (_row(found[name]) for name in order if name in found)

    def attach(self, db: sqlite3.Connection) -> None:
        if not db.execute("SELECT 1 FROM pragma_database_list WHERE name = 'catalog'").fetchall():
            db.executescript(f"ATTACH '' AS catalog; CREATE TABLE catalog.files {FILES_SCHEMA}")
        items = self._pages("scan", ConsistentRead=True, FilterExpression="attribute_exists(probed)")
        with db:
            db.execute("BEGIN")
            db.execute("DELETE FROM catalog.files")
            db.executemany(f"INSERT INTO catalog.files VALUES ({','.join('?' * len(COLUMNS))})", map(_row, items))

    def may_have_changed(self, db: sqlite3.Connection) -> bool:
        return True

    def save(self, db: sqlite3.Connection, query: str) -> None:
        self._write({"PutRequest": {"Item": _item(row)}} for row in db.execute(query))

    def forget(self, db: sqlite3.Connection, query: str) -> None:
        self._write({"DeleteRequest": {"Key": _key(location)}} for (location,) in db.execute(query))

    def get(self, locations: Sequence[bytes]) -> list[Row]:
        return list(self._get(map(_key, locations)))

    def group(self, file_hash: str) -> Iterator[Row]:
        values = [f"{file_hash}#{shard}" for shard in range(_EMPTY_SHARDS)] if file_hash in _EMPTY else [file_hash]
        shards = [
            self._pages(
                "query",
                IndexName=self._index,
                KeyConditionExpression="file_hash = :hash",
                ExpressionAttributeValues={":hash": {"S": value}},
            )
            for value in values
        ]
        hints = heapq.merge(*shards, key=lambda item: item["created_at"]["S"])
        # The index may lag, so the table has the last word.
        return (row for row in self._get({"location": hint["location"]} for hint in hints) if row[4] == file_hash)

    def read(self, key: str) -> str | None:
        item = self._call("get_item", Key=_key(f"#{key}".encode()), ConsistentRead=True).get("Item")
        return item["election"]["S"] if item else None

    def swap(self, key: str, old: str | None, new: str) -> bool:
        expected = "attribute_not_exists(election)" if old is None else "election = :old"
        answer = self._call(
            "put_item",
            expect="ConditionalCheckFailedException",
            Item=_key(f"#{key}".encode()) | {"election": {"S": new}},
            # With the second clause, a write that is retried after its answer was lost still succeeds.
            ConditionExpression=f"{expected} OR election = :new",
            ExpressionAttributeValues={":new": {"S": new}} | ({} if old is None else {":old": {"S": old}}),
        )
        return answer is not None

    def close(self) -> None:
        self._client.close()
