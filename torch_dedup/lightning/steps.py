"""Notices each optimizer step of a Trainer, whoever takes it."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_dedup.errors import SetupError


def strategy_accumulates(trainer: Any) -> bool:
    """Whether the strategy decides when to step, as DeepSpeed's does. Lightning's `global_step` may then move at
    other batches than the weights do."""
    return bool(trainer.strategy.handles_gradient_accumulation and trainer.accumulate_grad_batches > 1)


class StepWatcher:
    """Calls `on_step` at least once for each step. It needs both a hook and a counter.

    torch's hook fires first, and also for a raw optimizer, which no counter follows. A step that a gradient
    scaler skips moves only the counter.
    """

    def __init__(self, trainer: Any, on_step: Callable[[], None]) -> None:
        self._trainer, self._on_step = trainer, on_step
        self._strategy_accumulates = strategy_accumulates(trainer)
        self._engine = trainer.model if self._strategy_accumulates and _is_deepspeed(trainer.model) else None
        self._first_global_step = trainer.global_step
        self._count, self._saw_a_step = self._read_counter(), False
        # The hook for all optimizers, because a strategy may hand the Trainer a wrapper that takes no hooks.
        self._hook = register_optimizer_step_post_hook(self._after_any_step)

    def _read_counter(self) -> int:
        if self._engine is not None:
            return int(self._engine.global_steps)
        return 0 if self._strategy_accumulates else int(self._trainer.global_step)

    def _after_any_step(self, optimizer: Optimizer, *_: Any) -> None:
        if any(optimizer.param_groups is getattr(own, "param_groups", None) for own in self._trainer.optimizers):
            self._notice()

    def _notice(self) -> None:
        self._saw_a_step = True
        self._on_step()

    def poll(self) -> None:
        if (count := self._read_counter()) != self._count:
            self._count = count
            self._notice()

    def tell_deepspeed(self, steps_now: bool) -> None:
        """Whether to step after the current batch.

        Left alone, its windows drift apart from Lightning's after the first epoch. Lightning then clears gradients
        in the middle of them, and below ZeRO stage 2 those batches never reach the weights.
        """
        if self._engine is not None:
            self._engine.set_gradient_accumulation_boundary(steps_now)

    def check_steps_are_visible(self) -> None:
        if not self._saw_a_step and self._trainer.global_step > self._first_global_step:
            raise SetupError(
                f"{type(self._trainer.strategy).__name__} accumulates gradients by itself, and none of its steps "
                "reached a torch optimizer, so there is no telling which batches the weights hold. Set "
                "accumulate_grad_batches=1."
            )

    def close(self) -> None:
        self._hook.remove()


def _is_deepspeed(model: Any) -> bool:
    return hasattr(model, "global_steps") and hasattr(model, "set_gradient_accumulation_boundary")
