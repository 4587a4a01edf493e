"""Refuses records that a resume could not recognise."""

from collections.abc import Callable

from torch_dedup.errors import SetupError
from torch_dedup.hashing.naming import describe_key_and_code, other_code
from torch_dedup.sources.samples import Finding, Sample, compare
from torch_dedup.transport.messages import Resume
from torch_dedup.worker.options import Input


def check_stable(input: Input, first: Sample, second: Sample) -> None:
    if first.keys != second.keys:
        raise SetupError(
            f"Records of {_name(input)} were read twice, and their keys differed. No duplicate would be found, and a "
            "resume would train on everything again. Usually the source augments or draws at random, as in "
            "__getitem__: move that into transform=, or name the fields that stay the same in key=."
        )


def check_meaning(input: Input, saved: Resume, now: Sample, sample_again: Callable[[], Sample]) -> None:
    """The set holds digests from before. They must be what the same records would give now."""
    finding = compare(saved.sample, now, input.key is None) if saved.sample else Finding.UNKNOWN
    if finding is Finding.EDITED:  # On purpose, or anew at every reading.
        check_stable(input, now, sample_again())
    has_other_code = other_code(saved.key, describe_key_and_code(input.key))
    if finding is Finding.CHANGED or (finding is not Finding.SAME and has_other_code):
        cause = "The key function has changed. Restore it"
        if not callable(input.key):
            cause = "Their fields or types have changed. Read the earlier ones (for files, with columns= and schema=)"
        raise SetupError(
            f"The records of {_name(input)} no longer have the keys that they were trained under, so all would be "
            f"trained on again. {cause}, or load only the weights and start a new run."
        )


def _name(input: Input) -> str:
    return f"source {input.name!r}" if input.name else "the source"
