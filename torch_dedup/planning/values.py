"""The base of the small objects that are made for every batch."""

from msgspec import Struct


class Value(Struct, array_like=True, gc=False):
    """Thousands wait at a time. As named tuples, they would cost the garbage collector more than all the planning.

    The collector does not look into these, so they must never be part of a reference cycle.
    """
