import ezc3d
import numpy as np
import pytest
import torch

from lawful_prereg.endpoints.circuits import consistency
from lawful_prereg.endpoints.circuits.search import nested_search
from lawful_prereg.endpoints.circuits.trace import Scorer
from lawful_prereg.errors import InvalidInput
from lawful_prereg.measure.circuits.patching.session import PatchingSession
from lawful_prereg.physics.doppler import SURFACE, DopplerLaw
from lawful_prereg.physics.law import observed
from lawful_prereg.physics.radar import spectra
from lawful_prereg.physics.recordings import read_recordings
from lawful_prereg.physics.walker import POINTS, walk
from lawful_prereg.spec.base import parse
from lawful_prereg.spec.laws import Doppler, MotionFiles, Walkers
from lawful_prereg.stats.minhash import same_content

SPEC = Doppler(kind="doppler", carrier=2.4e9, rate=160.0, window=32, hop=40)
LAW = DopplerLaw(SPEC)
WALKERS = Walkers(kind="walkers", seed=7, count=12, seconds=0.7)
WALK = walk(Walkers(kind="walkers", seed=7, count=1, speed=[1.0, 1.5], radial_share=1.0), 0, 160)


def baselines(law, alphas, recordings, network):
    """`network` maps inputs to centroids."""
    sets = [recordings, *([law.perturb(r, "radial", a) for r in recordings] for a in alphas)]
    f = np.array([network(np.concatenate([law.inputs(r) for r in each])) for each in sets])
    g = np.array([np.concatenate([observed(law, r) for r in each]) for each in sets])
    return {"base": f[0], "unpatched": f[1:], "law_base": g[0], "law": g[1:]}


def scored(shipped, recordings, **options):
    config = shipped.config(**options).plain
    found = baselines(
        shipped.law, shipped.spec.alphas, recordings, lambda x: PatchingSession(config, x).base
    )
    return Scorer(shipped.spec, found).m0, consistency.gain(found["base"], found["law_base"])


def walkers(source=WALKERS):
    return [r.data for r in read_recordings([source], SPEC, None)]


def load(path, law=SPEC, **fields):
    fields = {"kind": "motion", "files": [path.name], "radar": [0.0, 0.0, 0.0]} | fields
    return read_recordings([MotionFiles.model_validate(fields)], law, path.with_name)[0]


def write_c3d(path, positions, labels, units="mm"):
    file = ezc3d.c3d()
    point = file["parameters"]["POINT"]
    point["RATE"]["value"], point["LABELS"]["value"] = [160], labels
    point["UNITS"]["value"] = [units]
    file["data"]["points"] = np.concatenate([positions.T, np.ones((1, *positions.T.shape[1:]))])
    file.write(str(path))
    return path


@pytest.mark.parametrize("coherent", [False, True])
@pytest.mark.parametrize("speed", [-2.0, 0.7])
def test_both_bridges_give_the_textbook_shift(speed, coherent):
    ranges = 5 + speed * np.arange(32) / 160
    recording = LAW.recording(np.tile(ranges[:, None, None] * [0.6, 0.8, 0], (1, 6, 1)))
    shift = 2 * speed * 2.4e9 / 299_792_458
    assert observed(LAW, recording) == pytest.approx([shift])
    centroid = LAW.observe_network(spectra(LAW, LAW.inputs(recording), coherent))
    assert centroid == pytest.approx([shift], rel=0.02)


def test_the_surface_weights():
    assert sum(SURFACE.values()) == pytest.approx(1)
    assert LAW.weights == pytest.approx([0.09, 0.37, 0.09, 0.09, 0.18, 0.18])


@pytest.mark.parametrize("scope", ["recording", "window"])
def test_counterfactuals_scale_the_radial_part_or_remove_it(scope):
    law = DopplerLaw(SPEC.model_copy(update={"perturb": scope}))
    recording = law.recording(WALK)
    base = observed(law, recording)
    assert law.perturb(recording, "radial", 1) == pytest.approx(recording)
    assert np.ptp(law.perturb(recording, "tangential", 0), axis=1).max() == 0
    for family, alpha, slope in (("radial", 0.5, 0.5), ("radial", -1, -1), ("tangential", 1, 0)):
        moved = observed(law, law.perturb(recording, family, alpha))
        assert consistency.slopes(base, moved) == pytest.approx(slope, abs=0.05)


