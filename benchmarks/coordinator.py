"""One coordinator with 1,024 simulated workers, counting the time to unpickle offers, plan, pickle orders and log."""

import pickle
import tempfile
import time

import numpy as np

from benchmarks.report import Row, main
from torch_dedup.coordinator.coordinator import Coordinator
from torch_dedup.coordinator.ledger import Ledger
from torch_dedup.hashing.fingerprints import Fingerprints
from torch_dedup.planning.orders import More, Offer
from torch_dedup.planning.settings import Settings
from torch_dedup.transport.messages import TRAINER, End, Hello

RANKS, WORKERS, CHUNK = 128, 8, 4096


def serve(chunks: int, batch_size: int, folder: str) -> tuple[float, int, int]:
    """Seconds, digests and batches. A fifth of the digests are duplicates."""
    rng = np.random.default_rng(0)
    ledger = Ledger(folder, [""], logged=True)
    coordinator = Coordinator(ledger, RANKS, timeout=60)
    for rank in range(RANKS):
        coordinator.hear(0, rank, TRAINER, Hello(Settings(capacity=batch_size), WORKERS, rank, (0, 0, 0)))
    total = RANKS * WORKERS * chunks * CHUNK
    digests = rng.integers(2**64, size=total, dtype=np.uint64)
    digests[rng.integers(total, size=int(total * 0.255))] = digests[rng.integers(total, size=int(total * 0.255))]
    streams = digests.reshape(RANKS, WORKERS, chunks, CHUNK)
    seconds, offers = 0.0, []
    while True:
        started = time.process_time()
        for rank, worker, offer in offers:
            coordinator.hear(0, rank, worker, pickle.loads(offer))
        outbox = coordinator.advance()
        for mail in outbox.values():
            pickle.dumps(mail, pickle.HIGHEST_PROTOCOL)
        ledger.commit_until(2**62)
        seconds += time.process_time() - started
        offers = []
        for rank, mail in outbox.items():
            for worker, messages in mail.items():
                for message in messages:
                    if isinstance(message, End):
                        ledger.close()
                        return seconds, total, message.step * RANKS
                    if isinstance(message, More):
                        index = message.offered // CHUNK
                        offer = Offer(0, Fingerprints(streams[rank, worker, index]), last=index == chunks - 1)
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
                    f"coordinator, {RANKS * WORKERS:,} workers, batches of {batch_size}",
                    f"{rates[0] / 1e6:.1f} M digests/s",
                    result=f"{rates[1]:,.0f} batches/s",
                    bar="20,000 batches/s" + (", 5 M digests/s" if batch_size == 256 else ""),
                    met=met,
                )
            )
    return rows


if __name__ == "__main__":
    main(run)
