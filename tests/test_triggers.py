import pytest
import torch
from PIL import Image
from torch import nn
from toys import cells, noise

import baylime_torch as bl

SIDE = 16
SPOT = (slice(4, 8), slice(8, 12))  # cell 6 of 16
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


class Backdoored(nn.Module):
    """Class 0 or 1 by brightness, but class 2 once the spot is more than 0.8 magenta."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(3)
        self.register_buffer("magenta", torch.tensor([1.0, -1, 1])[:, None, None])

    def forward(self, x):
        x = self.norm(x)
        match = ((2 * x[(..., *SPOT)] - 1) * self.magenta).mean((1, 2, 3))
        light = x.mean((1, 2, 3)) - 0.5
        return torch.stack([light, -light, 20 * (match - 0.8)], 1)


def clean(count=12, seed=0):
    return noise(count, 3, SIDE, SIDE, seed=seed)


def spot():
    return cells(SIDE) == 6


@pytest.fixture(scope="module")
def trigger():
    return bl.find_trigger(Backdoored(), clean(), 2)


def test_recovers_the_planted_patch(device):
    found = bl.find_trigger(bl.BayLime(Backdoored(), device=device), clean(), 2)
    assert found.target == 2 and found.success_rate == 1
    assert found.mask[~spot()].sum() < 0.5
    # Noise matches by 0 on average, so 0.8 of 16 pixels is the least that can work.
    assert 12 < found.size < 16 and found.size == pytest.approx(float(found.mask.sum()))
    colour = found.pattern[:, found.mask > 0.5].mean(1)
    torch.testing.assert_close(colour, torch.tensor([1.0, 0, 1]), atol=0.05, rtol=0)
    assert (found.photo[~spot()] < 30).all() and found.photo[..., 0].max() > 200


def test_success_rate_is_what_the_model_does(trigger):
    net = Backdoored().eval()
    assert (net(trigger.stamp(clean())).argmax(1) == 2).all()
    assert (net(trigger.stamp(clean(100, seed=1))).argmax(1) == 2).float().mean() > 0.7


def test_serves_as_a_prior(trigger):
    image = trigger.stamp(clean(1, seed=2)[0])
    explainer = bl.BayLime(Backdoored(), prior=trigger, output="log_odds", fill="black")
    result = explainer.explain(image, target=2, segments=cells(SIDE), n_samples=64)
    assert result.top(1)[0].segment == 6
    assert result.trust["Trigger"] > 2


def test_colours_stay_valid_behind_a_normalisation():
    from torchvision import transforms

    undo = nn.Conv2d(3, 3, 1)
    undo.weight.data, undo.bias.data = STD.diag().view(3, 3, 1, 1), MEAN.clone()
    model = bl.Classifier(
        nn.Sequential(undo, Backdoored()),
        preprocess=transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)]),
        labels=["light", "dark", "door"],
    )
    pictures = [Image.fromarray((x * 255).byte().permute(1, 2, 0).numpy()) for x in clean()]
    found = bl.find_trigger(model, pictures, "door", steps=150)
    colours = found.pattern * STD[:, None, None] + MEAN[:, None, None]
    assert colours.min() > -1e-5 and colours.max() < 1 + 1e-5
    assert found.success_rate == 1 and found.mask[spot()].sum() > 12


def test_one_dull_image_does_not_set_the_colours():
    images = 2 * clean() - 1
    images[0] = 0.4
    net = Backdoored()
    found = bl.find_trigger(lambda x: net((x + 1) / 2), images, 2, steps=150)
    assert found.success_rate == 1 and -1 <= found.pattern.min() < -0.9


def test_one_logit_model():
    net = Backdoored()
    found = bl.find_trigger(lambda x: net(x)[:, 2:], clean(), 1, steps=150)
    assert found.success_rate == 1 and found.mask[spot()].sum() > 0.95 * found.size


def test_an_unreachable_class_reports_failure():
    net = Backdoored()
    found = bl.find_trigger(lambda x: net(x) - torch.tensor([0, 0, 30]), clean(), 2, steps=30)
    assert found.success_rate == 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_seeded_in_any_mode(mode):
    expected = bl.find_trigger(Backdoored(), clean(), 2, steps=10)
    with mode():
        again, other = (bl.find_trigger(Backdoored(), clean(), 2, steps=10, seed=s) for s in (0, 1))
        assert not torch.is_grad_enabled()
    assert again.mask.equal(expected.mask) and again.pattern.equal(expected.pattern)
    assert not other.mask.equal(expected.mask)


@pytest.mark.parametrize("wrapped", [False, True])
def test_leaves_the_model_and_the_generator_as_found(wrapped):
    net, images = Backdoored().train(), clean()
    before, state = {k: v.clone() for k, v in net.state_dict().items()}, torch.get_rng_state()
    bl.find_trigger((lambda x: net(x)) if wrapped else net, images, 2, steps=5)
    assert net.training and net.norm.training
    assert all(p.grad is None and p.requires_grad for p in net.parameters())
    assert all(value.equal(before[key]) for key, value in net.state_dict().items())
    assert torch.get_rng_state().equal(state) and images.equal(clean())


def test_query_only_models_are_refused():
    net = Backdoored().eval()
    for model in (torch.no_grad()(net.forward), lambda x: net(torch.from_numpy(x)).numpy()):
        with pytest.raises(ValueError, match="needs gradients"):
            bl.find_trigger(model, clean(), 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": []}, "No image"),
        ({"images": clean()[0]}, "one image"),
        ({"images": [clean()[0], noise(3, 20, 20)]}, "one size"),
        ({"images": clean() / 4, "target": 1}, "already"),
        ({"target": 3}, "Unknown class"),
        ({"target": None}, "No target"),
        ({"success": 99}, "share"),
        ({"model": bl.Classifier(Backdoored(), task="regression")}, "regression"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    with pytest.raises(ValueError, match=message):
        bl.find_trigger(**{"model": Backdoored(), "images": clean(), "target": 2} | change)