def test_the_law_scores_one_against_itself_and_the_simulator_nearly(shipped):
    found = baselines(
        LAW, shipped.spec.alphas, walkers(), lambda x: LAW.observe_network(spectra(LAW, x))
    )
    assert Scorer(shipped.spec, found).m0 > 0.999
    own = found | {"base": found["law_base"], "unpatched": found["law"]}
    assert Scorer(shipped.spec, own).m0 == 1


def test_the_shipped_network_follows_the_law_on_new_walkers(shipped):
    m0, gain = scored(shipped, walkers())
    assert m0 >= 0.99
    assert gain == pytest.approx(1, abs=0.05)


def test_the_gain_shows_a_subject_off_the_training_axis(shipped):
    turned = [recording[..., [1, 0, 2]] for recording in walkers()[:4]]
    assert abs(scored(shipped, turned)[1] - 1) > 0.3


def test_an_untrained_network_is_refused_a_circuit(shipped):
    torch.manual_seed(0)
    m0, _ = scored(shipped, walkers()[:2], trained=False)
    search = nested_search(18, m0, None, [0.3], 8, 0)
    assert search.circuits == []
    assert "does not follow the law" in search.refusal


def test_c3d_and_numpy_files_give_the_same_recording(tmp_path):
    np.save(tmp_path / "a.npy", WALK[..., [1, 2, 0]] * 100)
    labels = [f"Subject:{name}" for name in POINTS[::-1]]
    c3d = load(write_c3d(tmp_path / "b.c3d", WALK[:, ::-1] * 1000, labels))
    npy = load(tmp_path / "a.npy", units="cm", rate=160.0, up="y")
    assert c3d.data[0] == pytest.approx(WALK, abs=1e-5)
    assert npy.data[0] == pytest.approx(WALK)
    assert same_content(c3d.minhash, npy.minhash)


@pytest.mark.parametrize(
    ("up", "turn"),
    [
        ("y", [[0, 1, 0], [0, 0, 1], [1, 0, 0]]),
        ("x", [[0, 0, 1], [1, 0, 0], [0, 1, 0]]),
        ("-y", [[1, 0, 0], [0, 0, -1], [0, 1, 0]]),
        ("-z", [[-1, 0, 0], [0, 1, 0], [0, 0, -1]]),
    ],
)
def test_a_body_on_its_side_is_refused_with_its_true_axis(tmp_path, up, turn):
    np.save(tmp_path / "z.npy", WALK)
    np.save(tmp_path / "a.npy", WALK @ np.transpose(turn))
    fields = {"units": "m", "rate": 160.0, "radar": {"side": "ahead"}}
    with pytest.raises(InvalidInput, match=f'set "up": "{up}"'):
        load(tmp_path / "a.npy", **fields)
    wanted = load(tmp_path / "z.npy", **fields).data
    assert load(tmp_path / "a.npy", up=up, **fields).data == pytest.approx(wanted)
    lying = load(tmp_path / "a.npy", units="m", rate=160.0, upright=False)
    assert lying.data[0] == pytest.approx(WALK @ np.transpose(turn))


def test_a_stored_study_keeps_a_body_on_its_side():
    fields = {"kind": "motion", "files": ["a.npy"], "radar": [0.0, 0.0, 0.0]}
    assert [parse(MotionFiles, fields, "", version).upright for version in (1, 2)] == [False, True]


@pytest.mark.parametrize("other", [WALK[:, 4], WALK[:, 4] * 0, WALK[:, 4] + 0.1])
def test_a_repeated_label_needs_a_choice_only_if_its_markers_differ(tmp_path, other):
    positions = np.concatenate([other[:, None], WALK], axis=1)
    path = write_c3d(tmp_path / "a.c3d", positions * 1000, ["left_leg", *POINTS])
    assert load(path, occurrence={"left_leg": 2}).data[0] == pytest.approx(WALK, abs=1e-5)
    if other.any() and (other != WALK[:, 4]).any():
        assert load(path, occurrence={"left_leg": 1}).data[0][:, 4] == pytest.approx(other, 1e-5)
        with pytest.raises(InvalidInput, match=r'as in "occurrence": ."left_leg": 1'):
            load(path)
    else:
        assert load(path).data[0] == pytest.approx(WALK, abs=1e-5)
    for wrong, message in [({"left_leg": 3}, "only 2"), ({"left_lag": 1}, "no point uses")]:
        with pytest.raises(InvalidInput, match=message):
            load(path, occurrence=wrong)


