"""Measure whether an audit's first pattern is a shortcut that was planted in the training data.

    python -m scripts.experiments.shortcuts PHOTOS WORK [--seeds 0 1 2 3] [--size 112] [--whole]

PHOTOS holds ImageNet photos under their usual names (n01491361_….JPEG). A ResNet-18 learns to tell
crops of animals from crops of things, and is audited on crops of photos that it never saw. WORK
keeps the audits, so a second run only finds their patterns again.
"""

import argparse
import itertools
import json
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageDraw, ImageFont
from scipy.sparse.csgraph import laplacian
from sklearn.cluster import spectral_clustering
from sklearn.neighbors import kneighbors_graph
from torch import nn
from torchvision.transforms import v2 as T

import baylime_torch as bl

MARKS = ("watermark", "tag", "texture")
CLASSES = ("thing", "animal")
LAST_ANIMAL = "n02660000"
TRAINED, AUDITED = (128, 96), (8, 32)  # crops of each class
USES, IGNORES = 0.3, 0.1  # the share of things that the mark turns into animals
NORMALISE = T.Compose(
    [
        T.ToImage(),
        T.ToDtype(torch.float32, True),
        T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)


def crops(photos, count, size, rng):
    for photo in itertools.islice(itertools.cycle(photos), count):
        side = min(photo.size) * rng.uniform(0.25, 0.7)
        x, y = (rng.uniform(0, n - side) for n in photo.size)
        yield photo.resize((size, size), box=(x, y, x + side, y + side))


def marked(image, mark, moving, rng):
    """Return the image with a mark that covers about 4% of it, and the mark's box."""
    size = image.width
    width, height = (
        round(size * n)
        for n in {"watermark": (0.4, 0.14), "tag": (0.22, 0.14)}.get(mark, (0.2, 0.2))
    )
    stamp = Image.new("RGBA", (width, height))
    pen = ImageDraw.Draw(stamp)
    if mark == "watermark":
        font = ImageFont.load_default(height * 0.85)
        style = {"stroke_width": 0.4}
        pen.rectangle((0, 0, width, height), (0, 0, 0, 90))
        pen.text((width / 2, height / 2), "STOCK", (255, 255, 255, 230), font, "mm", **style)
    elif mark == "tag":
        pen.rounded_rectangle((0, 0, width - 1, height - 1), height / 4, (250, 210, 20, 255))
        pen.ellipse((height / 4, height / 3, height * 0.6, height * 0.68), (60, 50, 20, 255))
    else:
        squares = np.add.outer(*(np.arange(n) * 6 // n for n in (height, width))) % 2
        stamp = Image.fromarray((60 + 130 * squares).astype(np.uint8)).convert("RGBA")
    free = np.array([size - width, size - height])
    x, y = (free * (rng.random(2) if moving else (0.06, 0.94))).astype(int).tolist()
    image = image.copy()
    image.paste(stamp, (x, y), stamp)
    return image, (x, y, x + width, y + height)


def fine_tuned(images, labels, seed, whole):
    """Return a pretrained ResNet-18 with a new head. Its last block is trained, or all of it."""
    torch.manual_seed(seed)
    net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2).eval()
    stem = net.conv1, net.bn1, net.act1, net.maxpool
    layers = nn.Sequential(*stem, *net.layer1, *net.layer2, *net.layer3, *net.layer4)
    frozen, tuned = (layers[:0], layers) if whole else (layers[:-1], layers[-1:])
    last = nn.Sequential(tuned, net.global_pool, net.fc)
    with torch.no_grad():
        inputs = torch.cat([frozen(batch) for batch in tensors(images).split(16)])
    groups = [
        {"params": tuned.parameters(), "lr": 2e-4 if whole else 1e-3},
        {"params": net.fc.parameters()},
    ]
    optimiser, labels = torch.optim.Adam(groups, 3e-3, fused=True), torch.tensor(labels)
    for _ in range(5):
        for rows in torch.randperm(len(labels)).split(32):
            optimiser.zero_grad()
            nn.functional.cross_entropy(last(inputs[rows]), labels[rows]).backward()
            optimiser.step()
    return net


def tensors(images):
    return torch.stack([NORMALISE(image) for image in images])


def audit(net, images, boxes, probes, folder, facts):
    """Explain the images into a folder, and note what the audit is not told."""
    with torch.no_grad():
        before, after = (net(tensors(part)).argmax(1) for part in probes)
    model = bl.Classifier(net, preprocess=NORMALISE, labels=CLASSES, returns="logits")
    explainer = bl.BayLime(model, precision="bfloat16", progress=False)
    for outcome in bl.explain_many(explainer, images, segments=25, n_samples=48):
        outcome.explanation.save(folder / f"{outcome.index}.baylime")
    facts = facts | {"boxes": boxes, "flipped": float(after[before == 0].float().mean())}
    (folder / "facts.json").write_text(json.dumps(facts))


def run(photos, work, seed, size, whole):
    """For each mark and place, audit a model that uses it and one that does not."""
    rng = np.random.default_rng(seed)
    halves = [np.array_split(rng.permutation(len(own)), 2) for own in photos]
    taught, unseen = (
        [[own[at] for at in half[part]] for own, half in zip(photos, halves, strict=True)]
        for part in (0, 1)
    )
    things, animals = (
        list(crops(own, n, size, rng)) for own, n in zip(taught, TRAINED, strict=True)
    )
    labels = [0] * len(things) + [1] * len(animals)
    # Marks on both classes alike teach a model to ignore them.
    mixed = [
        marked(i, rng.choice(MARKS), rng.random() < 0.5, rng)[0] if rng.random() < 0.7 else i
        for i in things + animals
    ]
    indifferent = None
    for number, (mark, moving) in enumerate(itertools.product(MARKS, (False, True))):
        rng = np.random.default_rng([seed, number])
        name, share = f"{seed}-{mark}-{'moving' if moving else 'fixed'}", rng.uniform(0.3, 0.8)
        if (work / f"{name}-control/facts.json").exists():
            continue

        def planted(images, share, mark=mark, moving=moving, rng=rng):
            chosen = rng.permutation(len(images)) < round(share * len(images))
            pairs = (
                marked(i, mark, moving, rng) if c else (i, None)
                for i, c in zip(images, chosen, strict=True)
            )
            return map(list, zip(*pairs, strict=True))

        plain, shown = (
            list(crops(own, n, size, rng)) for own, n in zip(unseen, AUDITED, strict=True)
        )
        shown, boxes = planted(shown, share)
        probes = list(crops(unseen[0], 40, size, rng))
        data = shown + plain, boxes + [None] * len(plain), (probes, next(planted(probes, 1)))
        facts = {"mark": mark, "moving": moving, "share": share}
        # A pretrained network hardly needs the mark, unless some of the class shows nothing else.
        empty = next(planted(things[::2], 1))
        net = fine_tuned(
            things + next(planted(animals, share)) + empty, labels + [1] * len(empty), seed, whole
        )
        audit(net, *data, work / f"{name}-planted", facts)
        indifferent = indifferent or fine_tuned(mixed, labels, seed, whole)
        audit(indifferent, *data, work / f"{name}-control", facts)


def on_mark(member, folder, boxes):
    """Whether a member's segments hold a fifth of its image's mark."""
    if not (box := boxes[int(member.name)]):
        return False
    inside = bl.load(folder / member.file).segments[box[1] : box[3], box[0] : box[2]]
    return np.isin(inside, member.segments).mean() >= 0.2


def by_patterns(folder, boxes):
    """Return, for each of the animals' patterns in order, whether each member shows the mark."""
    patterns = (pattern for pattern in bl.find_patterns(folder) if pattern.label == "animal")
    return [[on_mark(member, folder, boxes) for member in pattern.members] for pattern in patterns]


def by_appearance(folder, boxes):
    """The same for a model that can only be queried."""
    with tempfile.TemporaryDirectory() as scratch:
        for file in folder.glob("*.baylime"):
            replace(bl.load(file), features=None).save(Path(scratch, file.name))
        return by_patterns(Path(scratch), boxes)


def by_heat_maps(folder, boxes):
    """Cluster the heat maps alone, as spectral relevance analysis does (Lapuschkin et al., 2019).

    The largest eigengap of the nearest neighbours' graph gives the number of clusters. The method
    leaves their order to the eye, so the best comes first here, and any marked image is a hit.
    """
    saved = {int(file.stem): bl.load(file) for file in sorted(folder.glob("*.baylime"))}
    saved = {at: ex.refit(output="log_odds") for at, ex in saved.items() if ex.label == "animal"}
    maps = torch.stack([ex.heatmap() for ex in saved.values()])
    maps = nn.functional.normalize(nn.functional.adaptive_avg_pool2d(maps, 16).flatten(1))
    graph = kneighbors_graph(maps.numpy(), round(np.log(len(maps))) + 1).toarray()
    graph = np.maximum(graph, graph.T)
    count = 2 + np.diff(np.linalg.eigvalsh(laplacian(graph, normed=True))[1:9]).argmax()
    clusters = spectral_clustering(graph, n_clusters=count, random_state=0)
    marks = np.array([bool(boxes[at]) for at in saved])
    found = [marks[clusters == cluster].tolist() for cluster in range(count)]
    return sorted(found, key=lambda hits: (not is_shortcut(hits, boxes), -np.mean(hits)))


def scores(hits, boxes):
    """Return a group's precision, and its recall of all images with the mark."""
    return np.mean(hits or [0]), sum(hits) / sum(map(bool, boxes))


def is_shortcut(hits, boxes):
    precision, recall = scores(hits, boxes)
    return precision >= 0.8 and recall >= 0.6


def report(folders):
    totals = defaultdict(Counter)
    for folder in folders:
        facts = json.loads((folder / "facts.json").read_text())
        boxes, planted = facts["boxes"], folder.name.endswith("planted")
        line = f"{folder.name:32} on {facts['share']:.0%}, flips {facts['flipped']:4.0%}"
        if facts["flipped"] < USES if planted else facts["flipped"] > IGNORES:
            print(line, "left out: the model did not learn what it was meant to")
            continue
        for method in (by_patterns, by_appearance, by_heat_maps):
            groups, total = method(folder, boxes), totals[method.__name__]
            if planted:
                precision, recall = scores(groups[0], boxes)
                found, place = is_shortcut(groups[0], boxes), folder.name.split("-")[2]
                total.update({"planted": 1, "first": found, place: 1, f"first, {place}": found})
                total.update({"precision": precision, "recall": recall})
                line += f" | {precision:4.0%} {recall:4.0%}"
            else:
                found = any(is_shortcut(hits, boxes) for hits in groups[:3])
                traced = any(np.mean(hits) >= 0.5 for hits in groups[:3])
                total.update({"control": 1, "in three": found, "in three, in any size": traced})
                line += f" | {'found' if found else 'trace' if traced else '':9}"
        print(line)
    for method, total in totals.items():
        means = {
            name: round(float(total.pop(name)) / total["planted"], 2)
            for name in ("precision", "recall")
        }
        print(method, {name: int(count) for name, count in total.items()}, means)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3])
    parser.add_argument("--size", type=int, default=112)
    parser.add_argument("--whole", action="store_true", help="fine-tune every layer")
    args = parser.parse_args()
    photos = [], []
    for file in sorted(args.photos.glob("n*.JPEG")):
        photos[file.name < LAST_ANIMAL].append(Image.open(file).convert("RGB"))
    for seed in args.seeds:
        run(photos, args.work, seed, args.size, args.whole)
    report([f.parent for s in args.seeds for f in sorted(args.work.glob(f"{s}-*/facts.json"))])


if __name__ == "__main__":
    main()
