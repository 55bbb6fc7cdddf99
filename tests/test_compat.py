"""The real `lime` package is the oracle."""

import inspect
import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
from lime import lime_base
from lime import lime_image as real
from lime.wrappers.scikit_image import SegmentationAlgorithm as RealAlgorithm
from scipy.special import softmax
from skimage import data
from sklearn.linear_model import Lasso, LinearRegression
from sklearn.metrics import pairwise_distances
from toys import cells, noise

from baylime_torch.bayes import selection
from baylime_torch.bayes.population import Population
from baylime_torch.compat import lime_image, queries
from baylime_torch.compat.wrappers.scikit_image import SegmentationAlgorithm

GRID = cells(12, 3).numpy()
ONES = np.ones((12, 12, 3))
EFFECTS = np.array([2.0, -1.4, 0.9, 0.1, -0.5, 0.3, 1.2, -0.2, 0.7])
ALL_MASKS = np.array(list(itertools.product([1, 0], repeat=9)))
PLACES = 2 ** np.arange(9)[::-1]


def of_masks(z):
    logit = (z - 0.5) @ EFFECTS + 0.8 * z[:, 0] * z[:, 2]
    return softmax(np.c_[0 * logit, logit, z[:, 3] - 1], 1)


def classify(batch):
    return of_masks(batch[:, ::4, ::4, 0].reshape(len(batch), 9))


def explain(module=lime_image, image=ONES, fn=classify, explainer=(), **options):
    options = {
        "hide_color": 0,
        "segmentation_fn": lambda image: GRID,
        "top_labels": None,
        "num_samples": 128,
    } | options
    arguments = {"random_state": 0} | dict(explainer)
    return module.LimeImageExplainer(**arguments).explain_instance(image, fn, **options)


def converged(count=9, method="auto", metric="cosine", width=0.25, kernel=None):
    """What `lime` itself fits, unpenalised, to all 512 masks."""
    base = real.LimeImageExplainer(width, kernel).base
    distances = pairwise_distances(ALL_MASKS, ALL_MASKS[:1], metric=metric).ravel()
    return base.explain_instance_with_data(
        ALL_MASKS, of_masks(ALL_MASKS), distances, 1, count, method, LinearRegression()
    )


def vector(pairs):
    return np.array([weight for _, weight in sorted(pairs)])


def test_signatures_extend_those_of_lime():
    for name, method in [
        ("LimeImageExplainer", "__init__"),
        ("LimeImageExplainer", "explain_instance"),
        ("LimeImageExplainer", "data_labels"),
        ("ImageExplanation", "get_image_and_mask"),
    ]:
        theirs, ours = (
            [
                (p.name, p.default)
                for p in inspect.signature(getattr(getattr(m, name), method)).parameters.values()
            ]
            for m in (real, lime_image)
        )
        assert ours[: len(theirs)] == theirs


def test_a_script_gets_the_same_types_and_segments():
    photo = data.astronaut()[::8, ::8]

    def fn(batch):
        return softmax(batch[:, 20:26, 30, 0].astype(np.float32) / 90, 1)

    theirs, ours = (
        m.LimeImageExplainer(random_state=0).explain_instance(photo, fn, num_samples=60)
        for m in (real, lime_image)
    )
    np.testing.assert_array_equal(ours.segments, theirs.segments, strict=True)
    assert ours.image is photo and ours.top_labels == theirs.top_labels
    assert list(ours.local_exp) == list(ours.intercept) == list(theirs.local_exp)
    top = ours.top_labels[0]
    for read in (
        lambda e: e.top_labels,
        lambda e: e.top_labels[0],
        lambda e: e.local_exp[top],
        lambda e: e.local_exp[top][0],
        lambda e: e.local_exp[top][0][0],
        lambda e: e.local_exp[top][0][1],
        lambda e: e.intercept[top],
        lambda e: e.score,
        lambda e: e.local_pred,
    ):
        assert type(read(ours)) is type(read(theirs))
        assert np.shape(read(ours)) == np.shape(read(theirs))
    assert ours.score == ours.scores[top]


@pytest.mark.parametrize("hide", [None, 0, (1, 0, 1)])
@pytest.mark.parametrize("grey", [False, True])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32", "float64"])
def test_the_classifier_sees_what_lime_would_show(dtype, grey, hide):
    image = (noise(12, 10, 3).numpy() * 255).astype(dtype)[::-1]
    image = image[..., 0] if grey else image
    halves = np.arange(120).reshape(12, 10) % 7 // 4
    seen = {real: [], lime_image: []}
    for module, batches in seen.items():

        def fn(batch, batches=batches):
            assert batch.flags.c_contiguous
            batches.append(batch.copy())
            batch[:] = 0  # as Keras's preprocess_input writes to its argument
            return np.ones((len(batch), 2))

        options = {"hide_color": hide, "num_samples": 33, "batch_size": 7}
        explain(module, image, fn, segmentation_fn=lambda _: halves, **options)
    theirs, ours = seen.values()
    assert [(b.shape, b.dtype) for b in ours] == [(b.shape, b.dtype) for b in theirs]
    np.testing.assert_array_equal(ours[0][0], theirs[0][0])
    distinct = [np.unique(np.concatenate(batches), axis=0) for batches in (ours, theirs)]
    np.testing.assert_allclose(*distinct, rtol=1e-6)


