"""ResNet: four stages of residual blocks, each at half the resolution of the last."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

import nnkit as nn
from nnkit import functional as F
from nnkit.errors import ArgumentError, ShapeError
from nnkit.models.config import Config, without
from nnkit.models.parts import Data
from nnkit.models.pretrained import Pretrained

_MODEL_ARGS = "in_chans", "layers", "channels"  # timm keeps these apart


@dataclass(frozen=True, kw_only=True)
class ResNetConfig(Config):
    """The settings of a `ResNet`, named as in timm's `config.json`."""

    architecture: Literal[
        "resnet18", "resnet34", "resnet26", "resnet50", "resnet101", "resnet152"
    ] = "resnet18"
    num_classes: int = 1000
    in_chans: int = 3
    layers: tuple[int, ...] | None = None  # blocks in each stage, if not the architecture's
    channels: tuple[int, ...] = (64, 128, 256, 512)
    pretrained_cfg: dict[str, Any] = field(default_factory=dict)  # how to prepare an image

    fixed: ClassVar = {"global_pool": "avg"}
    idle = "num_features label_names label_descriptions"

    @classmethod
    def from_json(cls, settings: Mapping[str, Any]) -> Self:
        arguments = settings.get("model_args") or {}
        if not isinstance(arguments, dict):
            raise ArgumentError(f"expected model_args to be an object, got {arguments!r}")
        return super().from_json(without(settings, "model_args") | arguments)

    def to_json(self) -> dict[str, Any]:
        settings = super().to_json()
        arguments = {x: settings[x] for x in _MODEL_ARGS if settings[x] != getattr(type(self), x)}
        return without(settings, *_MODEL_ARGS) | {"model_args": arguments}

    def with_labels(self, count: int) -> Self:
        if count == self.num_classes:
            return self
        labels = "label_names", "label_descriptions", "num_classes"
        notes, recipe = without(self.notes, *labels), without(self.pretrained_cfg, *labels)
        return replace(self, num_classes=count, notes=notes, pretrained_cfg=recipe)


def conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


def shortcut(inputs: int, outputs: int, stride: int) -> nn.Sequential:
    if (inputs, stride) == (outputs, 1):
        return nn.Sequential()
    return nn.Sequential(conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    expansion = 1

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        self.conv1, self.bn1 = conv(inputs, width, 3, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = conv(width, width, 3), nn.BatchNorm2d(width)
        self.downsample = shortcut(inputs, width, stride)

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        y = F.relu(self.bn1(self.conv1(x)))
        return F.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class Bottleneck(nn.Module):
    expansion = 4

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        outputs = width * self.expansion
        self.conv1, self.bn1 = conv(inputs, width, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = conv(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = conv(width, outputs, 1), nn.BatchNorm2d(outputs)
        self.downsample = shortcut(inputs, outputs, stride)

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        y = F.relu(self.bn1(self.conv1(x)))
        y = F.relu(self.bn2(self.conv2(y)))
        return F.relu(self.bn3(self.conv3(y)) + self.downsample(x))


_LAYOUTS: dict[str, tuple[type[BasicBlock | Bottleneck], tuple[int, ...]]] = {
    "resnet18": (BasicBlock, (2, 2, 2, 2)),
    "resnet34": (BasicBlock, (3, 4, 6, 3)),
    "resnet26": (Bottleneck, (2, 2, 2, 2)),
    "resnet50": (Bottleneck, (3, 4, 6, 3)),
    "resnet101": (Bottleneck, (3, 4, 23, 3)),
    "resnet152": (Bottleneck, (3, 8, 36, 3)),
}


class ResNet(Pretrained[ResNetConfig]):
    """timm's standard ResNets."""

    config_type, head = ResNetConfig, "fc"

    def __init__(self, config: ResNetConfig) -> None:
        super().__init__(config)
        block, depths = _LAYOUTS[config.architecture]
        depths = config.layers or depths
        if not len(depths) == len(config.channels) == 4:
            raise ArgumentError(f"expected 4 layers and channels, got {depths}, {config.channels}")
        inputs, stages = 64, []
        self.conv1, self.bn1 = conv(config.in_chans, inputs, 7, stride=2), nn.BatchNorm2d(inputs)
        for depth, width, stride in zip(depths, config.channels, (1, 2, 2, 2), strict=True):
            first, inputs = block(inputs, width, stride), width * block.expansion
            stages.append(
                nn.Sequential(first, *(block(inputs, width, 1) for _ in range(depth - 1)))
            )
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.fc = nn.Linear(inputs, config.num_classes)

    def forward(self, images: Data) -> nn.Tensor:
        """Logits `(batch, classes)` for normalized images `(batch, channels, height, width)`."""
        x = self.conv1(images)
        if x.ndim != 4:
            raise ShapeError("expected images (batch, channels, height, width); add a batch axis")
        x = F.max_pool2d(F.relu(self.bn1(x)), 3, stride=2, padding=1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean(axis=(2, 3)))

    def current_config(self) -> ResNetConfig:
        return self.config.with_labels(getattr(self.fc, "out_features", self.config.num_classes))
