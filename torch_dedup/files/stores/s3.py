"""Objects on S3 or a compatible server."""

import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from threading import Event
from typing import Any, TypeVar

from torch_dedup.errors import DedupError, SetupError
from torch_dedup.files import aws
from torch_dedup.files.entry import Changed, Entry, FileError, encode
from torch_dedup.files.locations import inside
from torch_dedup.files.signatures import ALGORITHMS, Hasher, signatures_of
from torch_dedup.files.stores.base import CHUNK_BYTES, Attributes, Collided, Missing, OnOther, Store, Taken
from torch_dedup.threads import map_ahead

T = TypeVar("T")

UPLOAD_PART_BYTES = 8 << 20
COPY_PART_BYTES = 512 << 20
COPY_OBJECT_LIMIT = 5 * 10**9
_MOST_PARTS = 10_000
_KEY_BYTES = 1024
# CopyObject carries these over by itself, and a copy in parts does not.
_HEADERS = (
    "CacheControl",
    "ContentDisposition",
    "ContentEncoding",
    "ContentLanguage",
    "ContentType",
    "Metadata",
)
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")  # How their names end, and those of their access points.
_DENIED = ("AccessDenied", "403")
# No other object would fare better.
_FATAL = ("NoSuchBucket", "InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")


class Refused(FileError):
    def __init__(self, error: Any) -> None:
        self.code = aws.code(error)
        if self.code in ("InvalidObjectState", "ObjectNotInActiveTierError"):
            super().__init__("is archived; restore it on S3, then run again")
        else:
            # S3 gives no other sign that a bucket wants to be paid, and we agree to no charges on a user's behalf.
            hint = " (as it does for a requester-pays bucket, which is not supported)" * (self.code in _DENIED)
            super().__init__(f"S3 answered {self.code}: {error.response.get('Error', {}).get('Message')}{hint}")


def _address(location: str) -> dict[str, str]:
    bucket, _, key = location.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def _version(description: dict[str, Any]) -> str:
    # The ETag alone would not tell two contents with one MD5 apart. HEAD gives whole seconds.
    return f"{int(description['LastModified'].timestamp())}:" + str(description["ETag"]).strip('"')


def etag(entry: Entry) -> str:
    return entry.version.partition(":")[2]


def stored_signatures(head: dict[str, Any]) -> dict[str, str]:
    """The checksums that cover the whole content. Composite ones depend on the part size."""
    tag = head["ETag"].strip('"')
    whole = head.get("ChecksumType", "COMPOSITE" if "-" in tag else "FULL_OBJECT") == "FULL_OBJECT"
    found = {
        algorithm: b64decode(value).hex()
        for algorithm in ALGORITHMS
        if (value := head.get(f"Checksum{algorithm.upper()}"))
        and "-" not in value
        and (algorithm == "crc64nvme" or (whole and ("-" not in tag or algorithm.startswith("crc"))))
    }
    keyed = head.get("ServerSideEncryption", "AES256") != "AES256" or "SSECustomerAlgorithm" in head
    if re.fullmatch("[0-9a-f]{32}", tag) and not keyed:
        found.setdefault("md5", tag)
    return found


def _checksum(signatures: dict[str, str]) -> dict[str, str]:
    [(algorithm, value)] = signatures.items()
    name = "ContentMD5" if algorithm == "md5" else f"Checksum{algorithm.upper()}"
    return {name: b64encode(bytes.fromhex(value)).decode()}


def _regrouped(chunks: Iterable[bytes], size: int) -> Iterator[bytes]:
    held = bytearray()
    for chunk in chunks:
        held += chunk
        while len(held) >= size:
            yield bytes(held[:size])
            del held[:size]
    if held:
        yield bytes(held)


