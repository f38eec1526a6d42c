"""The architecture. A model file stores all of it. The defaults are the usual ResNet-FPN's."""

from typing import Annotated, Literal

from msgspec import Meta

from frcnn.config.section import Count, Fraction, Index, NonNegative, Positive, Section
from frcnn.errors import UserError

Norm = Literal["frozen", "live", "sync", "group"]
HeadNorm = Literal["none", "frozen", "live", "sync", "group"]
Sizes = Annotated[tuple[Positive, ...], Meta(min_length=1, max_length=64)]
Levels = Annotated[tuple[Sizes, ...], Meta(max_length=24)]
# The upper bounds keep a damaged model file from asking for unbounded time or memory.
Side = Annotated[int, Meta(ge=32, le=16384)]
Width = Annotated[int, Meta(ge=1, le=8192)]
Depth = Annotated[int, Meta(ge=0, le=16)]
Slots = Annotated[int, Meta(ge=1, le=1_000_000)]
Scales = Annotated[tuple[Annotated[float, Meta(ge=0.25, le=4)], ...], Meta(max_length=16)]
Strides = Annotated[tuple[Count, ...], Meta(min_length=1, max_length=8)]
_MOST_POOLED_POINTS = 2**25  # an image; the defaults need 200,000


class InputConfig(Section, frozen=True):
    """How a picture becomes the network's input."""

    short_side: Side = 800  # pictures are resized to this short side...
    long_side: Side = 1333  # ...or less, where the long side would pass this
    canvas_multiple: Annotated[int, Meta(ge=1, le=1024)] = 32  # padding rounds sides up to this
    mean: tuple[float, float, float] | None = None  # null: what the backbone was trained with
    std: tuple[Positive, Positive, Positive] | None = None

    def scale(self, height: int, width: int) -> float:
        """The factor by which a picture is resized."""
        return min(self.short_side / min(height, width), self.long_side / max(height, width))

    def resized(self, height: int, width: int) -> tuple[int, int]:
        scale = self.scale(height, width)
        return max(1, round(height * scale)), max(1, round(width * scale))

    def canvas(self, height: int, width: int) -> tuple[int, int]:
        """The padded size of a resized picture: never less than one cell of a stride-32 map."""
        step = self.canvas_multiple
        return -(-max(height, 32) // step) * step, -(-max(width, 32) // step) * step


class BackboneConfig(Section, frozen=True):
    name: Annotated[str, Meta(max_length=200)] = "resnet18.tv_in1k"  # any timm name
    pretrained: bool = True  # start from ImageNet weights
    norm: Norm = "frozen"  # what becomes of its batch normalisation
    norm_eps: NonNegative | None = None  # null: the network's own
    frozen_stride: Index = 4  # stages up to this stride do not learn; 0 trains them all
    strides: Strides = (4, 8, 16, 32)  # the maps used


class NeckConfig(Section, frozen=True):
    kind: Literal["fpn", "none"] = "fpn"
    channels: Width = 256
    norm: HeadNorm = "none"
    extra_levels: Depth = 1  # subsampled copies of the coarsest map, for the RPN alone


class AnchorConfig(Section, frozen=True):
    sizes: Levels = ((32,), (64,), (128,), (256,), (512,))  # one list a level
    ratios: Sizes = (0.5, 1.0, 2.0)  # height / width
    # "torchvision": rounded, on cell corners, spaced canvas // map size, and used on padding too.
    grid: Literal["centred", "torchvision"] = "centred"


class TargetConfig(Section, frozen=True):
    """How candidates are labelled, sampled and weighted. Both stages have these keys."""

    matcher: str = "max_iou"  # or "greedy"
    positive_iou: Fraction = 0.7
    negative_iou: Fraction = 0.3
    best_is_positive: bool = True  # an object's best candidates are positive at any IoU above 0
    ignore_overlap: Fraction = 0.5  # a negative further than this inside a crowd is ignored
    samples: Slots = 256
    positive_fraction: Fraction = 0.5
    balance_objects: bool = False  # objects count equally, however many positives each has
    delta_weights: tuple[Positive, Positive, Positive, Positive] = (1.0, 1.0, 1.0, 1.0)
    inside_weight: NonNegative = 1.0
    box_loss: str = "smooth_l1"  # or "l1", "iou", "giou", "diou", "ciou"
    smooth_l1_beta: NonNegative = 1 / 9
    box_loss_weight: NonNegative = 1.0  # lambda


class RpnConfig(TargetConfig, frozen=True):
    border_margin: float | None = None  # how far an anchor may cross the border; null: any way
    convs: Annotated[int, Meta(ge=1, le=4)] = 1
    train_pre_nms: Slots = 2000  # a level
    train_top_n: Slots = 1000
    test_pre_nms: Slots = 1000
    test_top_n: Slots = 1000
    nms_iou: Fraction = 0.7
    min_size: NonNegative = 0.001  # the smallest side of a proposal, in resized pixels
    min_score: Fraction = 0.0


class RoiConfig(TargetConfig, frozen=True):
    positive_iou: Fraction = 0.5
    negative_iou: Fraction = 0.5
    best_is_positive: bool = False
    samples: Slots = 512
    positive_fraction: Fraction = 0.25
    delta_weights: tuple[Positive, Positive, Positive, Positive] = (10.0, 10.0, 5.0, 5.0)

    pooler: Literal["align", "pool"] = "align"
    pool_size: Annotated[int, Meta(ge=1, le=64)] = 7
    pool_samples: Depth = 2  # a bin, along each side; 0 adapts to the box
    aligned: bool = True  # RoIAlign's half-pixel shift
    canonical_size: Positive = 224  # a box of this size is pooled at stride 16

    head: Literal["mlp", "backbone"] = "mlp"  # "backbone": VGG's fc6 and fc7, or a ResNet's res5
    convs: Depth = 0
    norm: HeadNorm = "none"  # after each of those convolutions
    layers: Depth = 2
    width: Width = 1024
    dropout: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    class_specific_boxes: bool = True
    iou_aware_scores: bool = False  # a positive's score learns the IoU of its refined box

    cascade_ious: Annotated[tuple[Fraction, ...], Meta(max_length=8)] = ()  # of later stages
    dynamic: bool = False  # Dynamic R-CNN: the IoU threshold and beta follow the proposals
    dynamic_interval: Slots = 100  # steps between their updates


class InferenceConfig(Section, frozen=True):
    min_score: Fraction = 0.05  # what is scored; the thresholds for display are separate
    objectness_share: Fraction = 0.0  # the RPN's part in a score, as an exponent
    nms: Literal["hard", "soft"] = "hard"
    nms_iou: Fraction = 0.5
    max_detections: Slots = 100
    flip: bool = False  # also look at the mirrored picture
    scales: Scales = (1.0,)  # and at these multiples of the input size


class ModelConfig(Section, frozen=True):
    input: InputConfig = InputConfig()
    backbone: BackboneConfig = BackboneConfig()
    neck: NeckConfig = NeckConfig()
    anchors: AnchorConfig = AnchorConfig()
    rpn: RpnConfig = RpnConfig()
    roi: RoiConfig = RoiConfig()
    test: InferenceConfig = InferenceConfig()

    def check(self) -> None:
        """Refuse settings that cannot go together."""
        strides, sizes = self.backbone.strides, self.anchors.sizes
        if list(strides) != sorted(strides):
            raise UserError("model.backbone.strides must go from fine to coarse.")
        if self.neck.kind == "none" and len(strides) != 1:
            raise UserError("model.neck.kind=none takes one map: set model.backbone.strides=[16].")
        if len(sizes) != len(self.strides) or len({len(level) for level in sizes}) != 1:
            raise UserError(
                f"model.anchors.sizes needs {len(self.strides)} lists of equal length, one for "
                f"each of the strides {list(self.strides)}; it is {[list(s) for s in sizes]}."
            )
        points_a_box = (self.roi.pool_size * max(self.roi.pool_samples, 1)) ** 2
        if self.rpn.test_top_n * points_a_box > _MOST_POOLED_POINTS:
            raise UserError(
                f"model.rpn.test_top_n={self.rpn.test_top_n} would not fit in memory with this "
                f"pooling. The most is {_MOST_POOLED_POINTS // points_a_box}."
            )
        if self.roi.dynamic and self.roi.cascade_ious:
            raise UserError(
                "model.roi.dynamic and model.roi.cascade_ious both set the IoU: use one."
            )

    @property
    def strides(self) -> tuple[int, ...]:
        """The stride of each map that has anchors."""
        extra = self.neck.extra_levels if self.neck.kind == "fpn" else 0
        coarsest = self.backbone.strides[-1]
        return self.backbone.strides + tuple(coarsest * 2 ** (n + 1) for n in range(extra))
