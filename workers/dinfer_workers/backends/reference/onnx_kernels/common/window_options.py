"""The options that place a convolution's or a pool's window."""

from dataclasses import dataclass

from dinfer.ir.graph import Shape
from dinfer_workers.backends.reference.arithmetic.windows import Pads, Sliding
from dinfer_workers.backends.reference.kernel import Site, require
from dinfer_workers.backends.reference.onnx_kernels.common.operands import chosen

_AUTO_PADS = {name: name for name in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}


@dataclass(frozen=True, slots=True)
class WindowOptions:
    """The options need not give the number of spatial axes, so each may be empty."""

    strides: Shape
    dilations: Shape
    pads: Shape
    auto_pad: str
    rounds_up: bool

    @classmethod
    def of(cls, site: Site) -> "WindowOptions":
        strides, dilations, pads, size = (
            site.options.get(name, ()) for name in ("strides", "dilations", "pads", "kernel_shape")
        )
        auto_pad = chosen(site, "auto_pad", "NOTSET", _AUTO_PADS)
        require(
            min(strides + dilations + size, default=1) > 0, "its window's steps and size must be positive"
        )
        require(min(pads, default=0) >= 0, "its padding is negative")
        ranks = {len(strides), len(dilations), len(size), len(pads) / 2} - {0}
        require(len(ranks) <= 1 and len(pads) % 2 == 0, "its options differ in their number of axes")
        pads = pads if auto_pad == "NOTSET" else ()
        return cls(strides, dilations, pads, auto_pad, bool(site.options.get("ceil_mode")))

    @property
    def keeps_size(self) -> bool:
        return self.auto_pad.startswith("SAME")

    def steps(self, rank: int) -> tuple[Shape, Shape]:
        return self.strides or (1,) * rank, self.dilations or (1,) * rank

    def stated_pads(self, rank: int) -> Pads:
        pads = self.pads or (0,) * 2 * rank
        return tuple(zip(pads[:rank], pads[rank:], strict=True))

    def split(self, total: int) -> tuple[int, int]:
        """Padding before and after."""
        before = total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2
        return before, total - before

    def padding(self, lengths: Shape, size: Shape) -> Pads:
        if not self.keeps_size:
            return self.stated_pads(len(size))
        return tuple(
            self.split(max((length - 1) // stride * stride + (taps - 1) * dilation + 1 - length, 0))
            for length, taps, stride, dilation in zip(lengths, size, *self.steps(len(size)), strict=True)
        )

    def sliding(self, lengths: Shape, size: Shape) -> Sliding:
        """With `ceil_mode`, the last window may reach past the padding, but must start before it."""
        if len(lengths) != len(size):
            raise ValueError(f"the input must have rank {len(size) + 2}")
        strides, dilations = self.steps(len(size))
        pads = list(self.padding(lengths, size))
        if self.rounds_up and not self.keeps_size:
            for axis, (before, after) in enumerate(pads):
                last_start = before + lengths[axis] + after - (size[axis] - 1) * dilations[axis] - 1
                overhang = -last_start % strides[axis]
                if last_start + overhang < before + lengths[axis]:
                    pads[axis] = before, after + overhang
        return Sliding(strides, dilations, tuple(pads))
