"""Reads the records that a user asks about, and digests them as a log did."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torch_dedup.errors import DigestError
from torch_dedup.log.storage import StrPath

if TYPE_CHECKING:
    from torch_dedup.hashing import Key
    from torch_dedup.sources.chunks import Chunk

    Keys = Key | Mapping[str, Key]  # By source, for a `Mix`.


def as_records(records: Iterable[Any] | StrPath) -> Any:
    """Something that can be read once for each key of the logs."""
    from torch_dedup.sources.adapt import is_path
    from torch_dedup.sources.file_source import FileSource

    if isinstance(records, dict):
        raise DigestError("`records` is one record. Put it in a list.")
    if is_path(records):
        return FileSource(records)
    return list(records) if isinstance(records, Iterator) else records


def keyed_sources(records: Any, description: str, given: "Keys") -> list[tuple[Any, "Key"]]:
    """The records, or each source of a mixture, with a key that makes the digests that the log holds."""
    from torch_dedup.sources.mix import Mix

    sources = records.sources if isinstance(records, Mix) else {"": records}
    if not isinstance(given, Mapping):
        return [(source, matching_key(description, given)) for source in sources.values()]
    if given.keys() != sources.keys():
        raise DigestError("key= is a dict, so the records must be a Mix with sources of those names.")
    for key in given.values():
        with suppress(DigestError):
            matching_key(description, key)  # The log describes the key of only one source.
            return [(source, given[name]) for name, source in sources.items()]
    raise DigestError(f"The log's key is {description}, and none in key= is like it. Give the keys that the run had.")


def read_chunks(records: Any) -> Iterator[tuple[str | None, int, "Chunk"]]:
    """Each chunk with its file, if it has one, and the number of its first row there."""
    from torch_dedup.sources.adapt import as_source
    from torch_dedup.sources.base import Shard
    from torch_dedup.sources.file_source import FileSource

    chunks: Iterable[tuple[str | None, Chunk]]
    if isinstance(records, FileSource):
        chunks = ((file.path, chunk) for file, piece in records.pieces() for chunk in records.read_piece(file, piece))
    else:
        chunks = ((None, chunk) for chunk in as_source(records).chunks(Shard(whole=True)))
    rows: Counter[str | None] = Counter()
    for name, chunk in chunks:
        if len(chunk):
            yield name, rows[name], chunk
            rows[name] += len(chunk)


def matching_key(description: str, given: "Key") -> "Key":
    """A key that makes the digests that the described one made."""
    from torch_dedup.hashing import describe_key, key_form
    from torch_dedup.hashing.naming import describe_key_and_code, normalized_like, other_code, parse_key, same_key

    try:
        logged = parse_key(description)
    except DigestError:
        if given is None:
            raise
        if same_key(describe_key(given), description) and not other_code(describe_key_and_code(given), description):
            return given
    else:
        if given is None:
            return logged
        if not callable(given) and hasattr(logged, "fields"):
            given = normalized_like(given, description)
        if key_form(given) == key_form(logged):
            return given
    raise DigestError(
        f"The log's key is {description}, and digests by {describe_key(given)} would never match it. Give "
        "a key of the same form."
    )
