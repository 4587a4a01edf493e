from collections import OrderedDict
from types import MappingProxyType

import pyarrow as pa
import pytest

from tests.offline.helpers import write
from tests.sources.reading import digests_of
from torch_dedup import FileSource, digest
from torch_dedup.sources.chunks import ArrowChunk, RecordChunk

SAMPLE = {"__key__": "a", "__url__": "0.tar", "__local_path__": "cache/0.tar", "txt": b"x"}
KEYED = {"__key__": "a", "label": 1}


@pytest.mark.parametrize("kind", [dict, OrderedDict, MappingProxyType])
@pytest.mark.parametrize("first", [KEYED, SAMPLE, "__key__ __url__", 7, {"__url__": "b"}])
def test_each_record_is_a_webdataset_sample_or_not_by_itself(kind, first):
    digests = RecordChunk([first, kind(SAMPLE), kind(KEYED)]).digests(None).tolist()
    assert digests == [digest({"txt": b"x"} if first is SAMPLE else first), digest({"txt": b"x"}), digest(KEYED)]


def test_a_table_holds_samples_only_if_it_has_both_columns():
    assert ArrowChunk(pa.RecordBatch.from_pylist([SAMPLE])).digests(None)[0] == digest({"txt": b"x"})
    assert ArrowChunk(pa.RecordBatch.from_pylist([KEYED])).digests(None)[0] == digest(KEYED)


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_in_version_1_a_key_field_never_counted(tmp_path, name):
    source = FileSource(write(tmp_path / name, [KEYED]))
    assert digests_of(source.as_of_version_1()) == [digest({"label": 1})]
    assert digests_of(source) == [digest(KEYED)]
