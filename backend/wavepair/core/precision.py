"""The number formats that a call asks for. The public strings are presets of them."""

from typing import NamedTuple

from wavepair.core import settings


class Precision(NamedTuple):
    name: str  # of the preset, as `precision=`, tuning files and reports spell it
    qk: str | None = None  # the format that Q and K are quantized to; None leaves them as given
    pv: str | None = None  # likewise for P and V
    # How an 8-bit P is formed: "exact" from an exponential, "lean" from the score's bits, or
    # "any", which is lean in the kernels that have that form.
    p: str = "exact"
    rotate: bool = False  # Q and K are balanced and rotated before they are quantized
    # Whether the mean key is subtracted before K is quantized. None: by the paths that can.
    smooth_k: bool | None = False

    @property
    def reduced(self) -> bool:
        return self.qk is not None

    @property
    def removes_mean_key(self) -> bool:
        """On a path that can."""
        return self.smooth_k is not False

    @property
    def lean_p(self) -> bool:
        return self.p != "exact"


def _with_fp8_pv(qk: str) -> Precision:
    return Precision(qk, qk, "fp8", p="any", rotate=True, smooth_k=None)


NATIVE = Precision("native")
# Each preset, and the next more exact one, which runs where it has no faster kernel.
_PRESETS: dict[str, tuple[Precision, str | None]] = {
    "native": (NATIVE, None),
    "fp8": (_with_fp8_pv("fp8"), "native"),
    "int8": (_with_fp8_pv("int8"), "native"),
    "mxfp6": (_with_fp8_pv("mxfp6"), "fp8"),
    "mxfp4": (_with_fp8_pv("mxfp4"), "mxfp6"),
}
PRECISIONS = tuple(_PRESETS)


def preset(name: str, fp8_inputs: bool = False) -> Precision:
    """The named precision, as the WAVEPAIR_FP8_* variables now modify it.

    FP8 keys that stay in FP8 can be neither rotated nor smoothed, but their P may have 8 bits.
    """
    row = _PRESETS[name][0]
    if fp8_inputs and row.qk in (None, "fp8"):
        return row._replace(p=settings.fp8_p() or "any", rotate=False, smooth_k=False)
    if not row.reduced:
        return row
    return row._replace(
        p=settings.fp8_p() or row.p,
        rotate=settings.fp8_rotates(row.rotate),
        smooth_k=settings.fp8_smooths_k(row.smooth_k),
    )


def more_exact(precision: Precision) -> str | None:
    return _PRESETS[precision.name][1]
