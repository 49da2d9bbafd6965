"""Motion capture from C3D and NumPy files, as points in metres from the radar."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lawful_prereg.errors import InvalidInput, Problems, hint, show
from lawful_prereg.physics.law import Array
from lawful_prereg.spec.laws import Doppler, InLine, MotionFiles, Point

METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001}
_SMALLEST_BODY, _LARGEST_BODY = 0.2, 4.0
"""In metres, the least and the most that a body's points can span."""
_UPRIGHT_COSINE, _UPRIGHT_SHARE = 0.6, 0.05
"""A body stands within 53° of the vertical in at least this share of its frames."""


@dataclass(frozen=True)
class Capture:
    """What a motion-capture file holds."""

    positions: Array
    """[frames, markers, 3] in metres, NaN where a marker was not seen."""
    markers: list[str]
    rate: float

    @property
    def times(self) -> Array:
        """Each frame's time in seconds."""
        return np.arange(len(self.positions)) / self.rate

    def within(self, span: list[float] | None) -> Array:
        """A mask of the frames whose time is in `span`; all of them if it is None."""
        first, last = span or (0, np.inf)
        return (first <= self.times) & (self.times <= last)


def read_array(path: Path) -> Array:
    """Read a .npy file of numbers, and refuse any other."""
    try:
        with path.open("rb") as stream:
            array = np.lib.format.read_array(stream, allow_pickle=False)
    except (OSError, ValueError) as error:
        raise InvalidInput(f"is not a NumPy .npy file of numbers ({error})") from None
    if array.dtype.kind not in "iuf" or not array.ndim or not array.size:
        raise InvalidInput(f"holds {array.dtype} of shape {list(array.shape)}; it needs numbers")
    return array


def read_capture(path: Path, source: MotionFiles, law: Doppler) -> Capture:
    """Read a C3D or NumPy file. The source's units and rate overrule the file's own."""
    units: str | None
    if path.suffix.lower() == ".c3d":
        positions, markers, rate, units = _read_c3d(path)
    else:
        positions = read_array(path).astype(np.float64)
        rate = 0.0  # A NumPy file states neither.
        units = None
        markers = source.markers or [point.name for point in law.points]
        if positions.shape[1:] != (len(markers), 3):
            raise InvalidInput(
                f"has the shape {list(positions.shape)}, not [frames, {len(markers)}, 3]; list its "
                "markers in `markers`"
            )
    units = source.units or units
    if units not in METRES:
        stated = f"has the units {show(units)}" if units else "states no units"
        raise InvalidInput(f'{stated}; set `units` to "m", "cm" or "mm"')
    rate = source.rate or rate
    if not rate > 0:
        raise InvalidInput("states no frame rate; set `rate`")
    # Capture software writes a marker that it lost as (0, 0, 0).
    positions[(positions == 0).all(axis=-1) | ~np.isfinite(positions).all(axis=-1)] = np.nan
    return Capture(positions * METRES[str(units)], markers, rate)


def _read_c3d(path: Path) -> tuple[Array, list[str], float, str]:
    """A C3D file's positions, [frames, markers, 3], its markers' names, its rate and its units."""
    import ezc3d

    try:
        file = ezc3d.c3d(str(path))
    except (OSError, RuntimeError, ValueError, IndexError) as error:
        raise InvalidInput(f"is not a C3D file that can be read ({error})") from None
    point = file["parameters"]["POINT"]
    positions = np.array(file["data"]["points"][:3].T, dtype=np.float64)
    pages = ["LABELS", *(f"LABELS{page}" for page in range(2, len(point)))]  # 255 names to a page.
    markers = [name for page in pages if page in point for name in point[page]["value"]]
    units = "".join(point["UNITS"]["value"][:1]).strip().lower()
    return positions, markers[: positions.shape[1]], float(point["RATE"]["value"][0]), units


