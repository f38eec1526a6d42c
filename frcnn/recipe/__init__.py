"""From what was asked for to a whole config. Nothing here imports torch."""
