"""Refuses records that a resume could not recognise."""

from collections.abc import Callable

from torch_dedup.errors import SetupError
from torch_dedup.hashing.naming import describe_key_and_code, other_code
from torch_dedup.sources.samples import Finding, Sample, compare, gained_or_lost_a_field
from torch_dedup.transport.messages import Resume
from torch_dedup.worker.options import Input


def check_stable(input: Input, first: Sample, second: Sample) -> None:
    if first.keys != second.keys:
        raise SetupError(
            f"Records of {_name(input)} were read twice, and their keys differed. No duplicate would be found, and a "
            "resume would train on everything again. Usually the source augments or draws at random, as in "
            "__getitem__: move that into transform=, or name the fields that stay the same in key=."
        )


def check_meaning(input: Input, saved: Resume, now: Sample, is_stream: bool, again: Callable[[], Sample]) -> None:
    """The set holds digests from before. They must be what the same records would give now."""
    findings = [compare(earlier, now) for earlier in ([saved.sample] if saved.sample else saved.retired_samples)]
    if Finding.PARTLY_SAME in findings and saved.is_mid_pass:
        check_stable(input, now, again())  # Either the data was edited once, or it changes at every reading.
    has_other_keys = Finding.OTHER_KEYS in findings
    if saved.key and Finding.SAME not in findings:
        has_other_keys |= other_code(saved.key, describe_key_and_code(input.key))
    if saved.sample and input.key is None and not is_stream:  # A stream may simply begin with another shard.
        has_other_keys |= gained_or_lost_a_field(saved.sample, now)
    if has_other_keys:
        cause = "The key function has changed. Restore it"
        if not callable(input.key):
            cause = "Their fields or types have changed. Read the earlier ones (for files, with columns= and schema=)"
        raise SetupError(
            f"The records of {_name(input)} no longer have the keys that they were trained under, so all would be "
            f"trained on again. {cause}, or load only the weights and start a new run."
        )


def _name(input: Input) -> str:
    return f"source {input.name!r}" if input.name else "the source"
