"""Drop near-duplicates and leaked test questions from real text: the source files of Python's standard library."""

import heapq
import sysconfig
import textwrap
from pathlib import Path

from torch_dedup import Containing, DedupDataLoader, DedupIterableDataset


def read(files: list[dict[str, str]], **options: object) -> set[str]:
    loader = DedupDataLoader(DedupIterableDataset(files, key="text", **options), batch_size=32)
    kept = set()
    for batch in loader:
        kept.update(batch["name"])
        loader.commit()
    stats = loader.stats
    print(f"  {stats.unique} kept, {stats.duplicates} equal, {stats.near_duplicates} near, {stats.excluded} excluded")
    return kept


def main() -> None:
    library = Path(sysconfig.get_path("stdlib"))
    paths = sorted([*library.glob("*.py"), *library.glob("encodings/*.py")])
    files = [{"name": str(path.relative_to(library)), "text": path.read_text("utf-8")} for path in paths]
    # A benchmark whose questions leaked into longer files, where their case and line breaks differ.
    questions = [" ".join(function.__doc__.upper().split()[:30]) for function in (heapq.merge, textwrap.dedent)]

    print("Equal files only:")
    distinct = read(files)

    print("With near=0.8:")
    print("  such as", *sorted(distinct - read(files, near=0.8))[:5])

    print("With exclude=questions, which compares whole values:")
    read(files, exclude=questions)

    print("With exclude=Containing(questions):")
    print("  namely", *sorted(distinct - read(files, exclude=Containing(questions))))


if __name__ == "__main__":
    main()
