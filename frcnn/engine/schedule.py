"""What happens at which step. Steps count the updates made so far."""

import math

from frcnn.config.run import OptimConfig

WARMUP_START = 0.001


def learning_rate(step: int, steps: int, config: OptimConfig) -> float:
    """The rate for the update that follows `step` others, in a run of `steps`."""
    warmed = min(1.0, step / config.warmup_steps) if config.warmup_steps else 1.0
    rate = config.lr * (WARMUP_START + (1 - WARMUP_START) * warmed)
    if config.schedule == "step":
        return rate * 0.1 ** sum(step >= round(share * steps) for share in config.drops)
    progress = max(0, step - config.hold_steps) / max(1, steps - config.hold_steps)
    return rate * (1 + math.cos(math.pi * progress)) / 2


def validation_steps(steps: int, validations: int) -> set[int]:
    count = min(steps, validations)
    return {steps * number // count for number in range(1, count + 1)}
