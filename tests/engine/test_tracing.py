"""A scene laid out by hand, in which each object is lost at a stage of its own."""

import numpy as np
import pytest
import torch

from frcnn.annotations import Results
from frcnn.cli.overrides import read_overrides
from frcnn.config.model import ModelConfig
from frcnn.config.section import key_types, updated
from frcnn.engine.tracing import Tracer
from frcnn.metrics import funnel
from frcnn.metrics.funnel import Trace, summarise_funnel
from frcnn.metrics.matching import Matching
from frcnn.models.anchor_grid import Anchors
from frcnn.models.detector import FirstStage, Stages
from frcnn.models.postprocess import select_detections
from frcnn.models.proposals import propose
from frcnn.structures import GroundTruth
from tests.metrics.cases import results_of, split_of

CONFIG = updated(ModelConfig(), {"rpn.test_top_n": 6, "test.max_detections": 2})
SIZES = torch.tensor([[400, 800]])
OBJECTS = torch.tensor([[100.0 * n, 0, 100 * n + 50, 50] for n in range(7)])


def stages_under(config):
    anchors = OBJECTS.clone()
    anchors[funnel.ANCHOR, 3] = 400  # IoU 0.125
    anchors[funnel.PROPOSED, 3] = 125  # IoU 0.4
    logits = torch.tensor([[6.0, 5, -9, 4, 3, 2, 1]])
    deltas, grid = torch.zeros(1, 7, 4), Anchors(anchors, [7], torch.ones(1, 7, dtype=torch.bool))
    proposals = propose(logits, deltas, grid, SIZES, config.rpn, training=False)

    owner = (proposals.boxes[..., 0] / 100).round().long()
    score = torch.tensor([0, 0, 0.99, 0.02, 0.9, 0.6, 0.8])[owner]
    scores = torch.stack([torch.zeros_like(score), score], -1)
    boxes = proposals.boxes + (owner == funnel.LOCATED)[..., None] * torch.tensor([0, 30, 0, 30])
    boxes = boxes[:, :, None].expand(-1, -1, 2, -1)
    detections = select_detections(scores, boxes, proposals.valid, config.test)
    return Stages(FirstStage(None, grid, logits, deltas, proposals), scores, boxes, detections)


def funnel_under(config):
    stages = stages_under(config)
    boxes = torch.cat([OBJECTS, torch.full((1, 4), torch.nan)])[None]
    truth = GroundTruth(boxes, torch.tensor([[1] * 7 + [99]]), torch.arange(8)[None] < 7)
    [trace] = Tracer(config)(stages, SIZES, truth)
    found = [part[stages.detections.valid].numpy() for part in stages.detections[:3]]
    annotations = split_of([[(1, *box) for box in OBJECTS.tolist()]], classes="ab")
    matching = Matching.of(annotations, Results(np.zeros(len(found[0]), int), *found))
    return trace, summarise_funnel(matching, trace, config)["stages"]


def with_overrides(config, words):
    """Through the command line's own parser, so that the words are known to work as printed."""
    [keys] = read_overrides(words, key_types(ModelConfig, "model."), False)
    return updated(config, {key.removeprefix("model."): value for key, value in keys.items()})


def anchor_advice(config, sides):
    recovered = np.zeros((1, len(funnel.trials(config))), bool)
    trace = Trace(np.array([funnel.ANCHOR]), np.array([sides], float), recovered)
    matching = Matching.of(split_of([[(0, 0, 0, *sides)]]), results_of())
    return summarise_funnel(matching, trace, config)["stages"]["anchor"]["overrides"]


def test_each_object_is_lost_at_its_own_stage():
    trace, stages = funnel_under(CONFIG)
    assert trace.lost_at.tolist() == list(range(7))
    assert [stage["passed"] for stage in stages.values()] == [6, 5, 4, 3, 2, 1]
    for stage in stages.values():
        assert (stage["lost_by_class"], stage["lost_by_size"]) == ({"b": 1}, {"medium": 1})
        with_overrides(CONFIG, stage["overrides"]).check()
    # A lower min_score was tried, but the cap of two detections makes it useless.
    assert [name for name, stage in stages.items() if not stage["overrides"]] == ["classified"]
    roomy = updated(CONFIG, {"test.max_detections": 100})
    assert funnel_under(roomy)[1]["classified"]["overrides"] == ["model.test.min_score=0.01"]


@pytest.mark.parametrize(
    ("name", "override"),
    [
        ("proposal_kept", "model.rpn.test_top_n=1000"),
        ("detection_kept", "model.test.max_detections=300"),
    ],
)
def test_a_tried_override_recovers_what_it_promises(name, override):
    stage = funnel_under(CONFIG)[1][name]
    assert (stage["overrides"], stage["recovers"]) == ([override], 1)
    trace, _ = funnel_under(with_overrides(CONFIG, [override]))
    assert trace.lost_at[funnel.STAGES.index(name)] == funnel.FOUND


@pytest.mark.parametrize(
    ("sides", "keys"),
    [
        ((10, 10), ["model.anchors.sizes"]),
        ((8, 80), ["model.anchors.sizes", "model.anchors.ratios"]),
        ((2, 2), ["model.input.short_side", "model.input.long_side"]),
    ],
)
def test_advice_for_objects_without_an_anchor_follows_their_shape(sides, keys):
    overrides = anchor_advice(CONFIG, sides)
    assert [word.partition("=")[0] for word in overrides] == keys
    with_overrides(CONFIG, overrides).check()


def test_anchor_advice_brings_the_maps_that_it_is_meant_for():
    maps = {"backbone.strides": [8, 16], "neck.extra_levels": 0, "anchors.sizes": [[300], [600]]}
    new_run = with_overrides(ModelConfig(), anchor_advice(updated(CONFIG, maps), (30, 30)))
    assert (new_run.strides, new_run.anchors.sizes) == ((8, 16), ((30,), (30,)))
