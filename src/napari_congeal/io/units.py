"""Units as ImageJ, OME-TIFF, OME-Zarr and napari spell them."""

from typing import NamedTuple


class Unit(NamedTuple):
    name: str  # as in OME-Zarr and napari
    symbol: str  # as in OME-TIFF
    metres: float | None  # None for a time
    others: str = ""


_UNITS = [
    Unit("picometer", "pm", 1e-12),
    Unit("angstrom", "Å", 1e-10, r"a \u00c5 ångström"),
    Unit("nanometer", "nm", 1e-9, "nanometre"),
    Unit("micrometer", "µm", 1e-6, r"um \u00b5m micron micrometre"),
    Unit("millimeter", "mm", 1e-3, "millimetre"),
    Unit("centimeter", "cm", 1e-2, "centimetre"),
    Unit("inch", "in", 0.0254, "inches"),
    Unit("meter", "m", 1.0, "metre"),
    Unit("kilometer", "km", 1e3, "kilometre"),
    Unit("picosecond", "ps", None),
    Unit("nanosecond", "ns", None),
    Unit("microsecond", "µs", None, r"us \u00b5s usec"),
    Unit("millisecond", "ms", None, "msec"),
    Unit("second", "s", None, "sec"),
    Unit("minute", "min", None),
    Unit("hour", "h", None, "hr"),
    Unit("day", "d", None),
]
_SPELLINGS = {
    spelling.casefold(): unit
    for unit in _UNITS
    for word in (unit.name, unit.symbol, *unit.others.split())
    for spelling in (word, word + "s" * (len(word) > 2))
}


def unit_of(text: object) -> Unit | None:
    """The unit that `text` spells. None for pixels, frames and anything else."""
    return _SPELLINGS.get(str(text).strip().casefold())
