"""Turns the bytes of JPEG files into ResNet's input."""

import io

import numpy as np
import triton_python_backend_utils as pb_utils
from PIL import Image, ImageOps

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def pixels(file):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file), formats=["JPEG"]))
    square = np.asarray(ImageOps.fit(image.convert("RGB"), (224, 224)), np.float32)
    return ((square / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)


class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        files = pb_utils.get_input_tensor_by_name(request, "image").as_numpy()
        try:
            batch = np.stack([pixels(file) for file in files.flat])
        except (OSError, Image.DecompressionBombError):
            error = pb_utils.TritonError("An image is not a readable JPEG.", pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=error)
        return pb_utils.InferenceResponse([pb_utils.Tensor("pixels", batch)])
