"""Printing users' data, counts and sizes."""


def printable(text: str) -> str:
    """The text with control and other invisible characters escaped, so that it cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(number: int, one: str, many: str = "") -> str:
    """Such as `1 file` or `2,048 files`. `many` is for a plural that takes more than an s."""
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def byte_size(size: float) -> str:
    """Such as `512 B` or `1.5 MB`, in powers of 1,000."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} PB"
