"""Hands packed batches to a model so that no document attends to another, and checks that none does."""

from collections.abc import Callable
from typing import Any

import torch

from torch_dedup.errors import SetupError
from torch_dedup.transformers import internals

_MADE_BY_PACKING = ("input_ids", "labels", "position_ids")


def packed_inputs(trainer: Any) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """The function that makes the model's inputs from a packed batch."""
    columns = internals.model_columns(trainer)
    config = getattr(trainer.model, "config", None)
    # An older TRL leaves it to its collator to mask the prompts.
    if getattr(trainer.data_collator, "mlm", False) or "completion_mask" in columns:
        raise SetupError(
            "pack= takes the place of the Trainer's collator, and this one makes the labels. Remove pack=."
        )
    # Flash attention looks for documents only in a batch of one row. Others pay for a row's length squared.
    one_row = internals.uses_flash_attention(config)
    # With a cache, models ignore the documents that `position_ids` mark.
    extra = {"use_cache": False} if hasattr(config, "use_cache") else {}
    kept = {*_MADE_BY_PACKING, *columns}

    def to_inputs(batch: dict[str, Any]) -> dict[str, Any]:
        return {name: batch[name].reshape(1, -1) if one_row else batch[name] for name in batch if name in kept} | extra

    return to_inputs


def check_documents_stay_apart(trainer: Any, to_inputs: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Change a first document, and see whether the model's output for the second one moves."""
    if not hasattr(trainer.model, "get_input_embeddings"):
        return  # Not a model of transformers: its author knows what it does with `position_ids`.
    model, device = trainer.model_wrapped, trainer.args.device
    if trainer.model.config.is_encoder_decoder:
        raise SetupError("pack= is for causal language models. Remove it.")

    def influence(positions: list[int]) -> float:
        outputs = []
        for first in ([1, 2, 3, 4], [8, 7, 6, 5]):
            rows = {"input_ids": [[*first, 5, 2, 7, 3]] * 2, "position_ids": [positions] * 2}
            inputs = to_inputs({name: torch.tensor(values, device=device) for name, values in rows.items()})
            outputs.append(model(**inputs)["logits"].reshape(2, 8, -1)[:, 4:].float())
        return float((outputs[0] - outputs[1]).abs().max())

    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    with torch.no_grad():
        # Relative to one unbroken document, because mixtures of experts round differently in another batch.
        leaks = influence([0, 1, 2, 3] * 2) > 0.25 * influence([*range(8)])
    for module, training in modes:
        module.training = training
    if leaks:
        raise SetupError(
            f"{type(trainer.model).__name__} lets a packed document attend to the one before it: it does not "
            "separate them by position_ids. Remove pack=, or try attn_implementation='flash_attention_2'."
        )
