"""A ready key for text that differs only in Unicode form, letter case or white space."""

import dataclasses
import unicodedata
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, Literal

import numpy as np

from torch_dedup.errors import DigestError
from torch_dedup.hashing.format import MAX_DEPTH, too_deep
from torch_dedup.hashing.keys import Field, key_fields, pick
from torch_dedup.hashing.values import fields_of


def normalized_text(
    field: Field | Sequence[Field] | None = None,
    *,
    unicode: Literal["NFKC", "NFC"] | bool | None = "NFKC",
    case: bool = True,
    whitespace: bool = True,
) -> "NormalizedText":
    """A key under which texts are equal if they differ only in Unicode form, letter case or white space.

    All text in `field` (by default, in the record) is normalized, also inside lists and mappings. Other
    values count as they are. Records are not changed.

    Args:
        unicode: "NFC" equates the ways to write one character. "NFKC" also equates look-alikes, such as
            full-width letters with plain ones and x² with x2. False leaves the form alone.
        case: Whether to ignore letter case.
        whitespace: Whether to trim white space, and to count each run of it as one space.
    """
    if callable(field):
        raise DigestError(
            "normalized_text takes field names, not a function. Call it inside your own key function: "
            "key=lambda record: normalized_text()(...)."
        )
    if unicode not in ("NFKC", "NFC", True, False, None):
        raise DigestError(f'unicode= must be "NFKC", "NFC" or False, not {unicode!r}.')
    if not isinstance(case, bool) or not isinstance(whitespace, bool):
        raise DigestError(f"case= and whitespace= must be True or False, not {case!r} and {whitespace!r}.")
    form: Literal["NFKC", "NFC"] | None = "NFC" if unicode == "NFC" else "NFKC" if unicode else None
    return NormalizedText(key_fields(field), form, case, whitespace)


@dataclasses.dataclass(frozen=True)
class NormalizedText:
    """Calling it normalizes one Python record. `digest_batch` does the same to Arrow rows in bulk."""

    fields: tuple[Field, ...] | None
    unicode: Literal["NFKC", "NFC"] | None
    case: bool
    whitespace: bool

    def fold(self, text: str) -> str:
        """Takes away the differences of form and case."""
        if self.unicode:
            text = unicodedata.normalize(self.unicode, text)
        if self.case:
            text = text.casefold()
            if self.unicode:  # Folding can leave a letter and its accent apart.
                text = unicodedata.normalize(self.unicode, text)
        return text

    @property
    def options(self) -> str:
        return f"unicode={self.unicode or False}, case={self.case}, whitespace={self.whitespace}"

    def __call__(self, record: Any) -> Any:
        if self.fields is None:
            value = record
        elif len(self.fields) == 1:
            value = pick(record, self.fields[0])
        else:
            # Named by position, so that fields of other names can match.
            value = {str(place): pick(record, field) for place, field in enumerate(self.fields)}
        if isinstance(value, bytes | bytearray):
            raise not_text()
        return self._normalize(value, 0)

    def _normalize(self, value: Any, depth: int) -> Any:
        if isinstance(value, str):
            text = self.fold(value)
            return " ".join(text.split()) if self.whitespace else text
        if depth > MAX_DEPTH:
            raise too_deep()
        if isinstance(value, Enum):
            return self._normalize(value.value, depth)
        if isinstance(value, np.ndarray) and value.dtype.kind in "OTU":
            return self._normalize(value.tolist(), depth + 1)
        if dataclasses.is_dataclass(value):
            value = fields_of(value)
        if isinstance(value, Mapping):
            return {name: self._normalize(item, depth + 1) for name, item in value.items()}
        if isinstance(value, set | frozenset):
            return {self._normalize(item, depth + 1) if isinstance(item, str) else item for item in value}
        if isinstance(value, list | tuple) and not set(map(type, value)) <= {int, float}:
            return [self._normalize(item, depth + 1) for item in value]
        return value


def not_text() -> DigestError:
    return DigestError(
        "normalized_text found bytes, not text. Decode them in the source, or in a key function: "
        'key=lambda record: normalized_text()(record["txt"].decode()).'
    )