@pytest.mark.parametrize(
    ("method", "count"),
    [("auto", 99), ("auto", 3), ("none", 2), ("highest_weights", 4), ("lasso_path", 4)],
)
def test_converges_to_the_weights_of_lime(method, count):
    intercept, pairs, score, whole = converged(count, method)
    ours = explain(explainer={"feature_selection": method}, num_features=count, num_samples=513)
    assert [s for s, _ in ours.local_exp[1]] == [s for s, _ in pairs]
    np.testing.assert_allclose(vector(ours.local_exp[1]), vector(pairs), atol=1e-3)
    np.testing.assert_allclose(
        [ours.intercept[1], ours.score, *ours.local_pred], [intercept, score, *whole], atol=5e-3
    )


@pytest.mark.parametrize("method", ["forward_selection", "lasso_path", "highest_weights"])
def test_selection_matches_lime_where_segments_are_correlated(method):
    weights = real.LimeImageExplainer(0.06).base.kernel_fn(1 - np.sqrt(ALL_MASKS.mean(1)))
    gram = Population.of(9, 0.06).gram()
    for seed, count in itertools.product(range(6), (2, 5)):
        slopes = noise(9, seed=seed).double() - 0.3
        y = 1e3 * ALL_MASKS @ slopes.numpy()
        base = lime_base.LimeBase(None)
        expected = base.feature_selection(ALL_MASKS, y, 1e3 * weights, count, method)
        assert selection.select(slopes, gram, method, count).tolist() == sorted(expected)


def test_is_more_accurate_than_lime():
    truth, errors = vector(converged()[1]), {real: [], lime_image: []}
    for seed, module in itertools.product(range(5), errors):
        result = explain(module, explainer={"random_state": seed}, num_samples=100)
        errors[module].append(np.linalg.norm(vector(result.local_exp[1]) - truth))
    assert np.mean(errors[lime_image]) < np.mean(errors[real]) / 2


@pytest.mark.parametrize("count", [3, 9])
def test_intervals_are_as_wide_as_the_errors(count):
    weights = np.exp(-8 * (1 - np.sqrt(ALL_MASKS.mean(1))) ** 2)
    covered, widths = [], []
    for seed in range(40):
        table = of_masks(ALL_MASKS)[:, 1] + noise(512, seed=seed).numpy() / 5

        def fn(batch, table=table):
            return table[511 - batch[:, ::4, ::4, 0].reshape(-1, 9).astype(int) @ PLACES]

        result = explain(fn=fn, labels=[0], explainer={"random_state": seed}, num_features=count)
        kept, low, high = map(np.array, zip(*result.intervals(0), strict=True))
        assert kept.tolist() == [segment for segment, _ in result.local_exp[0]]
        truth = LinearRegression().fit(ALL_MASKS[:, kept], table, weights).coef_
        covered.append((low < truth) & (truth < high))
        widths.append(high - low)
    assert np.mean(covered) > 0.9 and np.mean(widths) < 0.1


@pytest.mark.parametrize(
    "options",
    [
        {"metric": "l2", "width": 2},
        {"kernel": lambda d, kernel_width: 1 / (1 + d / kernel_width), "count": 3},
    ],
)
def test_other_kernels_converge_too(options):
    ours = explain(
        explainer={"kernel_width": options.get("width", 0.25), "kernel": options.get("kernel")},
        distance_metric=options.get("metric", "cosine"),
        num_features=options.get("count", 9),
        num_samples=20_000,
        batch_size=1000,
    )
    np.testing.assert_allclose(
        vector(ours.local_exp[1]), vector(converged(**options)[1]), atol=6e-3
    )


@pytest.mark.filterwarnings("ignore:Data was converted")
@pytest.mark.parametrize(
    "metric",
    ["cosine", "euclidean", "l1", "manhattan", "hamming", "jaccard", "dice", lambda a, b: a @ b],
)
def test_distances_are_those_of_scikit_learn(metric):
    expected = pairwise_distances(ALL_MASKS, ALL_MASKS[:1], metric=metric).ravel()
    found = queries.distances(torch.from_numpy(ALL_MASKS).bool(), metric)
    np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize(("scale", "shift"), [(1e6, -3e5), (1e-9, 0), (1e-3, 50), (-1, 0)])
def test_outputs_of_any_scale(scale, shift):
    truth = vector(converged()[1])
    result = explain(fn=lambda batch: classify(batch) * scale + shift, num_samples=256)
    np.testing.assert_allclose(vector(result.local_exp[1]) / scale, truth, atol=0.015)


