import re
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

import torch_dedup
from tests.loading.test_loader import flat, make, resumed, saved, train
from tests.offline.helpers import write
from tests.probe import with_duplicates, worker_share
from torch_dedup import FileSource
from torch_dedup.errors import SetupError, SourceError
from torch_dedup.sources import file_plan

RECORDS = with_duplicates(1000)
ALL_DISTINCT = range(1000)
BY_ID = {"transform": lambda row: row["id"]}


class Spied(FileSource):
    def read_piece(self, file, piece):
        with open(self.diary, "a") as diary:
            diary.write(f"{piece}\n")
        return super().read_piece(file, piece)

    def pieces_read(self):
        pieces = sorted(map(int, self.diary.read_text().split()))
        self.diary.unlink()
        return pieces


def parquet(folder, records=RECORDS, group=50):
    pq.write_table(pa.table({"id": records}), folder / "data.parquet", row_group_size=group)
    source = Spied(folder / "data.parquet")
    source.diary = folder / "diary"
    return source


@pytest.mark.parametrize("workers", [0, 2, 3])
@pytest.mark.parametrize("shuffle", [False, True])
def test_finished_row_groups_are_not_read_again_on_any_topology(tmp_path, monkeypatch, workers, shuffle):
    monkeypatch.setattr(file_plan, "BUFFER_BYTES", 1000)
    source, options = parquet(tmp_path, group=5), {**BY_ID, "shuffle": shuffle, "exclude": [{"id": 3}, {"id": 500}]}
    loader = make(source, 10, options, num_workers=2)
    done = train(loader, 90)
    state = saved(loader)
    rest = train(loader)
    source.pieces_read()
    again = resumed(state, source, 10, options, num_workers=workers)
    batches = train(again)
    assert flat(done + batches) == sorted(set(RECORDS) - {3, 500})
    assert batches == rest or workers != 2
    assert len(source.pieces_read()) <= len(source.pieces()) / 3
    assert again.stats._replace(replayed=0) == loader.stats._replace(replayed=0)
    assert again.stats.records == len(RECORDS) and again.stats.excluded == RECORDS.count(3) + RECORDS.count(500)


@pytest.mark.filterwarnings("ignore:.*skipped, since")
@pytest.mark.parametrize("shuffle", [False, True])
def test_one_gzip_keeps_all_workers_busy_and_is_counted_once_through_resumes(tmp_path, monkeypatch, shuffle):
    monkeypatch.setattr(file_plan, "BUFFER_BYTES", 4000)
    lines = [f'{{"id": {record}}}\n' + "bad\n" * (row % 100 == 0) for row, record in enumerate(RECORDS)]
    with pa.output_stream(tmp_path / "a.jsonl.gz") as file:
        file.write("".join(lines).encode())
    source = FileSource(tmp_path, on_bad_lines="skip")
    options = {"transform": lambda row: torch.tensor([row["id"], get_worker_info().id]), "shuffle": shuffle}
    loader = make(source, 10, options, num_workers=2)
    done = train(loader, 40)
    assert Counter(worker for batch in done for _, worker in batch) == {0: 200, 1: 200}
    loader = resumed(saved(loader), source, 10, options, num_workers=3)
    done += train(loader, 40)
    again = resumed(saved(loader), source, 10, options, num_workers=3)
    rest = train(again)
    assert rest == train(loader)
    assert [record for record, _ in flat(done + rest)] == list(range(1000))
    assert (again.stats.records, again.stats.bad_lines) == (len(RECORDS), len(lines[::100]))


def remedy(error):
    text = "".join([str(error), *getattr(error, "__notes__", [])])
    return eval(re.search("Pass filter=(.*) to leave", text)[1], {"torch_dedup": torch_dedup})


@pytest.mark.parametrize("option", ["key", "filter", "transform"])
@pytest.mark.parametrize(("name", "shuffle", "workers"), [("b.parquet", False, 0), ("b.jsonl.gz", True, 2)])
def test_an_exception_names_the_file_and_row_and_its_remedy_works(tmp_path, option, name, shuffle, workers):
    write(tmp_path / f"a{name}", [{"id": n} for n in range(100)])
    write(tmp_path / name, [{"id": n} for n in range(100, 200)])

    def fragile(row):
        return row["id"] + 0 // (row["id"] - 157) if option != "filter" else 1 / (row["id"] - 157)

    options = {**BY_ID, option: fragile, "shuffle": shuffle}
    loader, done = make(tmp_path, 10, options, num_workers=workers), []
    with pytest.raises(ZeroDivisionError) as caught:
        for batch in loader:
            done.append(batch.tolist())
            loader.commit()
    caught.match(re.escape(f"{option}= failed on a record in {tmp_path / name}, row 57, whose digest is"))
    options["filter"] = (lambda row: row["id"] != 157) if option == "filter" else remedy(caught.value)
    rest = train(resumed(saved(loader), tmp_path, 10, options, num_workers=workers))
    assert flat(done + rest) == [n for n in range(200) if n != 157]


