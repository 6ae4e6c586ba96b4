"""The commands and their options. Those that shape an alignment come from `Settings`."""

from argparse import Action, ArgumentParser
from dataclasses import Field, fields
from pathlib import Path
from types import UnionType
from typing import Any, Literal, get_args, get_origin

from ..core.settings import Settings

EXTRAS = ("templates", "residuals", "valid", "mean", "entropy", "distortion", "matrices")
_INPUT = "a TIFF, an OME-Zarr, or a folder of images"


class _Version(Action):
    """argparse's own action wants the version beforehand, and looking it up would slow every command."""

    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import distributions

        print(next((each.version for each in distributions(name="napari-congeal")), "not installed"))
        parser.exit()


def parser() -> ArgumentParser:
    common = ArgumentParser(add_help=False)
    common.add_argument("--overwrite", action="store_true", help="replace outputs that exist")
    common.add_argument("--traceback", action="store_true", help="show where an error arose")
    files = ArgumentParser(add_help=False, parents=[common])
    files.add_argument("--axes", help="the input's axes, such as TCYX, where T is the images to align")
    files.add_argument("--series", type=int, help="which of several stacks in a file, counted from 0")
    files.add_argument(
        "--scheduler", metavar="ADDRESS", help="a dask scheduler whose workers see the same paths"
    )

    top = ArgumentParser(prog="napari-congeal", description="Align a whole stack of images jointly.")
    top.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = top.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", parents=[common], help="align a sample, and show it in napari")
    demo.add_argument("-o", "--output", type=Path, metavar="PICTURE.png", help="write a picture instead")

    align = commands.add_parser("align", parents=[files], help="align stacks, and report on each")
    align.add_argument("inputs", nargs="+", type=Path, metavar="INPUT", help=_INPUT)
    align.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="FOLDER",
        help="several inputs get a folder each in it",
    )
    align.add_argument("--mask", type=Path, metavar="FILE", help="an image that is not 0 where pixels count")
    align.add_argument("--reference", type=Path, metavar="RUN.congeal", help="align into this earlier frame")
    align.add_argument(
        "--also", nargs="+", choices=EXTRAS, default=[], metavar="NAME", help="also write any of: %(choices)s"
    )
    align.add_argument("--strict", action="store_true", help="exit with code 3 if any image is flagged")
    group = align.add_argument_group("settings")
    for setting in fields(Settings):
        group.add_argument(f"--{setting.name.replace('_', '-')}", **_describe(setting))

    apply = commands.add_parser("apply", parents=[files], help="move another stack by a saved alignment")
    apply.add_argument("alignment", type=Path, metavar="RUN.congeal")
    apply.add_argument("input", type=Path, metavar="INPUT", help=_INPUT)
    apply.add_argument("-o", "--output", type=Path, required=True, help="a name ending in .ome.tif or .zarr")
    apply.add_argument(
        "--order",
        type=int,
        choices=(0, 1, 3),
        default=3,
        help="0 for labels, 1 for linear, 3 for cubic (default)",
    )
    apply.add_argument(
        "--inverse", action="store_true", help="from the aligned frame back to each image's own"
    )
    return top


def _describe(setting: Field[Any]) -> dict[str, Any]:
    """The arguments of `add_argument` for one setting, from its type."""
    kind: Any = get_args(setting.type)[0] if isinstance(setting.type, UnionType) else setting.type
    text = setting.metadata["description"].replace("%", "%%")
    if kind is bool:
        return {"action": "store_true", "help": text, "default": None}
    if setting.default is not None:
        text += f" Default: {setting.default}."
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind), "help": text}
    if get_origin(kind) is tuple:
        return {"type": get_args(kind)[0], "nargs": "+", "metavar": "N", "help": text}
    return {"type": kind, "metavar": "N", "help": text}


def chosen_settings(options: Any) -> dict[str, Any]:
    """The settings that were given, checked."""
    given = {each.name: getattr(options, each.name) for each in fields(Settings)}
    given = {name: tuple(v) if isinstance(v, list) else v for name, v in given.items() if v is not None}
    Settings(**given)
    return given
