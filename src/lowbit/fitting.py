"""Learning a codebook from data."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F

from lowbit.formats import BLOCK_SIZES, SCHEMES, register
from lowbit.formats.codebook import BITS, NARROWEST_GAP, Codebook
from lowbit.ir.layout import Layout, real_view
from lowbit.quantized import finite_values
from lowbit.state.options import choice

_PIECE = 1 << 20  # elements at a time
_BINS = 1 << 16  # on each side of zero
_MOST_ROUNDS = 1000


@torch.no_grad()
def fit_codebook(
    samples: torch.Tensor | Iterable[torch.Tensor],
    bits: int = 8,
    *,
    block_size: int | str | None = None,
) -> Codebook:
    """Learn the 2**bits levels that suit such values.

    Each block of the samples is divided by its largest size, as it would be for storing, so
    every block counts alike. For the least squared error, the levels start at quantiles of those
    fractions, and Lloyd's algorithm refines them. 0 and 1 are always levels, and so is -1 if
    any sample is negative.

    Args:
        samples: a tensor, or several. For an optimizer, they must have both signs.
        bits: 8 or 4.
        block_size: the one that the codebook will be used with.

    Returns:
        A `scheme` for `quantize` and the optimizers, with `levels`, `bits` and a `name`.

    Examples:
        >>> from lowbit import quantize
        >>> values = torch.randn(64, 512)
        >>> learned = quantize(values, bits=4, scheme=fit_codebook(values, bits=4))
        >>> paper = quantize(values, bits=4)
        >>> bool((learned.dequantize() - values).norm() < (paper.dequantize() - values).norm())
        True
    """
    options = {"bits": bits, "block_size": block_size}
    count = 2 ** choice(options, "bits", BITS)
    size = choice(options, "block_size", (None, *BLOCK_SIZES)) or SCHEMES["auto"].block_size
    if isinstance(samples, torch.Tensor) or not isinstance(samples, Iterable):
        samples = [samples]
    histogram = _Histogram()
    for sample in samples:
        histogram.add(finite_values(sample, "fit_codebook"), BLOCK_SIZES[size])
    if not histogram.seen_any:
        raise ValueError("fit_codebook needs samples that are not all zero")
    fixed = [-1.0, 0.0, 1.0] if histogram.seen_negative else [0.0, 1.0]
    levels = _refined(histogram, _quantiles(histogram, fixed, count), fixed)
    codebook = Codebook(tuple(_completed(levels.float().tolist(), fixed, count)))
    register(codebook)
    return codebook


class _Histogram:
    """The count and sum of the fractions in each narrow bin, so that memory stays bounded.

    Bins are even in the fraction's root, which makes them finest near zero. Fractions that
    are always levels are left out.
    """

    def __init__(self) -> None:
        self.counts, self.sums = torch.zeros(2, 2 * _BINS, dtype=torch.float64, device="cpu")
        self.seen_any = self.seen_negative = False

    def add(self, values: torch.Tensor, block_size: int) -> None:
        layout, flat = Layout.of(values.shape, values.is_complex()), real_view(values).flatten()
        if not flat.any():
            return
        self.seen_any = True
        self.seen_negative |= bool(flat.min() < 0)
        if block_size == BLOCK_SIZES["tensor"]:
            layout = Layout((), (layout.size,))
        width = min(block_size, layout.row_length)
        for piece in layout.pieces(_PIECE, width):
            rows = flat.narrow(0, piece.first_element, piece.rows * piece.row_length)
            rows = rows.view(piece.rows, -1).cpu().double()
            blocks = F.pad(rows, (0, -piece.row_length % width)).view(-1, width)
            fractions = (blocks / blocks.abs().amax(1, keepdim=True)).flatten()
            fractions = fractions[(fractions.abs() > 0) & (fractions.abs() < 1)]
            bins = (fractions.sign() * fractions.abs().sqrt() * _BINS).floor().long() + _BINS
            self.counts += torch.bincount(bins, minlength=2 * _BINS)
            self.sums += torch.bincount(bins, fractions, minlength=2 * _BINS)

    def points(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The mean and the count of each bin that is not empty, in ascending order."""
        used = self.counts > 0
        return self.sums[used] / self.counts[used], self.counts[used]


def _quantiles(histogram: _Histogram, fixed: list[float], count: int) -> torch.Tensor:
    """Of the density's cube root, which is how the best levels lie (Panter and Dite, 1951).

    From the density's own, 256 levels would crowd the middle, and get stuck there.
    """
    points, weights = histogram.points()
    if len(points) + len(fixed) <= count:
        return points.new_tensor(_completed(points.tolist(), fixed, count))
    # Cells of equal mass: one of width w holds w**(2/3) of the cube root.
    cells = min(len(points), 16 * count)
    ranks = (torch.arange(1, cells, device="cpu") / cells).double() * weights.sum()
    inner = points[torch.searchsorted(weights.cumsum(0), ranks)]
    edges = torch.cat([inner, points[[0, -1]], points.new_tensor(fixed)]).unique()
    mass = F.pad((edges.diff() ** (2 / 3)).cumsum(0), (1, 0))
    at_zero = float(mass[edges == 0] / mass[-1])
    negative = min(max(round(at_zero * (count - 1)), int(fixed[0] < 0)), count - 2)
    sides = [(0, at_zero, negative + 1), (at_zero, 1, count - negative)]
    shares = [torch.linspace(*side, dtype=mass.dtype, device="cpu")[1:-1] for side in sides]
    wanted = torch.cat(shares) * mass[-1]
    cell = torch.searchsorted(mass, wanted) - 1
    levels = edges[cell] + (wanted - mass[cell]) / mass.diff()[cell] * edges.diff()[cell]
    return points.new_tensor(_completed(levels.tolist(), fixed, count))


def _refined(histogram: _Histogram, levels: torch.Tensor, fixed: list[float]) -> torch.Tensor:
    """Lloyd's algorithm: move each free level to the mean of what rounds to it."""
    points, weights = histogram.points()
    running = F.pad(torch.stack([weights, weights * points]).cumsum(1), (1, 0))
    free = ~torch.isin(levels, levels.new_tensor(fixed))
    for _ in range(_MOST_ROUNDS):
        edges = F.pad(torch.searchsorted(points, (levels[1:] + levels[:-1]) / 2), (1, 1))
        edges[-1] = len(points)
        counts, sums = running[:, edges].diff()
        before, levels = levels, torch.where(free & (counts > 0), sums / counts, levels)
        if torch.equal(before, levels):
            break
    return levels


def _completed(levels: list[float], fixed: list[float], count: int) -> list[float]:
    """`count` distinct levels: these and the fixed ones, and then the widest gaps halved."""
    found = list(fixed)
    for level in levels:
        if all(abs(level - other) >= NARROWEST_GAP for other in found):
            found.append(level)
    table = torch.tensor(sorted(found), dtype=torch.float64, device="cpu")
    while len(table) < count:
        i = int(table.diff().argmax())
        middle = table[i : i + 2].mean(0, keepdim=True).float()
        table = torch.cat([table[: i + 1], middle, table[i + 1 :]])
    return table.tolist()
