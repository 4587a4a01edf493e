from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.near.model import sketch_values
from tests.wal.helpers import KEY, resume, save, state
from torch_dedup import DedupDataLoader, DedupIterableDataset, Mix
from torch_dedup.errors import DigestError, SetupError
from torch_dedup.hashing import describe_key, digest_records, normalized_text
from torch_dedup.log import log as log_module
from torch_dedup.log import reader
from torch_dedup.wal import Log, find, find_text, show

RECORDS = [{"id": n, "text": f"Line {n}", 'odd", name': n % 7} for n in range(10)]


def trained_on(records, key, directory=None):
    """Two records a step, in two passes."""
    log = Log(directory, describe_key(key))
    for step, start in enumerate([*range(0, len(records), 2)] * 2):
        log.append(2 * step // len(records), step, digest_records(records[start : start + 2], key))
    return log


@pytest.mark.parametrize(
    "key",
    [None, "text", ["id", 'odd", name'], normalized_text("text"), normalized_text(unicode=False, case=False)],
    ids=describe_key,
)
def test_records_are_digested_with_the_logs_key(tmp_path, key):
    path = save(tmp_path / "a.ckpt", trained_on(RECORDS[:6], key))
    asked = RECORDS[::-1] + RECORDS[2:3]
    pq.write_table(pa.Table.from_pylist(asked), tmp_path / "asked.parquet")
    for records in (asked, iter(asked), tmp_path / "asked.parquet"):
        found = find(path, records)
        assert found.step.tolist() == [-1, -1, -1, -1, 2, 2, 1, 1, 0, 0, 1]
        assert found.pass_index.tolist() == [-1] * 4 + [0] * 7
        assert np.array_equal(found.trained, found.step >= 0)


def test_a_checkpoint_knows_only_what_came_before_it_and_a_folder_knows_every_fork(tmp_path):
    log = trained_on(RECORDS[:2], "text", tmp_path / "dedup")
    path = save(tmp_path / "a.ckpt", log)
    with log, resume(log.snapshot(), tmp_path / "dedup") as fork:
        log.append(2, 7, digest_records(RECORDS[2:3], "text"))
        fork.append(2, 8, digest_records(RECORDS[3:4], "text"))
    assert find(path, RECORDS[1:5]).step.tolist() == [0, -1, -1, -1]
    found = find(tmp_path, RECORDS[1:5])
    assert (found.step.tolist(), found.log.tolist()) == ([0, 7, 8, -1], [0, 0, 1, -1])


def test_a_text_is_the_value_of_the_key_or_a_whole_record(tmp_path):
    def steps(records, key, text):
        return find_text(save(tmp_path / "a.pt", trained_on(records, key)), [text, "other"]).step.tolist()

    assert steps(RECORDS, "text", "Line 4") == [2, -1]
    assert steps(RECORDS, normalized_text("text"), " LINE  4") == [2, -1]
    assert steps([(0, "a"), (1, "b")], 1, "b") == [0, -1]
    assert steps(["a", "b"], None, "b") == steps([{"text": "a"}, {"text": "b"}], None, "b") == [0, -1]
    with pytest.raises(DigestError, match="whole record"):
        steps(RECORDS, ["id", "text"], "Line 4")


def test_text_is_not_looked_for_among_token_ids(tmp_path):
    path = save(tmp_path / "a.pt", trained_on([{"input_ids": [1, 2]}], "input_ids"))
    with pytest.raises(DigestError, match="token IDs"):
        find_text(path, "Line 4")
    with pytest.raises(DigestError, match="token IDs"):
        find(path, RECORDS, key="text")
    assert find(path, [{"ids": [1, 2]}], key="ids").trained.all()
    assert "whole values" in find(path, [{"input_ids": [1]}]).notes[0]


def test_fields_may_have_other_names_but_not_another_form(tmp_path):
    for key in ("text", normalized_text("text")):
        path = save(tmp_path / "a.pt", trained_on(RECORDS, key))
        assert find(path, [{"question": "Line 3"}], key="question").step.tolist() == [1]
        with pytest.raises(DigestError, match="never match"):
            find(path, RECORDS, key=["id", "text"])


def first_word(record):
    return record["text"].split()[0]


def test_a_function_key_must_be_given_again(tmp_path):
    path = save(tmp_path / "a.pt", trained_on(RECORDS, first_word))
    with pytest.raises(DigestError, match=r"function first_word.*key=function"):
        find(path, RECORDS)
    with pytest.raises(DigestError, match="never match"):
        find(path, RECORDS, key="text")
    assert find(path, [{"text": "Line up"}, {"text": "No"}], key=first_word).trained.tolist() == [True, False]


def test_a_loader_whose_key_does_not_fit_is_named(tmp_path):
    loaders = {
        "ids": trained_on(RECORDS, "id"),
        "empty": Log(None, KEY),
        "texts": trained_on(RECORDS, "text"),
    }
    torch.save({name: state(log) for name, log in loaders.items()}, tmp_path / "a.pt")
    found = find(tmp_path / "a.pt", [{"text": "Line 9"}])
    assert (found.logs[found.log[0]], found.step[0]) == ("texts", 4)
    assert found.notes[0].startswith("Did not look in ids")
    assert find(tmp_path / "a.pt", []).trained.tolist() == []


def document(seed, changed=0):
    words = [f"w{word}" for word in np.random.default_rng(seed).integers(10**6, size=200)]
    return " ".join(["other"] * changed + words[changed:])


def test_near_finds_a_similar_record_and_prefers_an_equal_one(tmp_path, monkeypatch):
    monkeypatch.setattr(log_module, "FRAME_DIGESTS", 4)
    monkeypatch.setattr(reader, "_BLOCK_DIGESTS", 4)
    log = Log(None, KEY)
    log.append(0, 0, digest_records([document(99)]))
    for step, text in enumerate([*map(document, range(20)), document(3, 2)], 1):
        log.append(0, step, digest_records([text]), sketch_values([text]))
    path = save(tmp_path / "a.pt", log)
    texts = [document(17, 4), document(17, 5), document(3, 2), document(5, 45), document(50), document(99, 1), "w"]
    for found in (find(path, [{"text": text} for text in texts], near=0.8), find_text(path, texts, near=0.8)):
        assert found.step.tolist() == [18, 18, 21, -1, -1, -1, -1]
        assert np.allclose(found.similarity, [0.96, 0.95, 1, 0, 0, 0, 0], atol=0.06)
        assert found.notes == ["Without near=, 1 record got no sketch, and can only match an equal one."]
    assert find_text(path, texts, near=0.5).step[3] == 6
    assert find(path, [], near=0.8).step.tolist() == []
    with pytest.raises(SetupError, match=r"0\.5 to 1"):
        find_text(path, texts, near=80)
    with pytest.raises(DigestError, match="no sketches"):
        find(save(tmp_path / "b.pt", trained_on(RECORDS, "text")), RECORDS, near=0.8)


def test_a_mixture_is_looked_up_with_the_key_of_each_source(tmp_path):
    (tmp_path / "web.txt").write_text("a\nb\nc\nd\n")
    mix = Mix({"web": tmp_path / "web.txt", "code": [{"content": text} for text in "WXYZ"]})
    keys = {"web": "text", "code": normalized_text("content")}
    loader = DedupDataLoader(DedupIterableDataset(mix, key=keys), 2, collate_fn=list, wal_dir=tmp_path / "dedup")
    batches = []
    for batch in loader:
        batches.append(batch)
        loader.commit()
    loader.state_dict()
    shown = show(tmp_path, 1, 2, mix, key=keys).records
    assert [each.record for each in shown] == batches[1]
    assert {(each.file and Path(each.file).name, each.row) for each in shown} == {("web.txt", 1), (None, 1)}
    assert find(tmp_path, mix, key=keys).step.tolist() == [0, 1, 2, 3] * 2
    with pytest.raises(DigestError, match="none in key="):
        find(tmp_path, mix, key=dict.fromkeys(keys, first_word))
    with pytest.raises(DigestError, match="must be a Mix"):
        find(tmp_path, RECORDS, key=keys)


def test_files_are_also_compared_as_version_1_did_if_it_began_the_log(tmp_path, monkeypatch):
    pq.write_table(pa.table({"__key__": ["a", "b"], "text": ["kept", "new"]}), tmp_path / "a.parquet")
    for flags, trained in ((0, [True, False]), (1, [False, False])):
        monkeypatch.setattr(log_module, "OPTIMIZER_STEPS", flags)
        checkpoint = save(tmp_path / "a.pt", trained_on([{"text": "kept"}], None))
        assert find(checkpoint, tmp_path / "a.parquet").trained.tolist() == trained
