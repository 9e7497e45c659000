"""Images, resized to a tensor and put in its layout."""

import io
import warnings
from dataclasses import asdict, dataclass

import numpy as np

from dinfer.errors import UsageError, brief
from dinfer.ir.graph import Array, Dim, Normalization, TensorInfo
from dinfer.ir.tensorfiles.shapes import describe
from dinfer.ir.tensorfiles.values import BadFile, is_quantized, is_whole

IMAGE_SUFFIXES = frozenset(".png .jpg .jpeg .bmp .gif .tif .tiff .webp .ppm .pgm .pbm".split())
IMAGE_MAGICS = (b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a")

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "PPM", "WEBP")  # some others make Pillow run programs
_MODES: dict[Dim, str] = {1: "L", 3: "RGB", 4: "RGBA"}
_MAX_PIXELS = 1 << 27


@dataclass(frozen=True)
class _Layout:
    height: Dim
    width: Dim
    channels: Dim
    channels_first: bool = False


def stated_normalization(info: TensorInfo, real: bool) -> tuple[Normalization | None, str]:
    """The model's own normalization for this input, or else a notice if plain pixels may well be wrong.

    TFLite's metadata describes real values, but its Task library gives a uint8 input the pixels as they are.
    """
    is_float = info.dtype is not None and not is_whole(info.dtype)
    stated = info.normalization
    if is_float and stated is None:
        reason = "the model states no normalization"
    elif stated is None or not (is_float or (is_quantized(info) and (real or info.dtype != np.uint8))):
        return None, ""
    elif _misfit(stated, _layout(info).channels):
        reason = "the model's metadata is damaged"
    else:
        return stated, ""
    span = "-128 to 127" if info.dtype == np.int8 and not real else "0 to 255"
    return None, f"{info.name!r} gets pixels of {span}, since {reason}; --scale, --mean and --std give one"


def read_image(data: bytes, info: TensorInfo, normalization: Normalization | None) -> Array:
    """In the tensor's layout and rank. A free height or width is the image's own."""
    layout = _layout(info)
    values = _pixels(data, layout)
    if normalization is not None:
        if misfit := _misfit(normalization, layout.channels):
            raise UsageError(misfit)
        values = (values * np.array(normalization.scale) - normalization.mean) / normalization.std
    if layout.channels_first:
        values = values.transpose(2, 0, 1)
    rank = len(info.shape or ())
    return np.ascontiguousarray(values[0] if rank == 2 else values[None] if rank == 4 else values)


def _misfit(normalization: Normalization, channels: Dim) -> str:
    for name, numbers in asdict(normalization).items():
        if len(numbers) not in (1, channels):
            return f"--{name} has {len(numbers)} numbers; expected one, or one a channel ({channels})."
    return ""


def _layout(info: TensorInfo) -> _Layout:
    dims = list(info.shape or ())
    if len(dims) == 4 and (dims[0] == 1 or not isinstance(dims[0], int)):
        del dims[0]
    elif len(dims) == 3 and not isinstance(dims[0], int) and dims[2] not in _MODES:
        dims[0] = 1  # a batch of grey images
    elif len(dims) == 2 and all(dim != 1 for dim in dims) and type(dims[0]) is type(dims[1]):
        dims.insert(0, 1)
    if len(dims) == 3 and 0 not in dims:
        if dims[2] in _MODES:
            return _Layout(dims[0], dims[1], dims[2])
        if dims[0] in _MODES:
            return _Layout(dims[1], dims[2], dims[0], channels_first=True)
    raise BadFile(
        f"is an image, but {describe(info)} does not have the shape of one: a height and a width, "
        f"with 1, 3 or 4 channels before or after them, in a batch of 1. -s can fix free dimensions"
    )


def _pixels(data: bytes, layout: _Layout) -> Array:
    """Height by width by channels, as bytes."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore"):
            image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
            if image.width * image.height > _MAX_PIXELS:
                raise ValueError(f"its {image.width}×{image.height} pixels are over the limit of 2^27")
            image = ImageOps.exif_transpose(image)
            if image.mode.startswith("I") or image.mode == "F":  # converting these would clip them at 255
                image = Image.fromarray(_to_bytes(np.asarray(image)))
            image = image.convert(_MODES[layout.channels])
    except UnidentifiedImageError:
        raise BadFile(f"is not an image; expected {', '.join(_FORMATS)}") from None
    except Exception as error:
        raise BadFile(f"cannot be read as an image: {brief(error, 200)}") from error
    width = layout.width if isinstance(layout.width, int) else image.width
    height = layout.height if isinstance(layout.height, int) else image.height
    return np.array(image.resize((width, height), Image.Resampling.BILINEAR)).reshape(height, width, -1)


def _to_bytes(deep: Array) -> Array:
    if deep.dtype.kind == "f" or deep.min() < 0 or deep.max() > 65535:
        raise ValueError("its pixels have no fixed range; save it as .npy")
    return np.asarray(np.rint(deep / 257), np.uint8)
