"""Redraw the images of the docs: python docs/images/draw.py"""

from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

import l2sim
from l2sim.plots.drawing import save_plot


def draw(name: str, result: object, picture: str | None = None) -> None:
    path = Path(__file__).with_name(f"{name}.png")
    with TemporaryDirectory() as folder:
        save_plot(result, drawn := Path(folder, path.name), picture)
        # A palette makes the file a third of the size.
        Image.open(drawn).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


def main() -> None:
    ranking = l2sim.tune(l2sim.Gemm(m=1024, n=7168, k=8192), "Ascend910B4", schedule="row-major")
    draw("widths", ranking, "widths")
    gemm = l2sim.Gemm(m=2048, n=4096, k=14336)
    launch = l2sim.simulate(gemm, "910B4")
    for picture in ("waves", "occupancy", "miss-curve", "roofline"):
        draw(picture, launch, picture)
    vary = {"l2_size": "16MiB:96MiB:16MiB", "memory_bandwidth": "200GB/s:1TB/s:200GB/s"}
    draw("heat-map", l2sim.sweep(gemm, vary, "910B4", retune=True, engine="analytic"))
    llama = l2sim.load_shapes("llama-3-70b", tokens=4096, tensor_parallel=8)
    draw("size", l2sim.size(llama, "910B4"))


if __name__ == "__main__":
    main()
