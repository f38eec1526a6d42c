import os

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._dynamo.utils import counters

from frcnn.data.batch_plan import TrainingPlan
from frcnn.data.loader import make_batch
from frcnn.errors import UserError
from tests.data.scenes import coloured_boxes
from tests.gpu.steps import batch, run_config, training_step

MOST_GRAPHS = 15  # docs/gpu.md states this bound
EVERY_OPTION = {
    "model.backbone.norm": "live",
    "model.neck.norm": "group",
    "model.rpn.matcher": "greedy",
    "model.rpn.convs": 2,
    "model.roi.convs": 1,
    "model.roi.norm": "live",
    "model.roi.dropout": 0.1,
    "model.roi.pool_samples": 0,
    "model.roi.box_loss": "ciou",
    "model.roi.dynamic": True,
    "model.roi.dynamic_interval": 1,
}


@pytest.fixture
def compile_with(monkeypatch):
    """Puts another backend in Inductor's place, and lists the graphs that it is given."""
    compile, graphs = torch.compile, []

    def choose(backend):
        def listing(graph, inputs):
            graphs.append(graph)
            return backend(graph, inputs)

        monkeypatch.setattr(
            torch, "compile", lambda f, options, **rest: compile(f, backend=listing, **rest)
        )
        return graphs

    counters.clear()
    yield choose
    torch.compiler.reset()


def as_traced(graph, inputs):
    return graph.forward


def assert_same_step(compiled, eager, batch, step=0, tolerance=1e-5):
    found, expected = (each(batch, step, 0.01) for each in (compiled, eager))
    assert found.updated
    close = {"rtol": tolerance, "atol": tolerance / 10}
    torch.testing.assert_close(found.terms, expected.terms, **close)
    torch.testing.assert_close(compiled.optimiser.gradients, eager.optimiser.gradients, **close)
    torch.testing.assert_close(compiled.detector.state_dict(), eager.detector.state_dict(), **close)


@torch._dynamo.config.patch(recompile_limit=2)  # the step must raise this for itself
def test_200_multi_scale_steps_stay_within_the_bound_and_equal_eager_ones(compile_with, tmp_path):
    graphs = compile_with(as_traced)
    frames = [(60, 64), (48, 80), (40, 96), (64, 48), (90, 40), (30, 30), (48, 64)]
    split = coloured_boxes(tmp_path, frames * 3, [0, 1, 2, 3] * 5 + [9])
    settings = {
        "augment.short_sides": [32, 40, 48, 56, 64],
        "augment.long_side": 128,
        "augment.scale_range": [0.8, 1.0],
        "model.input.canvas_multiple": 8,
        "train.fixed_shapes": True,
    }
    plan = TrainingPlan(split, run_config(settings))
    compiled, eager = (training_step(settings | {"compile": on}) for on in (True, False))
    orders = [plan.order(step) for step in range(200)]
    for step, order in enumerate(orders):
        pictures = make_batch(order)
        eager.optimiser.weights.copy_(compiled.optimiser.weights)  # or rounding would build up
        expected = eager.gradients(pictures)
        result = compiled(pictures, step, 0.002)
        assert result.updated
        torch.testing.assert_close(result.terms, expected, rtol=1e-4, atol=1e-6)

    assert len({sample.view.size for order in orders for sample in order.samples}) > 100
    shapes = {(order.canvas, order.object_slots) for order in orders}
    assert 8 < len(graphs) == len({canvas for canvas, _ in shapes}) + len(shapes) <= MOST_GRAPHS
    assert not counters["graph_break"]


def test_accumulated_gradients_and_updates_equal_eager_ones(compile_with):
    graphs = compile_with(torch._dynamo.lookup_backend("aot_eager"))
    settings = {"train.batch_size": 4, "train.micro_batch": 2, "optim.ema": 0.9}
    compiled, eager = (training_step(settings | {"compile": on}) for on in (True, False))
    addresses = [weight.grad.data_ptr() for weight in compiled.optimiser.parameters.values()]
    for step in range(3):
        assert_same_step(compiled, eager, batch(4, seed=step), step)
    assert len(graphs) == 2
    assert addresses == [w.grad.data_ptr() for w in compiled.optimiser.parameters.values()]


def test_every_option_gives_two_graphs_that_leave_the_weights_in_place(compile_with):
    graphs = compile_with(as_traced)
    compiled, eager = (training_step(EVERY_OPTION | {"compile": on}) for on in (True, False))
    for step in range(2):
        assert_same_step(compiled, eager, batch(2, seed=step), step, tolerance=1e-3)
    first, second = graphs
    # A CUDA graph copies every input whose address is not known to be fixed, on every step.
    for graph in graphs:
        for node in graph.graph.find_nodes(op="placeholder"):
            is_fixed = bool(node.meta["tensor_dict"].get("_dynamo_static_input_type"))
            assert is_fixed == node.name.startswith("l_self"), node.name
    # Each further output with a gradient would cost a map of zeros in the backward pass.
    (outputs,) = first.graph.output_node().args
    assert sum(node.meta["example_value"].requires_grad for node in outputs) == 1


def test_float32_layers_stay_so_in_the_backward_pass(compile_with):
    types = set()

    def note_products(graph, inputs):
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default):
            types.add(node.meta["val"].dtype)
        return boxed_nop(graph, inputs)

    compile_with(aot_autograd(fw_compiler=boxed_nop, bw_compiler=note_products))
    assert training_step({"compile": True, "precision": "bf16"})(batch(2), 0, 0.01).updated
    assert types == {torch.bfloat16, torch.float32}


def test_a_missing_compiler_is_named_with_the_remedy(compile_with):
    def backend(graph, inputs):
        raise RuntimeError("No working C++ compiler found")

    compile_with(backend)
    with pytest.raises(UserError, match=r"(?s)No working C\+\+ compiler found\n.*compile=false"):
        training_step({"compile": True})(batch(2), 0, 0.01)


@pytest.mark.skipif(not os.environ.get("FRCNN_TEST_INDUCTOR"), reason="it compiles for minutes")
def test_inductor_equals_eager():
    compiled, eager = (training_step({"compile": on}) for on in (True, False))
    for step in range(3):
        assert_same_step(compiled, eager, batch(2, seed=step), step, tolerance=1e-4)