def test_the_remedy_works_where_part_of_a_record_is_not_compared(tmp_path):
    for number in range(5):
        (tmp_path / f"{number}.txt").write_text(str(number))
    source, options = FileSource(tmp_path, format="documents"), {"transform": lambda row: 6 // (int(row["text"]) - 3)}
    with pytest.raises(ZeroDivisionError, match=r"3\.txt, row 0") as caught:
        train(make(source, 1, options))
    assert flat(train(make(source, 1, {**options, "filter": remedy(caught.value)}))) == [-6, -3, -2, 6]


def test_a_changed_file_is_read_again_and_only_its_new_records_are_trained_on(tmp_path):
    loader = make(parquet(tmp_path), 10, BY_ID)
    done = train(loader, 50)
    again = resumed(saved(loader), parquet(tmp_path, [-1, *RECORDS]), 10, BY_ID)
    with pytest.warns(match="data.parquet has changed"):
        assert flat(done + train(again)) == list(range(-1, 1000))


def test_records_that_are_no_longer_excluded_come_back_from_finished_row_groups(tmp_path):
    source = parquet(tmp_path)
    loader = make(source, 10, {**BY_ID, "exclude": [{"id": RECORDS[0]}]})
    done = train(loader, 50)
    assert flat(done + train(resumed(saved(loader), source, 10, BY_ID))) == list(range(1000))


class Stateful(IterableDataset):
    def __init__(self, state=int):
        self.position, self.read, self.state = 0, 0, state

    def __iter__(self):
        share, start, self.position = worker_share(RECORDS), self.position, 0
        for index in range(start, len(share)):
            self.at, self.read = index + 1, self.read + 1
            yield share[index]

    def state_dict(self):
        return {"position": self.state(self.at)}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize(("workers", "later_workers"), [(0, 0), (2, 2), (2, 0)])
def test_a_stateful_source_is_fast_forwarded_on_request(workers, later_workers):
    loader = make(Stateful(), 10, {"fast_forward": True}, num_workers=workers)
    done = train(loader, 90)
    state, source = saved(loader), Stateful()
    again = resumed(state, source, 10, {"fast_forward": True}, num_workers=later_workers)
    batches = train(again)
    assert flat(done + batches) == list(range(1000)) and again.stats.records == len(RECORDS)
    if workers == later_workers:
        assert batches == train(loader) and source.read < len(RECORDS)
    replayed = Stateful()
    assert flat(done + train(resumed(state, replayed, 10))) == list(range(1000)) and replayed.read == len(RECORDS)


def test_a_replay_shows_its_progress(monkeypatch, capfd):
    monkeypatch.setattr("torch_dedup.coordinator.monitor._BAR_DELAY_SECONDS", 0)
    loader = make(ALL_DISTINCT, 100)
    train(loader, 5)
    train(resumed(saved(loader), ALL_DISTINCT, 100))
    assert re.search(r"replaying to the checkpoint.*/500", capfd.readouterr().err)


def test_a_source_state_that_would_need_unpickling_is_refused():
    with pytest.raises(SetupError, match="without running code"):
        train(make(Stateful(state=range), dataset={"fast_forward": True}))


def test_columnar_batches_hold_the_same_records_as_arrow_or_tensors(tmp_path):
    table = pa.table({"id": RECORDS, "tokens": [[record, 1] for record in RECORDS], "text": [*map(str, RECORDS)]})
    pq.write_table(table, tmp_path / "data.parquet", row_group_size=50)
    expected = list(make(tmp_path, 64, num_workers=2, collate_fn=list))
    assert [batch.to_pylist() for batch in make(tmp_path, 64, {"output": "arrow"}, num_workers=2)] == expected
    for batch, rows in zip(make(tmp_path, 64, {"output": "tensors"}, num_workers=2), expected, strict=True):
        assert torch.equal(batch["tokens"], torch.tensor([row["tokens"] for row in rows]))
        assert batch["id"].tolist() == [row["id"] for row in rows]
        assert batch["text"].to_pylist() == [row["text"] for row in rows]


@pytest.mark.parametrize(("column", "cause"), [([[1], [1, 2]], "different lengths"), ([1, None], "nulls")])
def test_a_column_that_is_no_tensor_is_named(column, cause):
    with pytest.raises(SourceError, match=f"'x' has .*{cause}"):
        list(make(pa.table({"x": column}), 2, {"output": "tensors"}))