def scene(capture: Capture, source: MotionFiles, law: Doppler) -> tuple[Array, dict[str, int]]:
    """Turn markers into the law's points, with z up and the radar at the origin.

    Returns [frames, points, 3] at the radar's rate, and for each marker with gaps, how many of its
    frames were interpolated.
    """
    used = capture.within(source.span)
    if used.sum() < 2:
        where = f" in the span {source.span}" if source.span else ""
        raise InvalidInput(f"has fewer than two frames{where}; it lasts {len(used)} frames")
    body, filled = _point_tracks(capture, source, law.points)
    size = float(np.median(np.linalg.norm(np.ptp(body, axis=1), axis=-1)))
    if size > _LARGEST_BODY or (len(law.points) > 2 and size < _SMALLEST_BODY):
        raise InvalidInput(f"its body spans {size:.3g} m, so the units are wrong; set `units`")
    if source.upright:
        _require_upright(body, law.points, source.up)
    if isinstance(source.radar, InLine):
        body = _in_line(_turned_upright(body, source.up), source.radar)
    else:
        body = _turned_upright(body - source.radar, source.up)
    times = capture.times[used]
    frames = int((times[-1] - times[0]) * law.rate + 1e-6) + 1
    return _interpolated(times[0] + np.arange(frames) / law.rate, times, body), filled


def _point_tracks(
    capture: Capture, source: MotionFiles, points: list[Point]
) -> tuple[Array, dict[str, int]]:
    """Each point as the mean of its markers, [frames, points, 3], within the source's span; and
    for each marker with gaps, how many of its frames were interpolated."""
    problems = Problems()
    names = {name for point in points for name in (point.name, *(point.markers or ()))}
    for name in sorted(source.occurrence.keys() - names):
        problems.add(f"occurrence: no point uses {show(name)}; {hint(name, names)}")
    used = capture.within(source.span)
    times = capture.times[used]
    point_tracks = []
    filled = {}
    for point in points:
        with problems.at():
            marker_tracks = []
            for column in _columns(point, capture, source.occurrence):
                name = capture.markers[column]
                track = capture.positions[used, column]
                marker_tracks.append(_filled(name, track, times, source.fill_gaps))
                if lost := int(np.isnan(track[:, 0]).sum()):
                    filled[name] = lost
            point_tracks.append(np.mean(marker_tracks, axis=0))
    problems.raise_any()
    return np.stack(point_tracks, axis=1), filled


def _turned_upright(body: Array, up: str) -> Array:
    """Rotate positions, [..., 3], so that the axis `up`, such as "-y", becomes z."""
    axis = "xyz".index(up[-1])
    turned = body[..., [(axis + 1) % 3, (axis + 2) % 3, axis]]
    return turned * [1, -1, -1] if up.startswith("-") else turned


def _require_upright(body: Array, points: list[Point], up: str) -> None:
    """Refuse a body, [frames, points, 3], whose line from the legs to the head and trunk hardly
    ever points along `up`."""

    def points_on(*parts: str) -> list[int]:
        return [n for n, p in enumerate(points) if any(s.endswith(parts) for s in p.segments)]

    upper = points_on("head", "torso")
    lower = points_on("thigh", "shank", "foot")
    if not upper or not lower or set(upper) & set(lower):
        return
    spine = body[:, upper].mean(axis=1) - body[:, lower].mean(axis=1)
    _, _, height = _turned_upright(spine, up).T
    standing = height >= _UPRIGHT_COSINE * np.linalg.norm(spine, axis=1)
    if standing.mean() < _UPRIGHT_SHARE:
        mean = spine.mean(axis=0)
        axis = int(np.abs(mean).argmax())
        likely = ("-" if mean[axis] < 0 else "") + "xyz"[axis]
        raise InvalidInput(
            f'its body does not stand along {up}, but points along {likely}; set "up": "{likely}" '
            'or, if the subject does lie down, "upright": false'
        )