class S3Store(Store):
    def __init__(self, stop: Event) -> None:
        super().__init__(stop)
        self._client = aws.client("s3")

    def _call(self, operation: str, **parameters: Any) -> Any:
        if parameters["Bucket"].endswith(_DIRECTORY_BUCKETS):
            raise SetupError(
                f"s3://{parameters['Bucket']} is a directory bucket (S3 Express One Zone), whose listings and "
                "ETags follow other rules. Use a general purpose bucket."
            )
        try:
            return aws.call(self._client, operation, parameters)
        except aws.ClientError as error:
            if aws.code(error) in _FATAL:
                raise aws.unreachable(f"s3://{parameters['Bucket']}", error) from error
            if aws.code(error) == "ConditionalRequestConflict":
                raise Collided("another writer kept using the same key; run again") from error
            raise Refused(error) from error
        except aws.BotoCoreError as error:
            raise aws.unreachable(f"s3://{parameters['Bucket']}", error) from error

    def _page(self, bucket: str, **parameters: Any) -> Any:
        try:
            return self._call("list_objects_v2", Bucket=bucket, **parameters)
        except Refused as error:
            raise aws.unreachable(f"s3://{bucket}/{parameters['Prefix']}", error) from error

    def walk(self, root: str, on_other: OnOther) -> Iterator[tuple[bytes, int, str]]:
        bucket, prefix = _address(inside(root)).values()
        page = self._page(bucket, Prefix=prefix)
        if prefix and not page.get("Contents") and not page.get("IsTruncated"):
            first = self._page(bucket, Prefix=prefix[:-1], MaxKeys=1).get("Contents")
            if not first or first[0]["Key"] != prefix[:-1]:
                raise Missing(f"There is no object at or under {root}. Give a whole folder name or key.")
            page = {"Contents": first}
        while True:
            for item in page.get("Contents", ()):
                location = f"s3://{bucket}/{item['Key']}"
                if location.endswith("/") and not item["Size"]:
                    on_other(location, "folder", None)
                else:
                    yield encode(location), item["Size"], _version(item)
            if not page.get("IsTruncated"):
                return
            page = self._page(bucket, Prefix=prefix, ContinuationToken=page["NextContinuationToken"])

    def stat(self, location: str) -> Entry | None:
        try:
            head = self._call("head_object", **_address(location), ChecksumMode="ENABLED")
        except Refused as error:
            if error.code in ("404", "NoSuchKey"):
                return None
            raise
        return Entry(location, head["ContentLength"], _version(head), stored_signatures(head))

    def read(self, entry: Entry, limit: int | None = None) -> Iterator[bytes]:
        done, end, failures = 0, min(entry.size, limit or entry.size), 0
        while done < end:
            span = {"Range": f"bytes={done}-{end - 1}"} if done or end < entry.size else {}
            answer = self._pinned("get_object", entry, **span)
            with closing(answer["Body"]) as body:
                if _version(answer) != entry.version or answer["ContentLength"] != end - done:
                    raise Changed
                try:
                    for chunk in body.iter_chunks(CHUNK_BYTES):
                        done, failures = done + len(chunk), 0
                        self.count(len(chunk))
                        yield chunk
                        self.check_stop()
                except aws.BROKEN_OFF as error:
                    # botocore retries requests, but not a body that breaks off.
                    failures += 1
                    if failures == 5:
                        raise FileError(f"its download kept breaking off: {error}") from error

    def _pinned(self, operation: str, entry: Entry, **parameters: Any) -> Any:
        try:
            return self._call(operation, **_address(entry.location), IfMatch=f'"{etag(entry)}"', **parameters)
        except Refused as error:
            if error.code in ("PreconditionFailed", "412", "NoSuchKey", "404"):
                raise Changed from error
            raise

    def can_hold(self, root: str, path: str) -> bool:
        try:
            return 0 < len(_address(inside(root) + path)["Key"].encode()) <= _KEY_BYTES
        except UnicodeEncodeError:
            return False

    def create_folder(self, root: str, path: str, mode: int | None) -> None:
        # Only a folder that was a marker on S3, and so has no mode, becomes one.
        if mode is None and _address(inside(root) + path)["Key"]:
            with suppress(Taken):
                self.create(root, path, [], 0, "md5", Attributes())

    def create(
        self, root: str, path: str, chunks: Iterable[bytes], size: int, algorithm: str, attributes: Attributes
    ) -> Entry:
        location = inside(root) + path
        address = _address(location)
        whole, asked = Hasher([algorithm]), _asking_for(algorithm)
        unchecked = Event()

        def checked_call(operation: str, checksum: dict[str, str], **parameters: Any) -> Any:
            answer = self._call(operation, **parameters, **asked, **checksum)
            if asked and not checksum.items() <= answer.items():
                unchecked.set()  # The server does not know this algorithm.
            return answer

        def put() -> Any:
            body = b"".join(chunks)
            whole.update(body)
            checksum = _checksum(whole.signatures())
            return checked_call("put_object", checksum, **address, Body=body, IfNoneMatch="*")

        def parts() -> Iterator[bytes]:
            for body in _regrouped(chunks, max(UPLOAD_PART_BYTES, -(-size // _MOST_PARTS))):
                whole.update(body)
                yield body

        def send(body: bytes, part: dict[str, Any]) -> dict[str, Any]:
            checksum = _checksum(signatures_of([body], [algorithm]))
            answer = checked_call("upload_part", checksum, **part, Body=body)
            return {"ETag": answer["ETag"]} | ({} if algorithm == "md5" else checksum)

        def upload() -> Any:
            def total() -> dict[str, str]:
                return _checksum(whole.signatures()) if algorithm.startswith("crc") else {}

            return self._in_parts(address, _in_parts_with(algorithm), parts(), send, total)

        made = self._write(location, size, put if size <= UPLOAD_PART_BYTES else upload)
        if unchecked.is_set() and algorithm not in made.signatures:
            made.learn(signatures_of(self.read(made), [algorithm]))
        if made.differs_from(whole.signatures()):
            raise FileError(f"its copy {location} has another checksum; delete that copy, and run again")
        return made

    def copy(self, entry: Entry, location: str, algorithm: str) -> Entry:
        """Copies on the server. The caller compares the result with `entry`."""
        address = _address(location)
        source = {"CopySource": _address(entry.location), "CopySourceIfMatch": f'"{etag(entry)}"'}
        count = etag(entry).partition("-")[2]

        def at_once() -> Any:
            asked = _asking_for(algorithm)
            return self._call("copy_object", **address, **source, **asked, IfNoneMatch="*")

        def send(span: tuple[int, int], part: dict[str, Any]) -> dict[str, Any]:
            # S3 refuses a range for a source of 5 MB or less.
            ranged = {} if span == (0, entry.size - 1) else {"CopySourceRange": "bytes={}-{}".format(*span)}
            answer = self._call("upload_part_copy", **part, **source, **ranged)
            return {k: v for k, v in answer["CopyPartResult"].items() if v and k != "LastModified"}

        def in_parts() -> Any:
            head = self._pinned("head_object", entry)
            headers = {name: head[name] for name in _HEADERS if head.get(name)}
            step = max(COPY_PART_BYTES, -(-entry.size // _MOST_PARTS))
            if count:
                # In the source's own parts the copy gets the source's ETag, which verifies it unread.
                with suppress(Refused):
                    first = self._pinned("head_object", entry, PartNumber=1)["ContentLength"]
                    if first and str(-(-entry.size // first)) == count:
                        step = first
            spans = [(start, min(start + step, entry.size) - 1) for start in range(0, entry.size, step)]
            try:
                return self._in_parts(address, headers | _in_parts_with(algorithm), spans, send, dict)
            except Refused as error:
                # Some servers compute no checksum for a copied part.
                if error.code not in ("InvalidArgument", "InvalidRequest", "InvalidPart", "NotImplemented"):
                    raise
                return self._in_parts(address, headers, spans, send, dict)

        parted = entry.size > COPY_OBJECT_LIMIT or (count and entry.size)
        return self._write(location, entry.size, in_parts if parted else at_once)

    def _write(self, location: str, size: int, write: Callable[[], Any]) -> Entry:
        # Some servers ignore If-None-Match.
        if self.stat(location):
            raise Taken("something else is there")
        try:
            answer = write()
        except Refused as error:
            if error.code in ("PreconditionFailed", "NoSuchKey"):
                raise Taken("something else is there") if self.stat(location) else Changed() from error
            raise
        made = self.stat(location)
        if not made or made.size != size or etag(made) != answer.get("CopyObjectResult", answer)["ETag"].strip('"'):
            raise Collided(f"its copy {location} was replaced as soon as it was written; run again")
        return made

    def _in_parts(
        self,
        address: dict[str, str],
        options: dict[str, Any],
        pieces: Iterable[T],
        send: Callable[[T, dict[str, Any]], dict[str, Any]],
        total: Callable[[], dict[str, str]],
    ) -> Any:
        upload = address | {"UploadId": self._call("create_multipart_upload", **address, **options)["UploadId"]}

        def numbered(item: tuple[int, T]) -> dict[str, Any]:
            self.check_stop()
            return send(item[1], upload | {"PartNumber": item[0]}) | {"PartNumber": item[0]}

        try:
            parts = list(map_ahead(numbered, enumerate(pieces, 1), threads=3))
            kind = {"ChecksumType": options["ChecksumType"]} if "ChecksumType" in options else {}
            return self._call(
                "complete_multipart_upload",
                **upload,
                **kind,
                **total(),
                MultipartUpload={"Parts": parts},
                IfNoneMatch="*",
            )
        except BaseException:
            with suppress(DedupError):
                self._call("abort_multipart_upload", **upload)
            raise


def _asking_for(algorithm: str) -> dict[str, str]:
    # MD5 needs no asking: it is the ETag.
    return {} if algorithm == "md5" else {"ChecksumAlgorithm": algorithm.upper()}


def _in_parts_with(algorithm: str) -> dict[str, str]:
    return _asking_for(algorithm) | ({"ChecksumType": "FULL_OBJECT"} if algorithm.startswith("crc") else {})
