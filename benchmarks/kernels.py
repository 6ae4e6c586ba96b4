"""Check that the kernels vectorise: count the floating-point instructions that they compile to on x86.

    python benchmarks/kernels.py

Some scalar ones are always left, for the work that is done once a row or once an image.
"""

import os
import re
import sys
import tempfile

ARITHMETIC = re.compile(r"\tv?(?:add|sub|mul|div|sqrt|min|max|fn?m(?:add|sub)\d+)([ps])[sd]\t.*%([xyz])mm\d+")


def use_every_kernel():
    import numpy as np

    import napari_congeal as nc

    stack = nc.datasets.drifting_micrograph(12, 96).data
    result = nc.align(stack, "bspline", mask=np.indices((96, 96)).sum(0) > 9)
    list(result.compute("aligned", "templates", "residuals", "entropy"))
    result.transforms.apply(stack, order=0)
    nc.fit_model(stack, result).encode(stack[:2])


def main():
    from numba.extending import is_jitted

    use_every_kernel()
    print("| kernel | vector instructions | scalar | widest, bits |\n|---|--:|--:|--:|")
    for name, module in sorted(sys.modules.items()):
        for kernel in filter(is_jitted, vars(module).values() if name.startswith("napari_congeal") else ()):
            if (
                kernel.__module__ == name
                and kernel.signatures
                and not kernel.targetoptions.get("forceinline")
            ):
                found = ARITHMETIC.findall(kernel.inspect_asm(kernel.signatures[0]))
                widths = [128 << "xyz".index(register) for kind, register in found if kind == "p"]
                cells = len(widths), len(found) - len(widths), max(widths, default="")
                print(f"| {name.split('.')[-1]}.{kernel.__name__} | {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NUMBA_CACHE_DIR"] = folder  # a kernel that comes from the cache cannot be inspected
        main()
