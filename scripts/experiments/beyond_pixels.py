"""Measure explain_point and explain_text: interval coverage, and time beside `lime`.

python -m scripts.experiments.beyond_pixels points|text|speed
"""

import itertools
import statistics

import click
import numpy as np
from sklearn.datasets import load_breast_cancer, make_moons
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import baylime_torch as bl
from scripts.timing import seconds


def least_squares(x, y, weights):
    root = np.sqrt(weights)
    design = np.c_[x, np.ones(len(x))] * root[:, None]
    return np.linalg.lstsq(design, y * root, rcond=None)[0][:-1]


def report(name, counts, cases, explain, seeds):
    """Print how often the 95% intervals hold the true weights: all, and the largest."""
    for count in counts:
        hits = []
        for seed, (item, truth) in enumerate(cases * seeds):
            low, high = (end.numpy() for end in explain(item, count, seed).interval())
            inside = (low - 1e-12 <= truth) & (truth <= high + 1e-12)
            hits.append((inside.mean(), inside[np.abs(truth).argmax()]))
        every, largest = np.mean(hits, 0)
        print(f"{name:<34} {count:>5} samples: all {every:.0%}, largest {largest:.0%}", flush=True)


def tumours():
    x, y = load_breast_cancer(return_X_y=True)
    return (x - x.mean(0)) / x.std(0), y


def reviews(count, length, seed):
    """Random texts, and whether the planted sentiments of their words add up to a good review."""
    sentiment = np.random.default_rng(0).standard_t(2, 60)
    words = np.random.default_rng(seed).integers(60, size=(count, length))
    return [" ".join(f"w{w}" for w in row) for row in words], sentiment[words].sum(1) > 0


@click.group()
def main():
    pass


@main.command()
def points():
    """Coverage of the slopes that 200,000 neighbours give, where those are not all zero."""
    moons, cancer = make_moons(200, noise=0.2, random_state=0), tumours()
    network = MLPClassifier((32,), solver="lbfgs", alpha=0.1, max_iter=2000, random_state=0)
    for name, model, method, (x, y), radius in (
        ("moons, network", network, "predict_proba", moons, 0.5),
        ("moons, SVM", SVC(), "decision_function", moons, 0.5),
        ("moons, tree", DecisionTreeClassifier(random_state=0), "predict", moons, 0.5),
        ("30 features, logistic", LogisticRegression(), "predict_proba", cancer, 3),
        ("30 features, tree", DecisionTreeClassifier(random_state=0), "predict_proba", cancer, 3),
    ):
        predict = getattr(model.fit(x, y), method)

        def explain(point, count, seed, predict=predict, radius=radius):
            return bl.explain_point(predict, point, radius, count, seed=seed)

        many = ((point, explain(point, 200_000, 10**6)) for point in x[:15])
        cases = [
            (point, least_squares(ex.neighbours.numpy(), ex.outputs.numpy(), ex.kernel.numpy()))
            for point, ex in many
            if np.ptp(ex.outputs.numpy())
        ]
        report(name, (50, 200, 2000), cases, explain, 15)


@main.command()
def text():
    """Coverage of the exact weights of 14-word texts, from all 16,384 masks."""
    masks = np.array(list(itertools.product([False, True], repeat=14)))
    kernel = np.exp(-((1 - np.sqrt(masks.mean(1))) ** 2) / (2 * 0.25**2))
    for name, model, method in (
        ("logistic", LogisticRegression(C=30), "predict_proba"),
        ("forest", RandomForestClassifier(10, random_state=0), "predict_proba"),
        ("labels only", LogisticRegression(C=30), "predict"),
    ):
        pipeline = make_pipeline(TfidfVectorizer(), model).fit(*reviews(500, 14, 1))
        predict, cases = getattr(pipeline, method), []
        for review in reviews(10, 14, 2)[0]:
            outputs = predict([" ".join(itertools.compress(review.split(), z)) for z in masks])
            outputs = outputs.reshape(len(masks), -1)[:, -1].astype(float)
            cases.append((review, least_squares(masks, outputs, kernel)))

        def explain(review, count, seed, predict=predict):
            return bl.explain_text(predict, review, count, target="True", seed=seed, batch_size=512)

        report(name, (128, 1024), cases, explain, 8)


@main.command()
def speed():
    """Time for one explanation at equal sample counts, with a model that costs little."""
    from lime.lime_tabular import LimeTabularExplainer
    from lime.lime_text import LimeTextExplainer

    x, y = tumours()
    rows = LogisticRegression().fit(x, y).predict_proba
    pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(*reviews(500, 14, 1))
    words, review = pipeline.predict_proba, reviews(1, 100, 2)[0][0]
    tabular = LimeTabularExplainer(x, discretize_continuous=False, feature_selection="none")
    textual = LimeTextExplainer(bow=False, feature_selection="none")
    for name, *pair in (
        (
            "30 features, 2,000 samples",
            lambda: bl.explain_point(rows, x[0], 3, 2000),
            lambda: tabular.explain_instance(x[0], rows, num_samples=2000),
        ),
        (
            "100 words, 1,024 samples",
            lambda: bl.explain_text(words, review, 1024),
            lambda: textual.explain_instance(review, words, num_samples=1024),
        ),
    ):
        laps = [[seconds(run) for run in pair] for _ in range(11)]
        ours, lime = (1000 * statistics.median(column) for column in zip(*laps, strict=True))
        print(f"{name}: {ours:.1f} ms, lime {lime:.1f} ms, ratio {ours / lime:.2f}")


if __name__ == "__main__":
    main()
