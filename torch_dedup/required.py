"""Checks that another library is of a supported version, and still has the private names that we use."""

from collections.abc import Iterable
from operator import attrgetter
from types import ModuleType

from packaging.version import Version

from torch_dedup.errors import SetupError


def require_version(library: ModuleType, oldest: str, too_new: str) -> None:
    """Raise unless `oldest` <= the library's version < `too_new`."""
    if not Version(oldest) <= Version(Version(library.__version__).base_version) < Version(too_new):
        name = library.__name__.partition(".")[0]
        raise SetupError(
            f"torch_dedup cannot be exact under {name} {library.__version__}. Install a version that it "
            f"supports: pip install '{name}>={oldest},<{too_new}'"
        )


def require_names(library: ModuleType, owner: object, names: Iterable[str]) -> None:
    """Raise unless `owner` has each of these attributes. A name may be dotted."""
    for name in names:
        try:
            attrgetter(name)(owner)
        except AttributeError:
            raise missing_name(library, f"{type(owner).__name__}.{name}") from None


def missing_name(library: ModuleType, name: str) -> SetupError:
    package = library.__name__.partition(".")[0]
    return SetupError(
        f"{package} {library.__version__} has no `{name}`, without which torch_dedup cannot be exact. "
        f"Upgrade torch_dedup, or go back to an earlier release of {package}."
    )
