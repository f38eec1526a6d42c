"""Where the public data sets are, and their checksums.

The checksums of VOC and COCO are those in torchvision's data set classes. BCCD's authors publish
none: this one is what another project recorded for GitHub's archive of that commit.
"""

from frcnn.data.download import Archive, Part

_VOC = "https://thor.robots.ox.ac.uk/pascal/VOC"
_COCO = "http://images.cocodataset.org"
_BCCD_COMMIT = "d272fb14cdff6e473fafeeeba32aba5f560e9e43"

_VOC07_TRAINVAL = Archive(
    f"{_VOC}/voc2007/VOCtrainval_06-Nov-2007.tar", "md5:c52e279531787c972589f7e41ab4ae64"
)
_VOC07_TEST = Archive(
    f"{_VOC}/voc2007/VOCtest_06-Nov-2007.tar", "md5:b6e924de25625d8de591ea690078ad9f"
)
_VOC12_TRAINVAL = Archive(
    f"{_VOC}/voc2012/VOCtrainval_11-May-2012.tar", "md5:6cd6e144f989b92b3379bac3b3de84fd"
)
_COCO_LABELS = Archive(
    f"{_COCO}/annotations/annotations_trainval2017.zip",
    "sha256:113a836d90195ee1f884e704da6304dfaaecff1f023f49b6ca93c4aaae470268",
)
_COCO_VAL = Archive(
    f"{_COCO}/zips/val2017.zip",
    "sha256:4f7e2ccb2866ec5041993c9cf2a952bbed69647b115d0f74da7ce8f4bef82f05",
)
_COCO_TRAIN = Archive(
    f"{_COCO}/zips/train2017.zip",
    "sha256:69a8bb58ea5f8f99d24875f21416de2e9ded3178e903f1f7603e283b9e06d929",
)
_BCCD = Archive(
    f"https://github.com/Shenggan/BCCD_Dataset/archive/{_BCCD_COMMIT}.zip",
    "sha256:e2ed144a0a2c6dbe351f3ddb09fb8ff2c9ad4f947bdf42b6a52dd4f38a996ba9",
)

PUBLIC_SETS = {
    "voc07": [Part("VOCdevkit/VOC2007", "ImageSets/Main/test.txt", (_VOC07_TRAINVAL, _VOC07_TEST))],
    "voc12": [Part("VOCdevkit/VOC2012", "ImageSets/Main/trainval.txt", (_VOC12_TRAINVAL,))],
    "coco2017": [
        Part("annotations", "instances_train2017.json", (_COCO_LABELS,)),
        Part("val2017", "000000000139.jpg", (_COCO_VAL,)),
        Part("train2017", "000000000009.jpg", (_COCO_TRAIN,)),
    ],
    "bccd": [Part("BCCD", "ImageSets/Main/test.txt", (_BCCD,), f"BCCD_Dataset-{_BCCD_COMMIT}")],
}
