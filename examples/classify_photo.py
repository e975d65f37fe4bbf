"""Names what a photograph shows, with a ResNet that was trained on ImageNet."""

import argparse
import json
from importlib.resources import files
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

import nnkit as nn
from nnkit import functional as F

MODEL = "timm/resnet18.a1_in1k"
LABELS = "microsoft/resnet-50"  # its config names ImageNet's classes, and timm's does not


def prepare(photo: Image.Image, recipe: dict) -> np.ndarray:
    """The middle of the photograph as the model saw its own: `(channels, height, width)`."""
    photo = ImageOps.exif_transpose(photo)
    if photo.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        photo = Image.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
    size, margin = recipe["input_size"][:0:-1], (1 - recipe["crop_pct"]) / 2
    middle = ImageOps.fit(photo.convert("RGB"), size, Image.Resampling.BICUBIC, bleed=margin)
    return ((np.asarray(middle) / 255 - recipe["mean"]) / recipe["std"]).transpose(2, 0, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", help="by default, a palace that scikit-learn ships")
    path = parser.parse_args().photo or files("sklearn.datasets.images") / "china.jpg"

    model = nn.models.from_pretrained(MODEL)
    with Image.open(path) as photo:
        image = prepare(photo, model.config.pretrained_cfg)
    with nn.no_grad():
        likeliest = F.softmax(model(image[None])[0], axis=0).topk(5)

    names = json.loads(Path(hf_hub_download(LABELS, "config.json")).read_bytes())["id2label"]
    for share, label in zip(likeliest.values.tolist(), likeliest.indices.tolist(), strict=True):
        print(f"{share:6.1%}  {names[str(label)]}")


if __name__ == "__main__":
    main()
