"""One arbiter with 1,024 simulated lanes, counting the time to unpickle offers, plan, pickle orders and log."""

import pickle
import tempfile
import time

import numpy as np

from benchmarks.report import Row, main
from torch_dedup.pipeline.arbiter import Arbiter
from torch_dedup.pipeline.ledger import Ledger
from torch_dedup.pipeline.messages import TRAINER, End, Hello, More, Offer, Rules

RANKS, WORKERS, CHUNK = 128, 8, 4096


def serve(chunks: int, batch_size: int, folder: str) -> tuple[float, int, int]:
    """Seconds, digests and batches. A fifth of the digests are duplicates."""
    rng = np.random.default_rng(0)
    ledger = Ledger(folder, "", logged=True)
    arbiter = Arbiter(ledger, RANKS, timeout=60)
    for rank in range(RANKS):
        arbiter.hear(0, rank, TRAINER, Hello(Rules(capacity=batch_size), WORKERS, rank, (0, 0, 0)))
    total = RANKS * WORKERS * chunks * CHUNK
    digests = rng.integers(2**64, size=total, dtype=np.uint64)
    digests[rng.integers(total, size=int(total * 0.255))] = digests[rng.integers(total, size=int(total * 0.255))]
    streams = digests.reshape(RANKS, WORKERS, chunks, CHUNK)
    seconds, offers = 0.0, []
    while True:
        started = time.perf_counter()
        for rank, worker, offer in offers:
            arbiter.hear(0, rank, worker, pickle.loads(offer))
        outbox = arbiter.advance()
        for mail in outbox.values():
            pickle.dumps(mail, pickle.HIGHEST_PROTOCOL)
        ledger.commit_until(2**62)
        seconds += time.perf_counter() - started
        offers = []
        for rank, mail in outbox.items():
            for worker, messages in mail.items():
                for message in messages:
                    if isinstance(message, End):
                        ledger.close()
                        return seconds, total, message.step * RANKS
                    if isinstance(message, More):
                        index = message.offered // CHUNK
                        offer = Offer(streams[rank, worker, index], last=index == chunks - 1)
                        offers.append((rank, worker, pickle.dumps(offer, pickle.HIGHEST_PROTOCOL)))


def run(scale: float) -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        serve(1, 4096, folder)
        for batch_size, chunks in ((256, 8), (32, 2)):
            seconds, digests, batches = min(serve(max(1, int(chunks * scale)), batch_size, folder) for _ in range(3))
            rates = digests / seconds, batches / seconds
            met = rates[1] >= 20_000 and (rates[0] >= 5e6 or batch_size < 256)
            rows.append(
                Row(
                    f"arbiter, {RANKS * WORKERS:,} lanes, batches of {batch_size}",
                    f"{rates[0] / 1e6:.1f} M digests/s",
                    result=f"{rates[1]:,.0f} batches/s",
                    bar="20,000 batches/s" + (", 5 M digests/s" if batch_size == 256 else ""),
                    met=met,
                )
            )
    return rows


if __name__ == "__main__":
    main(run)
