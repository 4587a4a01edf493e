"""What a key is, and how it picks fields from a record."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from numbers import Integral
from typing import Any, TypeAlias

from torch_dedup.errors import DigestError, stray_stop_iteration

Field: TypeAlias = str | int
Key: TypeAlias = str | int | Sequence[str | int] | Callable[[Any], Any] | None

_CHOICES = "Pass a field's name or index, a list of them, a function of the record, or None for all of it."


def check_key(key: object) -> None:
    """Raises `DigestError` unless `key` is a valid key."""
    key_fields(key)


def key_fields(key: object) -> tuple[Field, ...] | None:
    """The fields that a key lists, or None for a function or the whole record."""
    if type(key) is str:
        return (key,)
    if getattr(key, "__qualname__", None) == "normalized_text" and key.__module__.startswith("torch_dedup."):
        raise DigestError('normalized_text makes a key: pass key=normalized_text() or normalized_text("text").')
    if key is None or callable(key):
        return None
    if isinstance(key, str | Integral):
        return (_field(key),)
    if isinstance(key, set | frozenset):
        raise DigestError("key= is a set, whose order changes from run to run. Pass a list of the fields.")
    if not isinstance(key, Sequence) or isinstance(key, bytes | bytearray):
        raise DigestError(f"key= cannot be of type {type(key).__name__}. {_CHOICES}")
    if not key:
        raise DigestError(f"key= is empty, so all records would be equal. {_CHOICES}")
    return tuple(map(_field, key))


def _field(field: object) -> Field:
    if isinstance(field, str):
        return str.__str__(field)  # The text itself, also of an enum's member.
    if isinstance(field, Integral) and not isinstance(field, bool):
        return int(field)
    raise DigestError(f"key= holds {field!r}, which is not a field's name or index. {_CHOICES}")


def apply_key(key: Callable[[Any], Any], records: Iterable[Any]) -> list[Any]:
    try:
        return [key(record) for record in records]
    except StopIteration as error:
        raise stray_stop_iteration("key=") from error


def pick(record: Any, field: Field) -> Any:
    if isinstance(record, dict | Mapping):
        # Ask first: a defaultdict would make the field up, and keep it.
        if field in record:
            return record[field]
        raise missing_field(field, record)
    if not isinstance(record, str | bytes | bytearray):
        try:
            return record[field]
        except (LookupError, TypeError, ValueError):
            if isinstance(field, str) and hasattr(record, field):
                return getattr(record, field)
    size = f" and length {len(record)}" if isinstance(record, list | tuple) else ""
    raise DigestError(
        f"key= asks for {field!r}, but a record of type {type(record).__name__}{size} has no such field. " + _CHOICES
    )


def missing_field(field: Field, present: Iterable[Any]) -> DigestError:
    names = [repr(name) for name in islice(present, 21)]
    listed = ", ".join(names[:20] + ["..."] * (len(names) > 20)) or "none"
    nested = isinstance(field, str) and "." in field
    remedy = "Dots are not paths: reach a nested field with a function." if nested else "Pass one of those."
    return DigestError(f"key= asks for {field!r}, but the record's fields are: {listed}. {remedy}")