def test_hard_linear_and_constant_outputs():
    def fn(batch):
        z = batch[:, ::4, ::4, 0].reshape(-1, 9)
        return np.c_[z[:, 4], z @ np.abs(EFFECTS) / 8, 0 * z[:, 0]]

    result = explain(fn=fn, labels=(0, 1, 2))
    np.testing.assert_allclose(vector(result.local_exp[0]), np.eye(9)[4], atol=2e-3)
    np.testing.assert_allclose(vector(result.local_exp[1]), np.abs(EFFECTS) / 8, atol=2e-3)
    assert not vector(result.local_exp[2]).any() and result.score == 1


def test_lists_and_tensors_are_read_like_arrays():
    expected = explain().local_exp
    assert explain(fn=lambda b: classify(b).tolist()).local_exp == expected
    assert explain(fn=lambda b: torch.tensor(classify(b), requires_grad=True)).local_exp == expected


def test_the_users_regressor_gives_the_weights():
    regressor = Lasso(0.02)
    ours = explain(model_regressor=regressor, num_samples=513)
    theirs = explain(real, model_regressor=Lasso(0.02), num_samples=3000, batch_size=500)
    np.testing.assert_array_equal(vector(ours.local_exp[1]), regressor.coef_)
    np.testing.assert_allclose(regressor.coef_, vector(theirs.local_exp[1]), atol=0.02)
    assert ours.intercept[1] == regressor.intercept_
    assert ours.score == pytest.approx(theirs.score, abs=0.03)


def test_labels_that_start_at_one_or_have_gaps_keep_their_names():
    plain, shifted = explain(), explain(segmentation_fn=lambda _: 2 * GRID + 1)
    assert shifted.local_exp[1] == [(2 * s + 1, w) for s, w in plain.local_exp[1]]


def test_repeats_unless_given_a_generator():
    explainer = lime_image.LimeImageExplainer()
    drawing = lime_image.LimeImageExplainer(random_state=np.random.RandomState(0))
    options = {"hide_color": 0, "segmentation_fn": lambda _: GRID, "num_samples": 32}
    runs = [
        e.explain_instance(ONES, classify, **options).local_exp
        for e in (explainer, explainer, drawing, drawing)
    ]
    assert runs[0] == runs[1] and runs[2] != runs[3]


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_pictures_and_masks_equal_those_of_lime(dtype):
    image = (noise(12, 12, 3).numpy() * 200).astype(dtype)
    theirs, ours = (m.ImageExplanation(image, GRID) for m in (real, lime_image))
    theirs.local_exp = ours.local_exp = {1: sorted(enumerate(EFFECTS), key=lambda p: -abs(p[1]))}
    signs = (True, False), (False, True), (False, False)
    for sign, *rest in itertools.product(signs, (False, True), (0, 2, 20), (0, 0.5)):
        pairs = (e.get_image_and_mask(1, *sign, *rest) for e in (ours, theirs))
        for got, expected in zip(*pairs, strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)
    with pytest.raises(KeyError, match="not explained"):
        ours.get_image_and_mask(0)
    with pytest.raises(ValueError, match="positive_only=False"):
        ours.get_image_and_mask(1, negative_only=True)


@pytest.mark.parametrize("name", ["quickshift", "slic", "felzenszwalb"])
def test_segmentation_algorithms_equal_those_of_lime(name):
    photo, options = data.astronaut()[::16, ::16], {"sigma": 1, "n_segments": 9, "random_seed": 3}
    ours, theirs = (make(name, **options)(photo) for make in (SegmentationAlgorithm, RealAlgorithm))
    np.testing.assert_array_equal(ours, theirs)


def test_data_labels_pairs_masks_with_outputs():
    masks, outputs = lime_image.LimeImageExplainer().data_labels(ONES, 0 * ONES, GRID, classify, 25)
    assert masks.shape == (25, 9) and masks[0].all()
    np.testing.assert_allclose(outputs, of_masks(masks))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fn": lambda b: classify(b)[:1]}, "one row"),
        ({"fn": lambda b: classify(b) * np.nan}, "NaN"),
        ({"labels": (3,)}, "label is 3"),
        ({"image": "dog.jpg"}, "array of numbers"),
        ({"segmentation_fn": lambda _: GRID[:5]}, "segments have shape"),
        ({"num_samples": 10**9}, "number of samples"),
        ({"explainer": {"feature_selection": "best"}}, "feature_selection"),
        ({"explainer": {"kernel": lambda d, kernel_width: -d}}, "negative"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        explain(**options)


def test_needs_neither_lime_nor_scikit_learn():
    script = """
import sys, numpy as np
sys.modules["lime"] = sys.modules["sklearn"] = None
from baylime_torch.compat import lime_image
image = np.random.default_rng(0).random((32, 32, 3))
print(len(lime_image.LimeImageExplainer().explain_instance(
    image, lambda b: b[:, 0, 0], num_samples=16, distance_metric="l2").local_exp))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "3"
