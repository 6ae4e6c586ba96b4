"""A control for each field of `Settings`, made from its type, title and description."""

import math
from dataclasses import Field, fields
from typing import Any, Literal, get_args, get_origin

from magicgui.widgets import CheckBox, ComboBox, Container, Label, LineEdit, Slider
from psygnal import Signal

from napari_congeal.core.settings import Settings


class LamControl(Container):
    """λ on a logarithmic slider. Its value is None while "auto" is ticked, and moving it unticks that."""

    edited = Signal()
    STEPS = 20  # to a factor of ten

    def __init__(self, label: str, tooltip: str) -> None:
        self.slider = Slider(
            min=-7 * self.STEPS, max=0, value=-3 * self.STEPS, readout=False, tooltip=tooltip
        )
        self.readout = Label(tooltip=tooltip)
        self.auto = CheckBox(text="auto", value=True, tooltip="Choose λ from the noise in the images.")
        widgets = [self.slider, self.readout, self.auto]
        super().__init__(widgets=widgets, layout="horizontal", labels=False, label=label, tooltip=tooltip)
        self.margins = (0, 0, 0, 0)
        self.readout.min_width = 52
        self.reset()
        self.slider.changed.connect(lambda position: setattr(self, "value", 10 ** (position / self.STEPS)))
        self.auto.changed.connect(lambda _: setattr(self, "value", self.value))

    @property
    def value(self) -> float | None:
        return None if self.auto.value else self._number

    @value.setter
    def value(self, lam: float | None) -> None:
        self.display(self._number if lam is None else lam, auto=lam is None)
        self.edited.emit()

    def reset(self) -> None:
        """Go back to automatic, with no value yet."""
        self.display(1e-3, auto=True)
        self.readout.value = ""

    def display(self, lam: float, *, auto: bool) -> None:
        """Show a λ that is already in force, without asking for it again."""
        self._number = lam
        self.readout.value = f"{lam:.2g}"
        with self.slider.changed.blocked(), self.auto.changed.blocked():
            self.slider.value = round(self.STEPS * math.log10(min(max(lam, 1e-7), 1)))
            self.auto.value = auto


class Numbers(LineEdit):
    """A number, or several, typed in. Left empty, it is the setting's default."""

    def __init__(self, field: Field, **options: Any) -> None:
        super().__init__(**options)
        self._default = field.default
        kind: Any = (*get_args(field.type), field.type)[0]
        self._several = get_origin(kind) is tuple
        self._parse = get_args(kind)[0] if self._several else kind
        self.native.setPlaceholderText("auto" if field.default is None else f"{field.default:g}")

    @property
    def numbers(self) -> Any:
        text = self.value.replace("−", "-").strip()
        try:
            if self._several:
                return tuple(map(self._parse, text.replace(",", " ").split())) or self._default
            return self._parse(text.replace(",", ".")) if text else self._default
        except ValueError:
            wanted = "whole number" if self._parse is int else "number"
            wanted = f"{wanted}s, with spaces between" if self._several else f"a {wanted}"
            raise ValueError(f"{self.label} takes {wanted}, not {text!r}. Correct it, or clear it.") from None


def _control(field: Field) -> Any:
    options = {"label": field.metadata["title"], "tooltip": field.metadata["description"]}
    if field.name == "lam":
        return LamControl(**options)
    if get_origin(field.type) is Literal:
        return ComboBox(choices=get_args(field.type), value=field.default, **options)
    if field.type is bool:
        return CheckBox(value=bool(field.default), **options)
    return Numbers(field, **options)


def make_controls() -> dict[str, Any]:
    """The controls, by the name of their setting."""
    return {field.name: _control(field) for field in fields(Settings)}


def read_controls(controls: dict[str, Any]) -> dict[str, Any]:
    """The warp, and what differs from the defaults, so that the rest can come from a reference."""
    values = {
        name: each.numbers if isinstance(each, Numbers) else each.value for name, each in controls.items()
    }
    return {
        name: value
        for name, value in values.items()
        if name == "transform" or value != getattr(Settings, name)
    }
