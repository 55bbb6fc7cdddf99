"""Time `lime` at 1,000 samples against the default explainer at the same accuracy, on a CPU.

python -m scripts.benchmarks.equal [--models SPEC ...] [--samples 120]
"""

import argparse
from functools import partial

import baylime_torch as bl
from baylime_torch.base.devices import CPU
from baylime_torch.cli.options import example_photo
from scripts.benchmarks.peers import MODELS, run_lime
from scripts.timing import seconds

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", default=MODELS[:2])
    parser.add_argument("--samples", type=int, default=120)
    given = parser.parse_args()
    for spec in given.models:
        model = bl.load_classifier(spec, device="cpu")
        image = bl.BayLime(model).prepare(example_photo())
        run_lime(model.net, image, CPU, 10)
        theirs = seconds(partial(run_lime, model.net, image, CPU, 1000))
        for precision in ("auto", "float32"):
            explainer = bl.BayLime(model, device="cpu", precision=precision, progress=False)
            ran = explainer.explain(image, n_samples=16).settings.precision
            ours = seconds(partial(explainer.explain, image, n_samples=given.samples))
            print(
                f"{spec}: lime {theirs:.1f} s; {ran} {ours:.2f} s ({theirs / ours:.1f}x)",
                flush=True,
            )
