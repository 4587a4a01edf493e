"""Where signatures are kept between scans, and where workers elect copies."""

import os

from torch_dedup.errors import SetupError
from torch_dedup.files.catalogs.base import Catalog
from torch_dedup.files.catalogs.sqlite import SqliteCatalog
from torch_dedup.files.locations import Location


def open_catalog(catalog: Location | None, *, create_table: bool = False, must_exist: bool = False) -> Catalog:
    if catalog is None:
        folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "torch-dedup")
        os.makedirs(folder, 0o700, exist_ok=True)
        catalog = os.path.join(folder, "files.sqlite")
    name = os.fspath(catalog)
    scheme, found, table = name.partition("://")
    if found and scheme.lower() == "dynamodb":
        from torch_dedup.files.catalogs.dynamodb import DynamoCatalog

        return DynamoCatalog(table.removesuffix("/"), create=create_table)
    if not name or (found and scheme.isalnum()):
        raise SetupError(f"{name!r} is not a catalog. Give a local file's path or dynamodb://TABLE.")
    path = os.path.realpath(os.path.expanduser(name))
    if must_exist and not os.path.exists(path):
        raise SetupError(f"There is no catalog at {path}. Scan first, or name the catalog that the scan used.")
    return SqliteCatalog(path)
