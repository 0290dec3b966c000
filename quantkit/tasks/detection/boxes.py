"""The geometry of boxes, which are rows of (left, top, right, bottom)."""

import numpy as np

from quantkit.utils.arrays import Array


def to_corners(boxes: Array) -> Array:
    """Convert boxes from (centre x, centre y, width, height)."""
    return np.hstack([boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2])


def areas(boxes: Array) -> Array:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).prod(axis=-1))


def intersection_areas(boxes: Array, others: Array) -> Array:
    """Return the area of the intersection of each of `boxes` with each of `others`."""
    bottom_right = np.minimum(boxes[:, None, 2:], others[:, 2:])
    top_left = np.maximum(boxes[:, None, :2], others[:, :2])
    return np.asarray((bottom_right - top_left).clip(0).prod(axis=-1))


def box_ious(boxes: Array, others: Array, crowds: Array | bool = False) -> Array:
    """Return the IoU of each of `boxes` with each of `others`.

    For a crowd region, it is the share of the box that lies inside.
    """
    intersections, sizes = intersection_areas(boxes, others), areas(boxes)[:, None]
    unions = np.where(crowds, sizes, sizes + areas(others) - intersections)
    return np.asarray(intersections / unions.clip(1e-9))


def rotate(points: Array, angles: Array) -> Array:
    """Turn points of (x, y) about the origin, from the x axis towards the y axis."""
    turned = (points[..., 0] + 1j * points[..., 1]) * np.exp(1j * angles)
    return np.stack([turned.real, turned.imag], axis=-1)
