"""Stacks in files: TIFF, OME-Zarr and folders of images, with their axes and pixel sizes."""

from .read import StackFile, read_mask, read_stack
from .write import write_stack, write_steps

__all__ = ["StackFile", "read_mask", "read_stack", "write_stack", "write_steps"]
