"""The dataset's options. They are all that a worker gets of it."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Literal, NamedTuple

from torch_dedup.errors import SetupError
from torch_dedup.hashing import Key, check_key
from torch_dedup.index.rules import make_rule
from torch_dedup.sources.adapt import as_source
from torch_dedup.sources.base import Source
from torch_dedup.sources.exclusion import Exclusion
from torch_dedup.sources.fast_forward import FastForward
from torch_dedup.sources.mix import Mix
from torch_dedup.worker.packing import Blocks, TokenBudget

Function = Callable[[Any], Any]
_RECORD_FILE = re.compile(r"\.(parquet|arrow|jsonl|csv|tsv|tar|gz|zst|xz)$", re.IGNORECASE)


class Input(NamedTuple):
    """One source, with the options that a mixture may give by source."""

    name: str
    source: Any
    weight: float
    key: Key
    exclude_key: Key
    filter: Function | None
    transform: Function | None


@dataclass(eq=False, repr=False)
class Options:
    source: Any
    _: KW_ONLY
    key: Key | Mapping[str, Key] = None
    filter: Function | Mapping[str, Function] | None = None
    transform: Function | Mapping[str, Function] | None = None
    near: float | None = None
    scope: Literal["epoch", "run"] = "epoch"
    shuffle: bool = False
    seed: int = 0
    exclude: Any = None
    exclude_key: Key | Mapping[str, Key] = None
    max_repeats: int = 1
    audit: bool = False
    on_duplicate: Callable[[Any, int], object] | None = None
    pack: Blocks | TokenBudget | None = None
    output: Literal["records", "arrow", "tensors"] = "records"
    sized: bool = False
    fast_forward: bool = False

    def options(self) -> "Options":
        """A copy, without what a subclass adds."""
        return Options(**{field.name: getattr(self, field.name) for field in fields(Options)})

    @property
    def until(self) -> str:
        return self.source.until if isinstance(self.source, Mix) else "all"

    def inputs(self) -> list[Input]:
        """The sources that are read. They are sorted by name, so that their order in a `Mix` changes nothing."""
        mix = self.source
        sources, weights = (mix.sources, mix.weights) if isinstance(mix, Mix) else ({"": mix}, {"": 1.0})
        return [
            Input(
                name,
                sources[name],
                weight,
                _of(self.key, name),
                _of(self.exclude_key, name),
                _of(self.filter, name),
                _of(self.transform, name),
            )
            for name, weight in sorted(weights.items())
            if weight
        ]

    def open(self, input: Input) -> Source:
        source = as_source(input.source)
        return FastForward(source) if self.fast_forward and _is_stateful(input) else source

    def read_exclusion(self, only_a_share: bool, version_1: bool) -> Exclusion | None:
        exclude = self.exclude.source if isinstance(self.exclude, Options) else self.exclude
        if exclude is None:
            return None
        inputs = self.inputs()
        return Exclusion(
            exclude,
            *(each.key if each.exclude_key is None else each.exclude_key for each in inputs),
            renamed=self.exclude_key is not None,
            record_keys=[each.key for each in inputs],
            only_a_share=only_a_share,
            version_1=version_1,
        )

    def check(self) -> None:
        self._check_names()
        inputs = self.inputs()
        for key in (key for each in inputs for key in (each.key, each.exclude_key)):
            check_key(key)
        functions = [self.on_duplicate, *(function for each in inputs for function in (each.filter, each.transform))]
        faults = {
            f"scope= is 'epoch' or 'run', not {self.scope!r}.": self.scope not in ("epoch", "run"),
            f"output= is 'records', 'arrow' or 'tensors', not {self.output!r}.": (
                self.output not in ("records", "arrow", "tensors")
            ),
            f"seed= must be an integer, not {self.seed!r}.": not isinstance(self.seed, int),
            f"max_repeats= must be a whole number of at least 1, not {self.max_repeats!r}.": (
                not isinstance(self.max_repeats, int) or self.max_repeats < 1
            ),
            "filter=, transform= and on_duplicate= take functions.": not all(
                function is None or callable(function) for function in functions
            ),
            "pack= takes Blocks(seq_len) or TokenBudget(max_tokens).": (
                not isinstance(self.pack, Blocks | TokenBudget | None)
            ),
            "pack= makes batches of its own. Remove output=.": self.pack is not None and self.output != "records",
            "With output=, transform= gets whole batches, which hold several sources. Pass one function.": (
                self.output != "records" and isinstance(self.transform, Mapping)
            ),
            "The source lists the names of files as text, so the names would be trained on. To read the files, pass "
            "FileSource([...]). To keep the names, pass transform=str.": any(map(_lists_file_names, inputs)),
            "exclude_key= needs exclude=.": self.exclude_key is not None and self.exclude is None,
            "shuffle=True needs a list, a map-style dataset or files. Shuffle a stream before it is wrapped.": (
                all([as_source(each.source).shards_itself for each in inputs]) and self.shuffle  # noqa: C419
            ),
            "fast_forward=True needs an iterable source with state_dict() and load_state_dict(). Files are "
            "fast-forwarded without it.": self.fast_forward and not any(map(_is_stateful, inputs)),
            "sized=True needs passes of one length, which scope='run', TokenBudget and until='first' do not give. "
            "Remove it, and set the number of steps yourself.": (
                self.sized and (self.scope == "run" or isinstance(self.pack, TokenBudget) or self.until == "first")
            ),
        }
        for message, found in faults.items():
            if found:
                raise SetupError(message)
        if self.near is not None:
            make_rule(self.max_repeats, self.near)

    def _check_names(self) -> None:
        for option in ("key", "exclude_key", "filter", "transform"):
            if not isinstance(value := getattr(self, option), Mapping):
                continue
            if not isinstance(self.source, Mix):
                raise SetupError(f"{option}= can be a dict only for a Mix, by the names of its sources.")
            names = self.source.sources.keys()
            if not value.keys() <= names or (option == "key" and value.keys() != names):
                raise SetupError(f"{option}= names {list(value)}, but the sources of the Mix are {list(names)}.")


def _of(option: Any, name: str) -> Any:
    return option.get(name) if isinstance(option, Mapping) else option


def _is_stateful(input: Input) -> bool:
    has_state = all(hasattr(input.source, name) for name in ("state_dict", "load_state_dict"))
    return has_state and as_source(input.source).shards_itself


def _lists_file_names(input: Input) -> bool:
    """As `glob.glob` gives them. Names of images or documents may well be records."""
    names = input.source
    if not isinstance(names, list | tuple) or not names or input.transform or callable(input.key):
        return False
    return all(isinstance(name, str) and _RECORD_FILE.search(name) and os.path.isfile(name) for name in names)
