import html
import re

import numpy as np
import pytest
import torch
import toys
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import baylime_torch as bl

WORDS = "the plot was not good but its cast felt truly great".split()  # noqa: SIM905


def lengths(texts):
    return [float(len(text)) for text in texts]


def log_odds(z):
    return 1.5 * z[:, 4] * (1 - 2 * z[:, 3]) + z[:, 10] * (1 + z[:, 9]) - 0.3 * z[:, 1] - 0.5


def sentiment(texts):
    shown = torch.tensor([[word in text.split() for word in WORDS] for text in texts]).double()
    positive = log_odds(shown).sigmoid()
    return torch.stack([1 - positive, positive], 1)


def test_all_masks_give_the_weights_of_the_definition():
    ex = bl.explain_text(sentiment, " ".join(WORDS), 10_000, target=1)
    exact = toys.exact_weights(lambda z: log_odds(z).sigmoid(), len(WORDS))
    assert ex.n_samples == 2 ** len(WORDS)
    torch.testing.assert_close(ex.weights, exact, atol=2e-3, rtol=0)


def test_intervals_cover_the_weights_of_the_definition():
    exact = toys.exact_weights(lambda z: log_odds(z).sigmoid(), len(WORDS))
    fits = [bl.explain_text(sentiment, " ".join(WORDS), 64, target=1, seed=s) for s in range(20)]
    inside = torch.stack([(ex.weights - exact).abs() <= 1.96 * ex.std for ex in fits])
    assert inside.double().mean() >= 0.88
    assert all(ex.top(1)[0].certain for ex in fits)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Don't stop,now!\r\n(It’s $1,000.50.)", ["Don't", "stop", "now", "It’s", "1,000.50"]),
        ("nai\u0308ve Straße очень", ["nai\u0308ve", "Straße", "очень"]),
        ("यह फ़िल्म अच्छी।", ["यह", "फ़िल्म", "अच्छी"]),
        ("فيلم جَيِّد، می\u200cخواهم", ["فيلم", "جَيِّد", "می\u200cخواهم"]),
        ("我爱iPhone。좋은 영화", ["我", "爱", "iPhone", "좋은", "영화"]),
        ("ok👍🏽👩\u200d🔬 🇯🇵❤️", ["ok", "👍🏽", "👩\u200d🔬", "🇯🇵", "❤️"]),
        ("\ufeffword", ["word"]),
    ],
)
def test_words_are_found_whole_and_dropped_exactly(text, words):
    ex = bl.explain_text(lengths, text)
    assert list(ex.names) == words
    assert ex.weights.tolist() == pytest.approx([len(word) for word in words], abs=0.02)


def test_the_model_sees_punctuation_and_line_breaks_as_written():
    seen = []
    bl.explain_text(lambda t: seen.extend(t) or lengths(t), " a,\r\nb! ", replacement="_")
    assert set(seen) == {" a,\r\nb! ", " _,\r\nb! ", " a,\r\n_! ", " _,\r\n_! "}


def test_repeated_words_have_their_own_weights_unless_merged():
    def opens_well(texts):
        return [float(text.startswith("Good")) for text in texts]

    text = "Good, not good goodness"
    apart = bl.explain_text(opens_well, text)
    assert apart.weights.tolist() == pytest.approx([1, 0, 0, 0], abs=0.01)
    merged = bl.explain_text(lengths, text, merge_repeats=True)
    assert merged.names == ("Good", "not", "goodness")
    assert merged.weights.tolist() == pytest.approx([8, 3, 8], abs=0.02)
    assert "so [2]" in repr(bl.explain_text(lengths, "so very so"))


def test_a_custom_split_gives_the_features():
    ex = bl.explain_text(lengths, "one two\n\nthree", split=str.splitlines)
    assert ex.names == ("one two", "three")


@pytest.mark.parametrize("method", ["predict_proba", "predict", "decision_function"])
def test_a_pipeline_is_explained_through_any_method(method):
    texts = ["good film", "bad film", "a good day", "a bad day", "a day", "film"]
    model = make_pipeline(CountVectorizer(), LogisticRegression(C=100))
    model.fit(texts, ["pos", "neg", "pos", "neg", "neg", "neg"])
    ex = bl.explain_text(getattr(model, method), "What a good film!")
    (top,) = ex.top(1)
    assert (ex.label, ex.names[top.segment], top.low > 0) == ("pos", "good", True)


def test_a_prior_with_a_precision_holds_the_weights():
    ex = bl.explain_text(lengths, "a b c", prior=bl.Prior([3.0, 2, 1], 1e9))
    assert ex.weights.tolist() == pytest.approx([3, 2, 1], abs=1e-3)


def test_text_stays_text_in_html(tmp_path):
    text = '<b onclick="x">bold</b> &amp; {{ 1 }}\n  $a$ é</div>'
    ex = bl.explain_text(lengths, text, 64, split=str.split, labels=["<img src=x>"])
    page = ex.highlight(tmp_path / "words.html")
    assert set(re.findall(r"<(\w+)", page)) == {"div", "strong", "bdi", "span"}
    words = re.search(r'class="words"[^>]*>(.*?)</div>', page, re.S)[1]
    assert html.unescape(re.sub("<[^>]*>", "", words)) == text
    assert words in (tmp_path / "words.html").read_text("utf-8")


def test_highlights_follow_the_sign_of_the_weight():
    ex = bl.explain_text(lambda ts: [("up" in t) - ("down" in t) + 0.0 for t in ts], "down so up")
    colours = re.findall(r"background-color:#(\w+)", ex._repr_html_())
    down, so, up = (bytes.fromhex(colour) for colour in colours)
    assert down[2] > down[0] and up[0] > up[2] and min(so) > 250
    assert ex.plot().axes[0].get_yticklabels()[2].get_text() == "so"


def test_a_constant_model_gives_zero_weights():
    ex = bl.explain_text(lambda texts: np.tile([0.2, 0.8], (len(texts), 1)), "no matter")
    assert not ex.weights.any() and "undefined" in ex.highlight()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"text": " ...\n"}, "0 words"),
        ({"text": "a " * 5000}, "5,000 words"),
        ({"text": "a" * 1_000_001}, "number of characters"),
        ({"text": ["a", "b"]}, "one string"),
        ({"split": lambda text: text.upper().split()}, "as written"),
        ({"predict": lambda texts: [{"label": "a", "score": 1} for _ in texts]}, "for each input"),
        ({"predict": lambda texts: ["yes"] * len(texts), "target": "yess"}, "Unknown class"),
    ],
)
def test_bad_input_names_its_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        bl.explain_text(**{"predict": lengths, "text": "a b"} | arguments)
