"""Fine-tune a small model on chats with TRL. Kill it at any point and run it again: it resumes from run/sft_chats.

The first argument may name another model, or a folder that holds one.
"""

import sys

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from torch_dedup.transformers import deduplicate


def chat(first: int, second: int) -> dict[str, list[dict[str, str]]]:
    return {
        "prompt": [{"role": "user", "content": f"What is {first} times {second}?"}],
        "completion": [{"role": "assistant", "content": f"{first} times {second} is {first * second}."}],
    }


def main() -> None:
    chats = Dataset.from_list([chat(n % 4, n % 5) for n in range(50)])  # 20 distinct ones.
    config = SFTConfig(
        "run/sft_chats",
        num_train_epochs=1,
        per_device_train_batch_size=4,
        logging_steps=1,
        save_steps=2,
        save_total_limit=1,
        bf16=torch.cuda.is_available(),
        report_to="none",
    )
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    trainer = SFTTrainer(model, args=config, train_dataset=chats)
    deduplicate(trainer, key="input_ids")
    trainer.train(resume_from_checkpoint=True)
    stats = trainer.dedup_stats
    print(f"Trained on {stats.unique} of {stats.records} chats in {trainer.state.global_step} steps.")


if __name__ == "__main__":
    main()
