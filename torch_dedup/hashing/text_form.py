"""The form into which `normalized_text` brings text, for its Python and its Arrow path."""

import dataclasses
import unicodedata
from typing import Literal

from torch_dedup.errors import DigestError
from torch_dedup.hashing.keys import Field


@dataclasses.dataclass(frozen=True)
class TextForm:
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


def not_text() -> DigestError:
    return DigestError(
        "normalized_text found bytes, not text. Decode them in the source, or in a key function: "
        'key=lambda record: normalized_text()(record["txt"].decode()).'
    )
