"""Printing users' data."""


def printable(text: str) -> str:
    """The text with control and other invisible characters escaped, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
