"""Draw pictures of circles, squares and triangles, with their boxes."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

CLASSES = ("circle", "square", "triangle")
SUPERSAMPLING = 2

Label = tuple[int, float, float, float, float]  # class, left, top, width, height


def draw_scene(
    rng: np.random.Generator, width: int, height: int
) -> tuple[Image.Image, list[Label]]:
    """One to five shapes that barely overlap, on a cloudy background with stray lines."""
    size = (width * SUPERSAMPLING, height * SUPERSAMPLING)
    clouds = rng.normal(rng.uniform(50, 200, 3), 28, (4, 5, 3)).clip(0, 255).astype(np.uint8)
    image = Image.fromarray(clouds).resize(size, Image.Resampling.BILINEAR)
    pen = ImageDraw.Draw(image)
    for _ in range(rng.integers(0, 6)):
        pen.line((rng.random(4) * (size * 2)).tolist(), _colour(rng), int(rng.integers(1, 5)))
    labels: list[Label] = []
    for _ in range(rng.integers(1, 6)):
        w, h = np.exp(rng.uniform(np.log(14), np.log(85))) * rng.uniform(0.85, 1.15, 2)
        label = (int(rng.integers(3)), rng.uniform(0, width - w), rng.uniform(0, height - h), w, h)
        if not any(_overlap(label, other) for other in labels):
            _draw_shape(pen, label, _colour(rng))
            labels.append(label)
    blur = ImageFilter.GaussianBlur(rng.uniform(0, 0.9))
    pixels = np.asarray(image.reduce(SUPERSAMPLING).filter(blur), np.float32)
    pixels += rng.uniform(1, 7) * rng.standard_normal(pixels.shape, np.float32)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), labels


def _colour(rng: np.random.Generator) -> tuple[int, ...]:
    return tuple(rng.integers(0, 256, 3).tolist())


def _overlap(a: Label, b: Label) -> bool:
    across = min(a[1] + a[3], b[1] + b[3]) - max(a[1], b[1])
    down = min(a[2] + a[4], b[2] + b[4]) - max(a[2], b[2])
    return max(across, 0) * max(down, 0) > 0.15 * min(a[3] * a[4], b[3] * b[4])


def _draw_shape(pen: ImageDraw.ImageDraw, label: Label, colour: tuple[int, ...]) -> None:
    x, y, w, h = (value * SUPERSAMPLING for value in label[1:])
    match CLASSES[label[0]]:
        case "circle":
            pen.ellipse((x, y, x + w, y + h), colour)
        case "square":
            pen.rectangle((x, y, x + w, y + h), colour)
        case "triangle":
            pen.polygon([(x, y + h), (x + w, y + h), (x + w / 2, y)], colour)
