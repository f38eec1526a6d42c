"""That a training step never makes the host wait for a GPU, shown without one.

Fake tensors have a shape, a type and a device but no values, so reading one fails, and so does an
operator whose shape depends on values. NMS and the greedy matcher are each one opaque operator.
"""

from collections import Counter

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from frcnn.models.detector import Detector
from tests.gpu.steps import CLASSES, batch, run_config, training_step

aten = torch.ops.aten
READS = {aten._local_scalar_dense, aten.lift_fresh, aten.nonzero, aten.masked_select, aten.equal}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
VARIANTS = {
    "default": {},
    "cascade": {"model.roi.cascade_ious": [0.6], "model.roi.box_loss": "giou"},
    "options": {
        "model.backbone.norm": "live",
        "model.neck.norm": "group",
        "model.rpn.matcher": "greedy",
        "model.rpn.border_margin": 0,
        "model.roi.convs": 1,
        "model.roi.norm": "live",
        "model.roi.dropout": 0.1,
        "model.roi.iou_aware_scores": True,
        "model.roi.dynamic": True,
        "model.roi.dynamic_interval": 1,
        "optim.name": "adamw",
        "optim.clip_norm": 1,
        "optim.ema": 0.9,
    },
}
each_variant = pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
cuda_build = pytest.mark.skipif(not torch.version.cuda, reason="fake CUDA needs a CUDA build")


class HostWait(AssertionError):
    pass


class NoWaiting(TorchDispatchMode):
    """Counts operators, and refuses those that would wait on a GPU yet pass on fake tensors."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kind = operator.overloadpacket
        tensors = [t for t in tree_leaves(args) if isinstance(t, torch.Tensor)]
        masks = kind in INDEXING and any(i.dtype == torch.bool for i in args[1] if i is not None)
        if kind in READS or masks:
            raise HostWait(operator)
        output = operator(*args, **(kwargs or {}))
        if operator.namespace != "prim":  # those only ask for a fake tensor's device
            tensors += [t for t in tree_leaves(output) if isinstance(t, torch.Tensor)]
            if len({t.device.type for t in tensors}) > 1:
                raise HostWait(operator)
            self.counts[str(operator)] += 1
        return output


def empty_on(device, tensors):
    return tree_map_only(
        torch.Tensor,
        lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device),
        tensors,
    )


def without_values(detector, device):
    for module in detector.modules():
        for name, weight in module.named_parameters(recurse=False):
            setattr(
                module, name, torch.nn.Parameter(empty_on(device, weight), weight.requires_grad)
            )
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, empty_on(device, buffer))
    return detector


@cuda_build
@pytest.mark.parametrize(
    "waits",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x.index_put_((x > 0,), x.sum()),
        lambda x: x[:, [0, 2]],
        lambda x: x.new_tensor([1.0]),
        lambda x: torch.ones(3).to(x.device),
        lambda x: x.cpu(),
    ],
)
def test_the_watch_catches_what_waits(waits):
    with FakeTensorMode():
        x = torch.empty(2, 3, device="cuda")
        with pytest.raises(HostWait), NoWaiting():
            waits(x)


@cuda_build
@each_variant
def test_the_forward_pass_stays_on_the_gpu_with_float32_losses(settings):
    detector, inputs = Detector(run_config(settings).model, CLASSES), batch(2)[:3]
    with FakeTensorMode(), torch.no_grad():
        detector, inputs = without_values(detector, "cuda"), empty_on("cuda", inputs)
        torch.set_autocast_enabled("cuda", True)  # the context manager asks for a real GPU
        try:
            with NoWaiting():
                first = detector.first_stage(inputs[0])
                losses, counts = detector.losses(*inputs, first)
        finally:
            torch.set_autocast_enabled("cuda", False)
    assert first.table.rows.dtype == torch.get_autocast_dtype("cuda")
    precise = [*losses.values(), first.logits, first.proposals.boxes]
    assert {values.dtype for values in precise} == {torch.float32}
    assert all(values.is_cuda for values in (losses | counts).values())


def operators_of_both_passes(settings, images):
    detector, inputs = Detector(run_config(settings).model, CLASSES), batch(images)[:3]
    with FakeTensorMode():
        detector, inputs = without_values(detector, "meta"), empty_on("meta", inputs)
        with NoWaiting() as watch:
            sum(detector.losses(*inputs)[0].values()).sum().backward()
    assert all(w.grad is not None for w in detector.parameters() if w.requires_grad)
    return watch.counts


@each_variant
def test_both_passes_take_the_same_operators_for_any_batch(settings):
    few, many = (operators_of_both_passes(settings, images) for images in (2, 16))
    assert few == many
    assert few["frcnn.nms.default"] == 1


@pytest.mark.parametrize(
    "settings", [{}, VARIANTS["options"] | {"precision": "fp16"}, {"optim.name": "muon"}]
)
def test_the_whole_step_with_its_update_reads_nothing(settings, monkeypatch):
    monkeypatch.setattr("frcnn.ops.onednn._ON_X86", False)  # its bands are for a CPU alone
    counts = []
    for images in (2, 5):
        step, pictures = training_step(settings | {"train.batch_size": images}), batch(images)
        with NoWaiting() as watch:
            result = step(pictures, 0, 0.01)
        assert result.gradient_norm > 0
        counts.append(watch.counts)
    assert counts[0] == counts[1]
