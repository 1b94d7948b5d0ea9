"""Writes images, and what each model's processor in `transformers` makes of them: resizing.py OUT_DIR.

The test `made_images_are_resized_as_the_processors_do` holds our reader to those.
"""

import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

# This folder has a tokenizers.py, which would hide the package.
del sys.path[0]
# These are installed only for this stage, so the type checker does not see them.
torch, transformers, Image, ImageDraw, ImageOps = map(
    importlib.import_module, ["torch", "transformers", "PIL.Image", "PIL.ImageDraw", "PIL.ImageOps"]
)

ORIENTATION = 0x0112
RAW = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}


def scene(width: int, height: int) -> Any:
    """Has gradients, noise, and black text on white, at whose edges a cubic filter overshoots."""
    x, y = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
    noise = np.random.default_rng(width).integers(0, 256, (height, width))
    image = Image.fromarray(np.stack([x, y, noise], axis=-1).astype(np.uint8))
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, width // 2, height // 2), fill="white")
    for top in range(0, height // 2, 12):
        draw.text((1, top), "The quick brown fox jumps over the lazy dog. " * 3, fill="black")
    return image


def sources() -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Each file's name, its image, and the options that it is saved with."""
    # Halves that round to the even token, one size below Qwen's least and one above its most, and two strips.
    for width, height in [(1280, 720), (336, 400), (37, 23), (2500, 1900), (2000, 10), (17, 3300)]:
        yield f"{width}x{height}.png", scene(width, height), {}
    image = scene(421, 283)
    clear = image.convert("RGBA")
    clear.putalpha(image.getchannel("R"))
    yield "grey.png", image.convert("L"), {}
    yield "clear.png", clear, {}
    yield "clear-grey.png", clear.convert("LA"), {}
    yield "palette.png", image.quantize(64), {"transparency": 0}
    yield "frames.gif", image.quantize(64), {"transparency": 0, "save_all": True, "append_images": [image.rotate(90)]}
    yield "lossless.webp", clear, {"lossless": True}
    yield "lossy.webp", image, {}
    yield "frames.webp", clear, {"save_all": True, "append_images": [clear.rotate(90)]}
    yield "progressive.jpg", image, {"progressive": True}
    yield "grey.jpg", image.convert("L"), {}
    yield "cmyk.jpg", image.convert("CMYK"), {}
    for orientation, suffix in zip(range(2, 9), ["jpg", "png", "webp", "jpg", "jpg", "webp", "png"], strict=True):
        exif = Image.Exif()
        exif[ORIENTATION] = orientation
        yield f"turned-{orientation}.{suffix}", image, {"exif": exif}


def qwen35(image: Any) -> Any:
    size = {"shortest_edge": 64 * 32 * 32, "longest_edge": 4096 * 32 * 32}
    made = transformers.Qwen2VLImageProcessor(patch_size=16, merge_size=2, size=size)(image, **RAW)
    _, rows, columns = made["image_grid_thw"][0].tolist()
    patches = made["pixel_values"].reshape(rows // 2, columns // 2, 2, 2, 3, 2, 16, 16)[..., 0, :, :]
    return patches.permute(0, 2, 5, 1, 3, 6, 4).reshape(16 * rows, 16 * columns, 3)


def gemma3(image: Any) -> Any:
    made = transformers.Gemma3ImageProcessor(size={"height": 896, "width": 896})(image, **RAW)
    planes = made["pixel_values"][0]
    return planes.permute(1, 2, 0)


def gemma4(image: Any) -> Any:
    made = transformers.Gemma4ImageProcessor(max_soft_tokens=280)(image, **RAW)
    columns, rows = (made["image_position_ids"][0].max(dim=0).values + 1).tolist()
    patches = made["pixel_values"][0, : rows * columns].reshape(rows, columns, 16, 16, 3)
    return patches.permute(0, 2, 1, 3, 4).reshape(16 * rows, 16 * columns, 3)


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    lines = []
    for name, source, options in sources():
        source.save(folder / name, **options)
        upright = ImageOps.exif_transpose(Image.open(folder / name))
        # How a file is decoded is the same for every model.
        for process in [qwen35, gemma3, gemma4] if name[0].isdigit() or name == "clear.png" else [qwen35]:
            resized = f"{name}.{process.__name__}.png"
            Image.fromarray(process(upright).to(torch.uint8).numpy()).save(folder / resized, compress_level=1)
            lines.append(f"{name} {process.__name__} {resized}\n")
    (folder / "resized.txt").write_text("".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
