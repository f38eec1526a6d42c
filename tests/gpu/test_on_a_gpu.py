"""What only a GPU can show. scripts/gpu_check.py runs these."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_map_only

from frcnn.devices import moved
from frcnn.engine.step import LOSSES
from frcnn.structures import Images
from tests.gpu.steps import batch, training_step

pytestmark = pytest.mark.gpu


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    yield "cuda"
    torch.cuda.set_sync_debug_mode("default")


def pinned(tensors):
    return tree_map_only(torch.Tensor, torch.Tensor.pin_memory, tensors)


def assert_near(found, expected, share):
    """As whole vectors: a GPU sums in no fixed order, so small entries may differ by much."""
    assert (found.cpu() - expected.cpu()).norm() <= share * expected.cpu().norm()


def losses(result):
    return torch.stack([result.terms[name] for name in LOSSES])


@pytest.mark.parametrize("optimiser", ["sgd", "adamw", "muon"])
def test_steps_equal_the_cpus(device, optimiser):
    settings = {"optim.name": optimiser, "optim.clip_norm": 1, "optim.ema": 0.9}
    ours, cpus = training_step(settings, device), training_step(settings)
    start = cpus.optimiser.weights.clone()
    for step in range(2):
        found, expected = (each(batch(2, step), step, 1e-5) for each in (ours, cpus))
        assert_near(losses(found), losses(expected), 1e-3)
        assert_near(ours.optimiser.gradients, cpus.optimiser.gradients, 1e-2)
    assert_near(ours.optimiser.weights.cpu() - start, cpus.optimiser.weights - start, 0.1)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_gives_nearly_the_same_losses(device, precision):
    if precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bf16")
    steps = (training_step({"precision": name}, device) for name in (precision, "fp32"))
    found, expected = (step(batch(2), 0, 0.01) for step in steps)
    assert found.updated
    assert_near(losses(found), losses(expected), 0.1)


def test_an_overflow_in_the_first_step_changes_nothing(device):
    step = training_step({"precision": "fp16", "optim.ema": 0.9}, device)
    optimiser, start = step.optimiser, step.optimiser.weights.clone()
    optimiser.loss_scale.fill_(2.0**60)
    assert not step(batch(2), 0, 0.01).updated
    assert torch.equal(optimiser.weights, start) and torch.equal(optimiser.average, start)
    optimiser.loss_scale.fill_(2.0**8)
    assert step(batch(2), 1, 0.01).updated
    assert optimiser.weights.isfinite().all() and not torch.equal(optimiser.weights, start)


def test_copies_arrive_whole_while_the_gpu_is_busy(device):
    sizes, work = torch.zeros(1, 2), torch.rand(4096, 4096, device=device)
    sources = [pinned(Images(torch.full((1, 3, 1024, 1024), n), sizes)) for n in range(20)]
    extremes = []
    for source in sources:
        work @ work
        extremes.append(torch.stack(moved(source, torch.device(device)).pixels.aminmax()))
    assert torch.stack(extremes).tolist() == [[n, n] for n in range(20)]


def test_cuda_graphs_equal_eager_steps_and_never_wait(device):
    """With accumulation and alternating canvases, which share the graphs' memory."""
    settings = {"train.batch_size": 4, "train.micro_batch": 2, "optim.ema": 0.9}
    compiled, eager = (training_step(settings | {"compile": on}, device) for on in (True, False))
    counters.clear()
    results = []
    for step in range(12):
        pictures = pinned(batch(4, step, [(64, 96), (96, 96)][step % 2]))
        eager.optimiser.weights.copy_(compiled.optimiser.weights)
        # Each graph is first run plainly and then recorded, and both make the host wait.
        torch.cuda.set_sync_debug_mode("error" if step >= 8 else "default")
        found = compiled(pictures, step, 1e-3)
        torch.cuda.set_sync_debug_mode("default")
        results.append((found, eager(pictures, step, 1e-3)))
        assert_near(compiled.optimiser.gradients, eager.optimiser.gradients, 1e-2)
    for found, expected in results:  # read late, as the monitor reads them
        assert_near(losses(found), losses(expected), 1e-3)
    assert counters["stats"]["unique_graphs"] == 4
    assert not counters["inductor"]["cudagraph_skips"]
