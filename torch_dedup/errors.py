"""The errors that users can mend. Each message names the cause and the remedy."""


class DedupError(Exception):
    """The base of this package's own errors; the command line prints these on one line."""


class SetupError(DedupError, ValueError):
    """A set-up in which records could be lost or repeated."""


class DigestError(DedupError, ValueError):
    """A record or key that has no digest."""


class SourceError(DedupError, ValueError):
    """A source that cannot be read as it stands."""


class LogError(DedupError, RuntimeError):
    """A log or saved state that is damaged, missing, or made for another key."""


class PeerError(DedupError, RuntimeError):
    """Another rank or worker failed, or did not arrive."""


def stray_stop_iteration(where: str) -> SourceError:
    """For user code that raised StopIteration, which a loop around it would take for the end of the data."""
    return SourceError(
        f"{where} raised StopIteration, which would end the data early. Usually a next() in it found nothing: "
        "give that a default, or leave such records out with filter=."
    )
