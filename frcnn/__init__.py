"""Faster R-CNN on padded, batched tensors. `frcnn.load(FILE).predict(PICTURES)` uses a model."""

from typing import TYPE_CHECKING, Any

from frcnn.errors import UserError

if TYPE_CHECKING:
    from frcnn.predictor import Prediction, Predictor, load

__version__ = "0.1.0"
__all__ = ["Prediction", "Predictor", "UserError", "load"]


def __getattr__(name: str) -> Any:
    """Import torch on first use, so that commands which need none start at once."""
    if name not in __all__:
        raise AttributeError(f"module 'frcnn' has no attribute {name!r}")
    from frcnn import predictor

    return getattr(predictor, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
