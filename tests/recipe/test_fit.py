"""The rules of docs/fitting.md, on labels alone."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from frcnn.cli.compose import Library
from frcnn.config.run import Request
from frcnn.config.section import to_flat, updated
from frcnn.errors import UserError
from frcnn.recipe.objects import sample_objects
from frcnn.recipe.resolve import resolve
from frcnn.recipe.tiers import Machine
from tests.data.scenes import labels_only
from tests.reference import targets as plain

CPU, GPU = Machine(on_gpu=False, cores=2), Machine(on_gpu=True, cores=16)


def split_of(frame=(480, 640), count=5, sizes=(40, 120), elongation=1.0, pictures=40, seed=0):
    rng = np.random.default_rng(seed)
    size = np.exp(rng.uniform(*np.log(sizes), (count * pictures, 1)))
    sides = size * elongation ** (rng.choice([-0.5, 0.5], size.shape) * [1, -1])
    sides = np.minimum(sides, frame[::-1])
    corners = rng.random(sides.shape) * (frame[::-1] - sides)
    split = labels_only([frame] * pictures, [count] * pictures)
    return replace(split, boxes=np.hstack([corners, corners + sides]), areas=sides.prod(1))


def fitted(split=None, typed=None, machine=CPU, recipe=None, start=None):
    request = Request(recipe or {}, {"data.root": "pictures"} | (typed or {}), "run")
    return resolve(request, split or split_of(), None, machine, start)


HARD = {
    "tiny": {"frame": (768, 1024), "sizes": (8, 8)},
    "thin": {"sizes": (35, 70), "elongation": 10},
    "dense": {"count": 300, "sizes": (14, 26)},
    "large": {"count": 1, "sizes": (200, 450), "elongation": 1.5},
}


@pytest.mark.parametrize("name", HARD)
def test_nearly_all_unseen_objects_have_a_good_anchor(name):
    model = fitted(split_of(**HARD[name])).model
    unseen = split_of(**HARD[name] | {"count": 5, "pictures": 20, "seed": 1})
    height, width = model.input.resized(*unseen.sizes[0])
    boxes = torch.from_numpy(unseen.boxes * height / unseen.sizes[0, 0]).float()
    best = torch.zeros(len(boxes))
    for stride, sizes in zip(model.strides, model.anchors.sizes, strict=True):
        cell = plain.anchors(1, 1, stride, sizes, model.anchors.ratios).float()
        for number, box in enumerate(boxes):
            shift = ((box[:2] + box[2:]) / 2 // stride * stride).repeat(2)
            best[number] = max(best[number], box_iou(box[None], cell + shift).max())
    assert (best >= 0.5).float().mean() >= 0.95


@pytest.mark.parametrize("seed", range(3))
def test_anchors_for_thin_objects_leave_a_margin(seed):
    split = split_of((384, 512), sizes=(35, 70), elongation=10, pictures=80, seed=seed)
    assert sample_objects(split).share_with_good_anchor(fitted(split).model) >= 0.99


def test_small_objects_get_larger_pictures_seen_through_windows():
    tiny, large = (fitted(split_of(**HARD[name])) for name in ("tiny", "large"))
    assert tiny.model.input.short_side > 768 and large.model.input.short_side < 480
    assert max(tiny.augment.crop) < 400 and tiny.augment.focus > 0 == large.augment.focus
    assert tiny.model.strides[-1] < large.model.strides[-1]


def test_one_large_object_among_hundreds_of_small_ones_fits_the_window():
    split = split_of(**HARD["dense"])
    split.labels[:] = 0
    split.boxes[0], split.labels[0] = (0, 0, 640, 480), 2  # a stray label
    assert fitted(split).augment.crop == (160, 160)
    split.boxes[1::300] = np.arange(40)[:, None] + (100, 100, 400, 400)
    split.labels[1::300] = 1
    config = fitted(split)
    assert min(config.augment.crop) >= 0.8 * 300 * config.model.input.scale(480, 640)
    assert config.model.strides[-1] >= 32


def test_small_objects_yield_half_their_size_to_large_ones_beside_them():
    config = fitted(split_of(sizes=(8, 480)))
    assert config.model.input.short_side < 640 and max(config.augment.crop) <= 416


def test_a_dense_set_has_room_for_all_its_objects():
    model = fitted(split_of(**HARD["dense"])).model
    assert model.test.max_detections >= 300 and model.rpn.test_top_n >= 600
    whole = fitted(split_of(**HARD["dense"]), {"augment.crop": [2000, 2000]})
    assert whole.model.roi.samples >= 900 > model.roi.samples


def test_a_rare_class_is_repeated():
    split = split_of()
    assert fitted(split).augment.repeat_threshold == 0
    rare = replace(split, labels=(np.arange(len(split.labels)) == 0).astype(int))
    assert fitted(rare).augment.repeat_threshold > 1 / len(split)


def test_the_network_grows_with_the_device_and_the_time():
    many = split_of(pictures=1000)
    brief, long = (fitted(many, {"train.minutes": minutes}).model for minutes in (1.0, 30.0))
    full = fitted(machine=GPU).model
    names = [model.backbone.name[:8] for model in (brief, long, full)]
    assert names == ["resnet18", "resnet34", "resnet50"]
    assert (full.neck.channels, full.roi.width) == (256, 1024)


def test_time_to_spare_for_each_picture_goes_into_detail():
    longer = {"train.minutes": 10.0}
    many, few = (fitted(split_of(sizes=(40, 44), pictures=n), longer) for n in (900, 90))
    spans = [40 * config.model.input.scale(480, 640) for config in (many, few)]
    assert spans == pytest.approx([20, 30], abs=2)
    assert [config.model.strides[-1] for config in (many, few)] == [16, 32]
    assert few.augment.focus == 0  # it still sees whole pictures
    for sizes in (10, 12), (200, 300):  # no size within reach would help either
        assert fitted(split_of(sizes=sizes), longer).model.backbone.name == many.model.backbone.name


def test_a_scarce_class_of_small_objects_sets_the_size():
    split = split_of(count=50, sizes=(100, 120))
    split.labels[:] = 0
    split.boxes[::100], split.labels[::100] = np.arange(20)[:, None] + (0, 0, 30, 30), 1
    assert 30 * fitted(split).model.input.scale(480, 640) == pytest.approx(20, abs=1)


def test_statistics_stay_frozen_where_a_batch_is_split_or_tiny():
    assert fitted().model.backbone.norm == "live"
    assert fitted(machine=replace(CPU, ranks=2)).model.backbone.norm == "frozen"
    assert fitted(typed={"augment.crop": [1024, 1024]}).model.backbone.norm == "frozen"
    for key in ("train.batch_size", "train.micro_batch"):
        assert fitted(typed={key: 1}).model.backbone.norm == "frozen"


def test_muon_is_for_live_statistics_and_fresh_heads():
    live = fitted()
    assert live.optim.name == "muon"
    others = (
        fitted(typed={"model.backbone.norm": "live"}, machine=GPU),
        fitted(typed={"model.backbone.name": "resnet50_gn"}),
        fitted(typed={"optim.lr": 3e-4}),
        fitted(typed={"model.backbone.norm": "frozen"}),
        fitted(typed={"init": "model"}, start=live.model),
    )
    assert {config.optim.name for config in others} == {"adamw"}


def test_a_mirrored_view_needs_a_longer_run_that_trains_on_mirrored_pictures():
    longer, one_way = {"train.minutes": 30.0}, {"augment.flip": 0}
    mirroring = fitted(typed=longer).model
    assert (mirroring.test.nms, fitted().model.test.nms) == ("soft", "hard")
    assert mirroring.test.flip and not fitted().model.test.flip
    assert not fitted(typed=longer | one_way).model.test.flip
    assert not fitted(typed=one_way | {"init": "model"}, start=mirroring).model.test.flip


def test_a_few_large_objects_do_not_bring_in_the_last_stage():
    few, most = (split_of((192, 256), sizes=sizes) for sizes in ((20, 240), (120, 190)))
    assert [fitted(split).model.strides[-1] for split in (few, most)] == [16, 32]


def test_each_fitted_key_is_printed_and_gives_way_to_the_users_value(caplog):
    with caplog.at_level(logging.INFO, "frcnn"):
        chosen = to_flat(fitted())
    unfitted = to_flat(fitted(typed={"fit": False}))
    changed = [key for key in chosen if chosen[key] != unfitted[key]]
    assert len(changed) > 30
    for key in changed:
        assert f"{key}=" in caplog.text
        assert to_flat(fitted(typed={key: unfitted[key]}))[key] == unfitted[key]


def test_given_anchors_keep_a_pyramid_that_suits_their_count():
    usual = fitted().model
    own = [[30.0]] * len(usual.strides)
    assert fitted(typed={"model.anchors.sizes": own}).model.strides == usual.strides
    assert fitted(typed={"model.anchors.sizes": [[30.0]] * 5}).model.strides == (4, 8, 16, 32, 64)


@pytest.mark.parametrize("strides", [(8, 16), (8, 16, 32), (8, 16, 32, 64)])
def test_given_anchors_say_where_the_pyramid_ends(strides):
    assert fitted(typed={"model.anchors.sizes": [[30.0]] * len(strides)}).model.strides == strides


def test_init_keeps_a_size_at_which_small_objects_span_32_px():
    split = split_of(sizes=(25, 30))
    start = updated(fitted(split).model, {"input.short_side": 608})
    assert fitted(split, {"init": "model"}, start=start).model.input.short_side == 608


def test_the_inside_filter_gets_whole_pictures_of_the_papers_size():
    config = fitted(recipe=Library().recipe({"model": "vgg16"}))
    assert (config.model.input.short_side, config.augment.crop) == (600, None)


def test_an_experiment_is_the_same_on_any_data_and_machine():
    recipe = Library().recipe({"experiment": "coco_r50_fpn_1x"})
    assert fitted(recipe=recipe) == fitted(split_of(**HARD["tiny"]), None, GPU, recipe)


def test_a_stored_config_chooses_nothing_again():
    start = fitted().model
    first = fitted(typed={"init": "model", "model.roi.width": 77}, start=start)
    assert fitted(split_of(**HARD["tiny"]), None, GPU, to_flat(first), start) == first


def test_init_brings_its_architecture():
    start = updated(fitted().model, {"neck.channels": 40})
    model = fitted(split_of(seed=1), {"init": "model"}, start=start).model
    assert (model.neck, model.anchors) == (start.neck, start.anchors)


def test_inits_anchors_are_fitted_again_if_they_miss_the_objects():
    start, split = fitted().model, split_of(**HARD["thin"])
    model = fitted(split, {"init": "model"}, start=start).model
    assert sample_objects(split).share_with_good_anchor(model) > 0.8
    assert np.shape(model.anchors.sizes) == np.shape(start.anchors.sizes)
    assert len(model.anchors.ratios) == len(start.anchors.ratios)


def test_given_anchors_that_miss_the_objects_are_named(caplog):
    fitted(typed={"model.anchors.sizes": [[900.0], [900.0]]})
    assert "Only 0% of the objects have a good anchor" in caplog.text


def test_an_experiment_takes_only_the_architecture_from_init():
    recipe, start = Library().recipe({"experiment": "coco_r50_fpn_1x"}), fitted().model
    model = fitted(typed={"init": "model"}, recipe=recipe, start=start).model
    assert (model.input.long_side, model.roi.samples, model.rpn.positive_iou) == (1333, 512, 0.7)
    assert (model.neck, model.anchors) == (start.neck, start.anchors)


def test_no_fitted_key_cancels_a_given_one():
    size = fitted(typed={"augment.short_sides": [480, 960]}).model.input
    assert size.resized(480, 640) == (960, 1280)
    size = fitted(typed={"init": "m", "model.input.short_side": 960}, start=fitted().model)
    assert size.model.input.resized(480, 640) == (960, 1280)
    rpn = fitted(typed={"model.roi.samples": 512, "model.rpn.test_top_n": 2000}).model.rpn
    assert rpn.train_pre_nms > rpn.train_top_n > 512 and rpn.test_pre_nms > 2000


def test_a_shortened_rerun_still_lowers_its_rate():
    stored = to_flat(fitted(typed={"train.steps": 1500, "optim.hold_steps": 300}))
    assert fitted(typed={"train.steps": 200}, recipe=stored).optim.hold_steps == 40


@pytest.mark.parametrize(
    "change", [{"train.steps": 200}, {"train.batch_size": 2}, {"train.minutes": 3}]
)
def test_corrections_stay_only_with_their_own_length(change):
    stored = to_flat(fitted(typed={"train.steps": 1500, "train.corrections": [[600, 1200]]}))
    assert fitted(recipe=stored).train.corrections == ((600, 1200),)
    assert fitted(typed=change, recipe=stored).train.corrections == ()


@pytest.mark.parametrize("corrections", [[[9, 9]], [[20, 30]], [[5, 30], [5, 40]]])
def test_corrections_out_of_order_are_refused(corrections):
    with pytest.raises(UserError, match=r"train\.corrections: step"):
        fitted(typed={"train.steps": 20, "train.corrections": corrections})


def test_boxes_that_all_lie_outside_are_refused():
    split = split_of()
    with pytest.raises(UserError, match="No box of the train split lies within"):
        fitted(replace(split, boxes=split.boxes + 5000))


@pytest.mark.parametrize("seed", range(25))
def test_any_set_gets_a_valid_config(seed):
    rng = np.random.default_rng(seed)
    frame = tuple(np.exp(rng.uniform(2, 9, 2)).astype(int).tolist())
    sizes = np.sort(np.exp(rng.uniform(0, 8, 2)))
    split = split_of(frame, rng.integers(1, 500), sizes, rng.uniform(1, 20), rng.integers(1, 9))
    config = fitted(split, machine=(CPU, GPU)[seed % 2])
    assert config.train.steps > config.optim.warmup_steps
    assert np.prod(config.augment.crop) <= 2048**2
