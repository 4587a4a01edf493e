import json
import random
import re
from pathlib import Path

import pytest
import torch

from tests.loading.test_loader import ALL, RECORDS, flat, make, resumed, saved, train
from torch_dedup import Blocks, Mix
from torch_dedup.errors import DedupError, LogError
from torch_dedup.log.checkpoints import pack_state, unpack_state

SAMPLE = Path(__file__).with_name("state-v1.pt")


def test_a_version_1_state_still_resumes_in_mid_document():
    """It was saved after two batches of two rows of four tokens, by two workers."""
    documents = [[10 * document + token for token in range(5)] for document in (0, 1, 0, 2, 3, 4, 1, 5)]
    loader = resumed(torch.load(SAMPLE, weights_only=True), documents, 2, {"pack": Blocks(4)}, num_workers=2)
    rest = [batch["input_ids"][batch["document_ids"] >= 0].tolist() for batch in loader]
    assert rest == [[33, 34, 23, 24, 40, 41, 42, 43], [44, 50, 51, 52, 53, 54]]
    assert loader.stats[:3] == (8, 6, 2)


def test_a_version_2_state_of_a_mixture_with_sketches_resumes_in_mid_document():
    long = [list(range(100 * document, 100 * document + 30)) for document in (1, 2, 1)]
    mix = Mix({"long": [*long, [*long[0], 199]], "short": [[n, -n] for n in (1, 2, 3, 1, 4, 5)]})
    options = {"pack": Blocks(8), "near": 0.8}
    state = torch.load(SAMPLE.with_name("state-v2.pt"), weights_only=True)
    loader = resumed(state, mix, 2, options)
    rest = [token for batch in loader for token in batch["input_ids"][batch["document_ids"] >= 0].tolist()]
    assert sorted(rest) == [-5, 5, *range(108, 130), *range(200, 230)]
    assert (loader.stats.unique, loader.stats.duplicates, loader.stats.near_duplicates) == (7, 2, 1)


def damaged(value, rng):
    data = bytearray(value if isinstance(value, bytes) else str(value).encode())
    place = rng.randrange(len(data))
    data[place : place + rng.choice([0, 1, 1, 8, 10**6])] = rng.randbytes(rng.choice([0, 1, 1, 8]))
    return rng.choice([bytes(data), data.decode(errors="replace"), None, 7, [value]])


def test_a_damaged_state_is_a_clear_error_or_the_right_answer():
    loader, rng = make(), random.Random(0)
    train(loader, 5)
    state, refused = saved(loader), 0
    rest = train(loader)
    for _ in range(2000):
        name = rng.choice(list(state))
        try:
            loader.load_state_dict({**state, name: damaged(state[name], rng)})
        except LogError:
            refused += 1
        else:
            assert train(loader) == rest
    assert refused > 1800


def replace_a_leaf(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.2:
        return rng.choice([None, -1, 2**70, 0.5, "x", [], {}, [[]], True, 3])
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = replace_a_leaf(value[key], rng)
    return value


@pytest.mark.filterwarnings("ignore:Since the resume")
def test_a_cursor_of_nonsense_under_a_good_checksum_is_refused_or_repeats_nothing():
    loader, rng = make(RECORDS), random.Random(0)
    done = train(loader, 5)
    state = saved(loader)
    for _ in range(400):
        cursor = replace_a_leaf(json.loads(state["cursor"]), rng)
        text = json.dumps(cursor)
        try:
            loader.load_state_dict(pack_state(text, unpack_state(state)[2]))
            rest = train(loader)
        except DedupError as error:
            assert re.search("damaged|key", str(error)), text
        else:
            assert flat(done * (cursor["pass_index"] == 0) + rest) == ALL, text
