import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from frcnn.ops import onednn, winograd
from frcnn.ops.convolution import conv2d, linear

pytestmark = pytest.mark.skipif(not onednn.runs(torch.ones(1)), reason="needs oneDNN on x86")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def layer(features, weight):
    return torch.randn(features), torch.randn(weight) / weight[1] ** 0.5, torch.randn(weight[0])


def with_gradients(function, inputs, dtype):
    inputs = [part.to(dtype, copy=True).requires_grad_() for part in inputs]
    output = function(*inputs)
    gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return output, *torch.autograd.grad(output, inputs, gradient.to(output.dtype))


def assert_near(found, expected):
    for ours, exact in zip(found, expected, strict=True):
        assert ours.shape == exact.shape
        assert (ours - exact).abs().max() <= 2e-5 * exact.abs().max()


@pytest.mark.parametrize("band", [1, 200, 10**6])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 5, 8, 12), (3, 17, 7, 7), (2, 16, 13, 2)])
def test_winograd_equals_direct_convolution(shape, band, monkeypatch):
    monkeypatch.setattr(winograd, "_BAND_VALUES", band)
    features, weight, bias = inputs = layer(shape, (6, shape[1], 3, 3))
    output, _, of_weight, _ = with_gradients(
        lambda *parts: F.conv2d(*parts, padding=1), inputs, torch.float64
    )
    gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    found = winograd.convolve(features, weight, bias, False)
    assert_near((found, winograd.weight_gradient(features, gradient)), (output, of_weight))


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize(
    ("shape", "side", "padding", "kernel"),
    [
        ((2, 128, 33, 35), 3, (1, 1), "Winograd"),
        ((9, 8, 3, 3), 3, (0, 0), "Unsqueeze"),
        ((2, 7, 5, 6), 1, (0, 0), "Linear"),
    ],
)
def test_fast_convolutions_equal_plain_ones(shape, side, padding, kernel, relu, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    inputs = layer(shape, (130, shape[1], side, side))
    found = with_gradients(
        lambda *parts: conv2d(*parts, padding=padding, relu=relu), inputs, torch.float32
    )
    # Rounding may put a value near zero on either side of the ReLU.
    passed = found[0] > 0 if relu else 1
    expected = with_gradients(
        lambda *parts: F.conv2d(*parts, padding=padding) * passed, inputs, torch.float64
    )
    assert kernel in found[0].grad_fn.name()
    assert_near(found, expected)
    assert not relu or found[0].min() == 0


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 1), (37, 50, 3), (8, 1, 70)])
def test_linear_equals_the_plain_one(rows, inputs, outputs, relu):
    parts = layer((rows, inputs), (outputs, inputs))
    found = with_gradients(lambda *p: linear(*p, relu), parts, torch.float32)
    plain = (lambda *p: F.linear(*p).relu()) if relu else F.linear
    assert_near(found, with_gradients(plain, parts, torch.float64))


def test_results_repeat_and_may_be_changed_in_place():
    inputs = layer((1, 128, 52, 48), (128, 128, 3, 3))[:2]

    def residual(features, weight):
        return conv2d(features, weight, None, padding=(1, 1)).add_(features).relu_()

    first, second = (with_gradients(residual, inputs, torch.float32) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_other_types_and_tracers_get_the_plain_operator():
    def kernel_of(dtype):
        parts = [p.to(dtype).requires_grad_() for p in layer((1, 128, 52, 48), (128, 128, 3, 3))]
        output = conv2d(*parts, padding=(1, 1))
        return output.grad_fn.name(), output.dtype

    assert kernel_of(torch.float64) == ("ConvolutionBackward0", torch.float64)
    with torch.autocast("cpu", torch.bfloat16):
        assert kernel_of(torch.float32) == ("ConvolutionBackward0", torch.bfloat16)
    with FakeTensorMode():
        assert kernel_of(torch.float32) == ("ConvolutionBackward0", torch.float32)
    parts = layer((4, 5), (3, 5))
    traced = torch.compile(linear, fullgraph=True, backend="eager")
    assert torch.equal(traced(*parts), F.linear(*parts))