def _columns(point: Point, capture: Capture, occurrence: dict[str, int]) -> list[int]:
    """The indices of the markers whose mean is a point: the marker of the point's own name, or else
    those that the point lists. `occurrence` chooses among markers that share a name."""
    own = _named(point.name, capture)
    listed = point.markers or []
    own_is_ambiguous = len(own) > 1 and point.name not in occurrence
    has_all_listed = all(_named(name, capture) for name in listed)
    use_listed = listed and (not own or (own_is_ambiguous and has_all_listed))
    names = listed if use_listed else [point.name]
    return [_column(name, point, capture, occurrence) for name in names]


def _named(name: str, capture: Capture) -> list[int]:
    """The indices of the markers of this name, with or without the `Subject:` that capture software
    puts before it."""
    labels = (label.strip() for label in capture.markers)
    return [n for n, label in enumerate(labels) if name in (label, label.split(":")[-1])]


def _column(name: str, point: Point, capture: Capture, occurrence: dict[str, int]) -> int:
    """The index of the one marker that a name means. Among several of that name, `occurrence` gives
    the one meant, counting from 1."""
    found = _named(name, capture)
    if not found:
        known = [marker.split(":")[-1] for marker in capture.markers]
        raise InvalidInput(
            f"has no marker {show(name)} for the point {point.name}; {hint(name, known)}"
        )
    if name in occurrence:
        if occurrence[name] > len(found):
            raise InvalidInput(f"occurrence: it has only {len(found)} of {show(name)}")
        return found[occurrence[name] - 1]
    # There is nothing to choose where the others are empty, or copies of the fullest.
    tracks = capture.positions[:, found]
    seen = ~np.isnan(tracks)
    fullest = int(seen.sum(axis=(0, 2)).argmax())
    if (seen & (tracks != tracks[:, [fullest]])).any():
        raise InvalidInput(
            f"{show(name)} could be any of {show([capture.markers[n] for n in found])}; choose by "
            f'their order in the file, as in "occurrence": {show({name: 1})}'
        )
    return found[fullest]


def _filled(name: str, track: Array, times: Array, longest: float) -> Array:
    """A marker's track, [frames, 3], with its gaps interpolated. Refuse a gap at either end, or one
    of more than `longest` seconds."""
    lost = np.isnan(track[:, 0])
    edges = np.flatnonzero(np.diff(lost, prepend=False, append=False))
    for start, stop in edges.reshape(-1, 2):
        seconds = (stop - start) * (times[1] - times[0])
        gap = (
            f"the marker {name} is missing (NaN or 0, 0, 0) for {seconds:.3f} s from "
            f"{times[start]:.3f} s"
        )
        if start == 0 or stop == len(track):
            raise InvalidInput(f"{gap}, at an end of the recording; leave that out with `span`")
        if seconds > longest + 1e-9:
            raise InvalidInput(f"{gap}; raise `fill_gaps` from {longest:g}, or set a `span`")
    return _interpolated(times, times[~lost], track[~lost]) if lost.any() else track


def _interpolated(wanted: Array, times: Array, values: Array) -> Array:
    """Interpolate `values`, [times, ...], linearly at the `wanted` times."""
    columns = [np.interp(wanted, times, column) for column in values.reshape(len(times), -1).T]
    return np.stack(columns, axis=-1).reshape(-1, *values.shape[1:])


def _in_line(body: Array, radar: InLine) -> Array:
    """Move and turn a body, [frames, points, 3], so that it travels along the x axis, with the
    radar at the origin, `radar.distance` beyond the nearer end of its path."""
    ground = body[..., 0] + 1j * body[..., 1]  # As x + iy, so that dividing rotates it.
    path = ground.mean(axis=1)
    travel = path[-1] - path[0]
    if abs(travel) < 0.5:
        raise InvalidInput(
            f"the subject ends {abs(travel):.2f} m from the start, so there is no line of travel; "
            "give `radar` as a position"
        )
    away = travel / abs(travel) * (1 if radar.side == "behind" else -1)
    ground = (ground - path[0]) / away
    ground += radar.distance - ground.mean(axis=1).real.min()
    return np.stack([ground.real, ground.imag, body[..., 2] - radar.height], axis=-1)
