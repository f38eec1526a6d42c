"""`compile=true`: the losses as two compiled regions, which a GPU replays as CUDA graphs.

The first region ends with the proposals' NMS and the second begins after it. Only the second sees
the objects, so a new number of object slots does not compile the backbone again.
"""

from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
from torch import Tensor

from frcnn.devices import is_out_of_memory
from frcnn.errors import UserError
from frcnn.models.detector import Detector
from frcnn.models.roi_heads import Terms
from frcnn.structures import GroundTruth, Images

# Beyond this a region runs eagerly. Fixed shapes need 20 at most, and PyTorch's own limit is 8.
MOST_GRAPHS_OF_A_REGION = 64


class CompiledLosses:
    """Stands in for `detector.losses`. A call's results are overwritten by the next call's.

    CUDA graphs need weights and gradients that never move, which `Optimiser` sees to.
    """

    def __init__(self, detector: Detector, cuda_graphs: bool) -> None:
        self.forget_graphs()  # those of a sweep's earlier runs would count against the limit
        self.first_stage = _compiled(detector.first_stage, cuda_graphs)
        self.losses = _compiled(detector.losses, cuda_graphs)
        self.limit = torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS_OF_A_REGION)
        # Otherwise the backward pass is traced under autocast, and float32 layers lose their type.
        self.plain_backward = torch._functorch.config.patch(backward_pass_autocast="off")

    def __call__(self, images: Images, truth: GroundTruth, seeds: Tensor) -> tuple[Terms, Terms]:
        torch.compiler.cudagraph_mark_step_begin()
        try:
            with self.limit, self.plain_backward:
                return self.losses(images, truth, seeds, self.first_stage(images))
        except torch._dynamo.exc.ShortenTraceback as error:  # the base of all compilers' failures
            if is_out_of_memory(error):
                raise
            cause = str(error).partition("\n\n")[0]
            raise UserError(
                f"compile=true failed: {cause}\nIt needs a C++ compiler and Python's headers, and "
                "on a GPU also Triton. compile=false trains the same model without them."
            ) from error

    @staticmethod
    def forget_graphs() -> None:
        """This also frees the memory that CUDA graphs keep for themselves."""
        torch.compiler.reset()


def _compiled(region: Any, cuda_graphs: bool) -> Any:
    # Emulation turns fused multiply-adds off. With them, two kernels could round one IoU
    # differently, and then no anchor would equal its object's best.
    options = {"triton.cudagraphs": cuda_graphs, "emulate_precision_casts": True}
    return torch.compile(region, dynamic=False, options=options)  # type: ignore[arg-type]