@pytest.mark.parametrize("lost", [0, np.nan])
def test_a_gap_is_refused_by_name_or_filled_when_asked(tmp_path, lost):
    positions = WALK * 1000
    positions[50:53, 4] = lost
    path = write_c3d(tmp_path / "a.c3d", positions, POINTS)
    with pytest.raises(InvalidInput, match=r"a.c3d: the marker left_leg is missing .*fill_gaps"):
        load(path, fill_gaps=0.01)
    with pytest.raises(InvalidInput, match=r"left_leg .* at an end"):
        load(path, fill_gaps=0.1, span=[0.0, 0.32])
    filled = load(path, fill_gaps=0.02)
    assert filled.filled == {"left_leg": 3}
    assert filled.data[0] == pytest.approx(WALK, abs=2e-3)


@pytest.mark.parametrize(
    ("positions", "fields", "message"),
    [
        (WALK, {"units": None}, "states no units"),
        (WALK, {"rate": None}, "states no frame rate"),
        (WALK * 1000, {}, "the units are wrong"),
        (WALK, {"units": "mm"}, "the units are wrong"),
        (WALK[:, :5], {}, r"shape \[320, 5, 3\]"),
        (WALK, {"markers": ["haed", *POINTS[1:]]}, 'no marker "LFHD" for the point head'),
        (WALK, {"markers": ["a:head", "b:head", *POINTS[2:]]}, "could be any of"),
        (WALK, {"rate": 1000.0}, "m/s along the line of sight, which aliases"),
        (WALK, {"radar": WALK[100, 1].tolist()}, "trunk passes .* from the radar"),
        (WALK[:20], {}, "fewer than one window"),
        (WALK[:40], {"radar": {"side": "ahead"}}, "no line of travel"),
        (np.array(["text"]), {}, "needs numbers"),
    ],
)
def test_unusable_motion_is_refused_with_its_cause(tmp_path, positions, fields, message):
    np.save(tmp_path / "a.npy", positions)
    with pytest.raises(InvalidInput, match=message):
        load(tmp_path / "a.npy", **{"units": "m", "rate": 160.0} | fields)


@pytest.mark.parametrize("name", ["a.c3d", "a.npy"])
@pytest.mark.parametrize("content", [b"", b"time,x,y,z\n" * 100])
def test_a_file_of_another_format_is_refused(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidInput, match=f"{name}: is not a"):
        load(tmp_path / name)


@pytest.mark.parametrize(("side", "sign"), [("ahead", -1), ("behind", 1)])
def test_a_radar_in_line_sees_the_subject_come_or_go(tmp_path, side, sign):
    np.save(tmp_path / "a.npy", WALK[..., [1, 0, 2]])
    data = load(tmp_path / "a.npy", units="m", rate=160.0, radar={"side": side}).data
    assert (np.sign(observed(LAW, data)) == sign).all()
    assert data[0, :, :, 0].mean(axis=1).min() == pytest.approx(3)


@pytest.mark.parametrize(
    ("name", "span", "least"),
    [
        ("02_01", None, 0.95),
        ("07_01", None, 0.95),
        ("82_08", None, 0.95),
        ("07_12", [0.0, 2.17], 0.95),  # Its last frame lacks a marker.
        ("16_08", [0.1, 2.0], 0.9),  # No walk: it starts so fast that a leg aliases.
    ],
)
@pytest.mark.parametrize("side", ["ahead", "behind"])
def test_the_shipped_network_follows_the_law_on_captured_motion(
    shipped, outside_data, name, span, least, side
):
    recording = load(outside_data / f"mocap/{name}.c3d", radar={"side": side}, span=span)
    m0, gain = scored(shipped, [recording.data])
    print(f"{name}, radar {side}: M0 {m0:.3f}, gain {gain:.2f}")
    assert m0 >= least
    assert gain == pytest.approx(1, abs=0.1)


def test_other_captured_motion_loads_or_is_refused_with_its_cause(outside_data):
    radar, folder = [-6.0, 0.0, 1.0], outside_data / "mocap"
    assert load(folder / "77_02.c3d", radar=radar).data.shape == (1, 2497, 6, 3)
    assert load(folder / "85_02.c3d", radar=radar).data.shape == (1, 1079, 6, 3)
    causes = {"07_12": "RBHD is missing", "49_04": "LBWT is missing", "16_08": "aliases"}
    for name, cause in (causes | {"135_02": "aliases"}).items():
        with pytest.raises(InvalidInput, match=cause):
            load(folder / f"{name}.c3d", radar=radar)
