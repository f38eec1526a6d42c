import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchvision
from torch._subclasses import FakeTensorMode

from frcnn.ops import nms as module
from frcnn.ops.nms import nms, nms_side_by_side
from frcnn.ops.soft_nms import soft_nms


def crowded(seed, rows, count, dtype=torch.float32):
    """Overlapping boxes with tied scores, repeats, empty boxes and NaN in invalid slots."""
    torch.manual_seed(seed)
    corners = 100 * torch.rand(rows, count, 2, dtype=dtype) - 20
    boxes = torch.cat([corners, corners + 20 + 30 * torch.rand_like(corners)], -1)
    boxes[:, 3::17] = boxes[:, :1]
    boxes[:, 5::19, 2] = boxes[:, 5::19, 0]
    scores = torch.randint(1, 50, (rows, count)).to(dtype) / 50
    valid = torch.rand(rows, count) < torch.linspace(1, 0, rows)[torch.randperm(rows), None]
    return boxes.masked_fill(~valid[..., None], torch.nan), scores.where(valid, torch.nan), valid


def row_by_row(boxes, scores, valid, threshold, limit):
    keep = torch.zeros_like(valid)
    for row in range(len(valid)):
        index = valid[row].nonzero()[:, 0]
        kept = torchvision.ops.nms(boxes[row, index], scores[row, index], threshold)
        keep[row, index[kept[:limit]]] = True
    return keep


@pytest.mark.parametrize("search", [nms, nms_side_by_side])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("rows", "count", "threshold", "limit"),
    [(1, 1, 0.5, 5), (4, 900, 0.7, 900), (4, 900, 0.7, 300), (60, 20, 0.3, 3), (3, 600, 0.0, 99)],
)
def test_equals_torchvision(search, dtype, rows, count, threshold, limit, monkeypatch):
    monkeypatch.setattr(module, "_GPU_CALL", 700)
    inputs = (*crowded(count + limit, rows, count, dtype), threshold, limit)
    assert torch.equal(search(*inputs), row_by_row(*inputs))


@pytest.mark.parametrize("threshold", [0.3, 0.5, 0.7])
def test_overlaps_exactly_at_the_threshold(threshold):
    boxes, scores, valid = crowded(0, 2, 1500)
    inputs = (boxes / 5).round(), scores, valid, threshold
    assert torch.equal(nms(*inputs), row_by_row(*inputs, None))


def test_nothing_valid():
    boxes, scores, valid = crowded(0, 3, 9)
    for search in (nms, nms_side_by_side):
        assert not search(boxes, scores, valid & False, 0.5, 9).any()
    assert not soft_nms(boxes, scores, valid & False, 0.5, 0.05, 9).any()


def test_traces_as_one_operator():
    inputs = crowded(0, 3, 40)
    compiled = torch.compile(nms, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs, 0.5), row_by_row(*inputs, 0.5, None))
    with FakeTensorMode() as mode:
        keep = nms(*map(mode.from_tensor, inputs), 0.5)
    assert (keep.shape, keep.dtype) == ((3, 40), torch.bool)


IN_THE_INTERPRETER = """
import sys, torch
from frcnn.ops.nms_triton import nms_on_device
torch.save([nms_on_device(*case) for case in torch.load(sys.argv[1])], sys.argv[1])
"""


def test_triton_kernel_in_the_interpreter(tmp_path):
    pytest.importorskip("triton")
    cases = [(*crowded(0, 4, count), 0.4, limit) for count, limit in [(1, 1), (70, 70), (64, 5)]]
    torch.save(cases, tmp_path / "cases.pt")
    # Triton reads this setting once, on import.
    subprocess.run(
        [sys.executable, "-c", IN_THE_INTERPRETER, tmp_path / "cases.pt"],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        cwd=Path(module.__file__).parents[2],
        check=True,
    )
    for keep, case in zip(torch.load(tmp_path / "cases.pt"), cases, strict=True):
        assert torch.equal(keep, row_by_row(*case))


def test_triton_kernel_compiles_for_a_gpu(tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from frcnn.ops.nms_triton import suppress

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = ["*fp32", "*fp32", "*i8", "i32", "fp32", "i32", "constexpr"]
    signature = dict(zip(suppress.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(suppress, signature, {"slots": 256})
    assert triton.compile(source, target=GPUTarget("cuda", 80, 32)).asm["cubin"]


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 1000, 12000])
def test_on_a_gpu(count):
    inputs = crowded(0, 4, count)
    for search in (nms, torch.compile(nms, fullgraph=True, dynamic=False)):
        keep = search(*(part.cuda() for part in inputs), 0.7, 500)
        assert torch.equal(keep.cpu(), row_by_row(*inputs, 0.7, 500))


def plain_soft_nms(boxes, scores, threshold, min_score, limit):
    waiting, picked = dict(enumerate(scores.tolist())), torch.zeros_like(scores)
    overlaps = torchvision.ops.box_iou(boxes, boxes)
    for _ in range(min(limit, len(scores))):
        best = max(waiting, key=waiting.get)
        score = waiting.pop(best)
        picked[best] = score if score > min_score else 0
        for other in waiting:
            if overlaps[best, other] > threshold:
                waiting[other] *= 1 - overlaps[best, other].item()
    return picked


@pytest.mark.parametrize("limit", [4, 100])
def test_soft_nms_equals_the_plain_loop(limit):
    boxes, scores, valid = crowded(1, 4, 40, torch.float64)
    expected = torch.zeros_like(scores)
    for row, slots in enumerate(valid):
        expected[row, slots] = plain_soft_nms(
            boxes[row, slots], scores[row, slots], 0.3, 0.1, limit
        )
    torch.testing.assert_close(soft_nms(boxes, scores, valid, 0.3, 0.1, limit), expected)
