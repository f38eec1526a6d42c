"""What happens at which step. Steps count the updates made so far."""

import math
from fractions import Fraction

from frcnn.config.run import OptimConfig, TrainConfig

WARMUP_START = 0.001


def learning_rate(step: float, steps: int, config: OptimConfig) -> float:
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


def planned_steps(train: TrainConfig) -> int:
    """The length that rates and validations are laid out on: the count before any correction."""
    return train.corrections[0][1] if train.corrections else train.steps or 0


def place_in_plan(step: int, train: TrainConfig) -> float:
    """Each correction stretches or shrinks what is left of the plan, and leaves the past alone."""
    start, left = 0, Fraction(planned_steps(train))  # exact, so that the last step ends the plan
    for end, count in (*train.corrections, (step, train.steps or 1)):
        end = min(end, step)
        start, left = end, left * Fraction(count - end, count - start)
    return float(planned_steps(train) - left)


def validations_passed(step: int, train: TrainConfig) -> int:
    place = place_in_plan(step, train)
    return sum(due <= place for due in validation_steps(planned_steps(train), train.validations))
