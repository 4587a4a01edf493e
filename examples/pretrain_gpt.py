"""Pretrain a small GPT on a mixture: deduplicate documents, tokenize those that are kept, and pack them in blocks.

    pip install tokenizers
    python examples/pretrain_gpt.py ['prose/*.parquet' 'code/*.parquet']

The prose needs a "text" column, and the code a "content" column. Without any files, it trains on parts of Python's
reference manual and standard library. Run it again to resume from run/pretrain_gpt, also in the middle of a document,
and with other WEIGHTS if you like.
"""

import bisect
import inspect
import os
import sys
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from tokenizers import Tokenizer
from torch import nn

from torch_dedup import Blocks, DedupDataLoader, DedupIterableDataset, Mix

FOLDER = Path("run/pretrain_gpt")
SEQ_LEN, BATCH_SIZE, WIDTH, HEADS = 64, 4, 32, 2
WEIGHTS = {"prose": 0.7, "code": 0.3}  # Shares of the tokens, until a source runs dry.
COLUMNS = {"prose": "text", "code": "content"}
END_OF_TEXT = 50256  # The last of GPT-2's tokens.


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(END_OF_TEXT + 1, WIDTH), nn.Embedding(SEQ_LEN, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, END_OF_TEXT + 1))

    def forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor, document_ids: torch.Tensor) -> torch.Tensor:
        # A token sees only itself and earlier tokens of its own document.
        visible = (document_ids[:, :, None] == document_ids[:, None, :]).tril()
        hidden = self.tokens(input_ids) + self.positions(position_ids)
        for layer in self.layers:
            hidden = layer(hidden, src_mask=~visible.repeat_interleave(HEADS, dim=0))
        return self.head(hidden)


def tokenize(tokenizer: Any, column: str, record: dict[str, str]) -> list[int]:
    return [*tokenizer.encode(record[column]).ids, END_OF_TEXT]


def make_loader(prose: str | Path, code: str | Path) -> DedupDataLoader:
    tokenizer = Tokenizer.from_pretrained("openai-community/gpt2")
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on. `transformers` may hold it at an earlier version.
        tokenizer = tokenizer.compile()
    dataset = DedupIterableDataset(
        Mix({"prose": prose, "code": code}, WEIGHTS),
        key=COLUMNS,
        transform={name: partial(tokenize, tokenizer, column) for name, column in COLUMNS.items()},
        shuffle=True,
        pack=Blocks(SEQ_LEN),
    )
    return DedupDataLoader(dataset, batch_size=BATCH_SIZE, num_workers=2, wal_dir=FOLDER / "dedup")


def write_samples() -> tuple[Path, Path]:
    """Some of these topics contain the others, and the module's functions have much in common."""
    names = ("compound", "for", "if", "try", "while", "with")
    prose = [paragraph for name in names for paragraph in topics[name].split("\n\n")]
    files = FOLDER / "manual.parquet", FOLDER / "code.parquet"
    if not files[1].exists():
        pq.write_table(pa.table({"text": prose}), files[0])
        pq.write_table(pa.table({"content": inspect.getsource(bisect).split("\n\n")}), files[1])
    return files


def main() -> None:
    torch.manual_seed(0)
    FOLDER.mkdir(parents=True, exist_ok=True)
    loader = make_loader(*sys.argv[1:] or write_samples())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = GPT().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    parts = {"model": model, "optimizer": optimizer, "data": loader}
    progress = {"step": 0, "tokens": 0, "finished": False}
    if (FOLDER / "last.pt").exists():
        state = torch.load(FOLDER / "last.pt", map_location="cpu")
        for name, part in parts.items():
            part.load_state_dict(state[name])
        progress = state["progress"]
        print(f"Resuming at step {progress['step']}.")
    if progress["finished"]:
        print(f"Nothing is left to train on. Delete {FOLDER} to start again.")
        return

    def save() -> None:
        torch.save({"progress": progress} | {name: part.state_dict() for name, part in parts.items()}, FOLDER / "next")
        os.replace(FOLDER / "next", FOLDER / "last.pt")

    for batch in loader:
        batch = {name: column.to(device) for name, column in batch.items()}
        logits = model(batch["input_ids"], batch["position_ids"], batch["document_ids"])
        # Labels are -100 on padding and where a document begins, so no token is predicted from another document.
        targets = batch["labels"].roll(-1, dims=1).flatten()
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), targets, reduction="sum") / (BATCH_SIZE * SEQ_LEN)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loader.commit()
        progress["step"] += 1
        progress["tokens"] += int((batch["document_ids"] >= 0).sum())
        if progress["step"] % 5 == 0:
            print(f"Step {progress['step']}: loss {loss.item():.4f}")
            save()
    progress["finished"] = True
    save()
    print(f"Trained on {progress['tokens']} tokens, from {loader.stats.unique} of {loader.stats.records} documents.")
    print({name: stats.tokens for name, stats in loader.source_stats.items()})


if __name__ == "__main__":
    main()
