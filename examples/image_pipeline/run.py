"""JPEG bytes in, labels out: a decoder, ResNet-18 and its labels, as one ensemble.

    python examples/image_pipeline/run.py [JPEG ...]

It fetches ResNet-18 into models/, serves that folder, and prints the likeliest labels of each file, or of a
clock that it draws. After that, `dinfer serve examples/image_pipeline/models` serves it too.
"""

import io
import json
import math
import sys
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw
from resnet import resnet18

import dinfer

MODELS = Path(__file__).with_name("models")


def fetch() -> None:
    weights = Path(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    (MODELS / "resnet/1").mkdir(exist_ok=True)
    onnx.save(resnet18(weights), MODELS / "resnet/1/model.onnx")
    names = json.loads(Path(hf_hub_download("microsoft/resnet-18", "config.json")).read_text())["id2label"]
    (MODELS / "labels/1/labels.txt").write_text("\n".join(names[str(n)].split(",")[0] for n in range(1000)))


def clock() -> bytes:
    def point(hour: float, radius: float) -> tuple[float, float]:
        return 200 + radius * math.sin(hour * math.pi / 6), 200 - radius * math.cos(hour * math.pi / 6)

    draw = ImageDraw.Draw(image := Image.new("RGB", (400, 400), "tan"))
    draw.circle((200, 200), 170, "white", "black", 12)
    for hour in range(1, 13):
        draw.text(point(hour, 130), str(hour), "black", anchor="mm", font_size=36)
    draw.line([point(10.2, 75), (200, 200), point(2, 110)], "black", 8, "curve")
    image.save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def main(images: dict[str, bytes]) -> None:
    fetch()
    with dinfer.serve(MODELS) as server, dinfer.Client(server.address) as client:
        for name, image in images.items():
            answer = client.infer("classify", {"image": np.array([[image]], object)})
            best = zip(answer["labels"][0], answer["probabilities"][0], strict=True)
            print(f"{name}:", ", ".join(f"{label.decode()} {probability:.4f}" for label, probability in best))


if __name__ == "__main__":
    main({name: Path(name).read_bytes() for name in sys.argv[1:]} or {"A drawing": clock()})
