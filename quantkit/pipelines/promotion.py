"""Mixed precision for a whole program: one order of promotions, through all its models."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from quantkit.methods.mixed_precision.limits import LimitResult, drop_slack
from quantkit.methods.mixed_precision.order import SearchPoint
from quantkit.methods.mixed_precision.search import search_promotions
from quantkit.methods.trials import TradeOff
from quantkit.tasks.results import MetricLoss

Promoted = Mapping[str, tuple[str, ...]]  # tensors, by model
# A model that alone changed no answer on these few samples still gets this share of the blame.
LEAST_SHARE = 0.05


def promotions_for(
    orders: Mapping[str, Sequence[SearchPoint]],
    drops: Mapping[str, float],
    measure: Callable[[Promoted], MetricLoss],
    max_drop: float,
) -> tuple[Promoted, TradeOff]:
    """Return the fewest promotions whose drop meets the limit. `drops` are of each model alone."""
    total = sum(max(drop, 0) for drop in drops.values()) or 1
    shares = {name: max(drop / total, LEAST_SHARE) for name, drop in drops.items()}
    positions, points = zip(*_joint_order(orders, shares), strict=True)

    def attempt(index: int) -> tuple[Promoted, LimitResult]:
        promoted = {
            model: tuple(name for point in orders[model][: last + 1] for name in point.names)
            for model, last in positions[index].items()
        }
        metric = measure(promoted)
        return promoted, LimitResult(drop_slack(metric, max_drop), 0, metric.drop)

    promoted, trade_off = search_promotions(points, attempt)
    curve = [point.model_copy(update={"sqnr_db": None}) for point in trade_off.points]
    return promoted, trade_off.model_copy(update={"points": curve})


def _joint_order(
    orders: Mapping[str, Sequence[SearchPoint]], shares: Mapping[str, float]
) -> Iterator[tuple[dict[str, int], SearchPoint]]:
    """Keep each model's own order, and always go on with the one that causes the most loss."""
    positions = dict.fromkeys(orders, 0)

    def loss(model: str) -> float:
        points = orders[model]
        return shares[model] * points[positions[model]].noise / (points[0].noise or 1)

    while True:
        current = [orders[model][position] for model, position in positions.items()]
        share = sum(point.share for point in current) / len(current)
        layers = sum(point.layers for point in current)
        yield dict(positions), SearchPoint((), sum(map(loss, orders)), share, layers)
        unfinished = [model for model in orders if positions[model] + 1 < len(orders[model])]
        if not unfinished:
            return
        positions[max(unfinished, key=loss)] += 1
