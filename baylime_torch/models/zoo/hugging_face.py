"""Hugging Face's classifiers, detectors, segmentation models, embedding models and CLIP."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..classifier import Classifier
from . import recipes
from .checkpoints import Checkpoint
from .shared import Order, channels_of, fetching

_HEADS = ("ImageClassification", "ObjectDetection", "SemanticSegmentation")
_PRETRAINING = ("PreTraining", "MaskedImageModeling")
_CLASS_ROWS = (  # of the heads of most classifiers, detectors and segmentation models
    "classifier.weight",
    "classifier.1.weight",
    "class_labels_classifier.weight",
)


def load(order: Order) -> Classifier:
    """Return the model that its configuration describes, with its own image processor."""
    try:
        import transformers
    except ImportError:
        raise ValueError("hf: models need the 'hf' extra: pip install transformers.") from None
    name, state = order.name, order.state

    def read(auto: Any, file: str) -> Any:
        """Read a file from the folder of the weights, if that has it, and else by name."""
        beside = state.path.parent if state and state.path.with_name(file).is_file() else name
        with fetching(f"hf:{name}"):
            return auto.from_pretrained(str(beside), trust_remote_code=False)

    config = read(transformers.AutoConfig, "config.json")
    processor = read(transformers.AutoImageProcessor, "preprocessor_config.json")
    head = _head(order, config)
    net = _network(order, getattr(transformers, f"AutoModelFor{head}".removesuffix("For")), config)
    if head == "ObjectDetection" and getattr(processor, "pad_size", None):
        processor.pad_size = None  # transformers masks padding out, and scales boxes without it
    if order.recipe or channels_of(net) != 3:
        recipe = recipes.from_processor(processor) | order.recipe
        processor = recipes.transform_of(recipe, channels_of(net))
    if head:
        names = net.config.id2label
        labels = [names.get(index, "N/A") for index in range(max(names) + 1)]
        return Classifier(net, preprocess=processor, labels=labels, returns="logits")
    if hasattr(net, "logit_scale") and order.labels and order.task != "embedding":
        tokenizer = read(transformers.AutoTokenizer, "tokenizer_config.json")
        task = "multilabel" if hasattr(net, "logit_bias") else "multiclass"  # as SigLIP is trained
        if task == "multiclass" and len(order.labels) < 2:
            raise ValueError(f"hf:{name} chooses among prompts. Give at least two labels.")
        prompted = Prompted(net, tokenizer, order.labels)
        return Classifier(prompted, preprocess=processor, task=task, returns="logits")
    if order.labels or order.task not in (None, "embedding"):
        raise ValueError(
            f"hf:{name} has no trained weights for a head, so it gives only an embedding. Leave "
            "out labels and task, or choose a fine-tuned model."
        )
    whole = getattr(net, "pooler", True) is not None and not hasattr(net, "text_model")
    return Classifier(net if whole else Embedder(net), preprocess=processor, task="embedding")


def _head(order: Order, config: Any) -> str:
    """Return which of `_HEADS` the model has, or nothing if it has none."""
    saved = (config.architectures or ["ForImageClassification"])[0]
    head = next((h for h in (*_HEADS, *_PRETRAINING) if f"For{h}" in saved), "")
    if order.task == "embedding":
        return ""
    if head in _HEADS:
        return head
    if not saved.endswith(("Model", "WithProjection")) and head not in _PRETRAINING:
        raise ValueError(
            f"hf:{order.name} is a {saved}. Only classifiers, detectors, semantic segmentation, "
            "embedding models and CLIP load by name. Put it in a Classifier, and give a function "
            "of its outputs as the target."
        )
    return _HEADS[0] if order.state and _class_rows(order.state) else ""


def _class_rows(state: Checkpoint) -> int:
    return next((len(rows) for key in _CLASS_ROWS if (rows := state.find(key)) is not None), 0)


def _network(order: Order, auto: Any, config: Any) -> Any:
    """Load through transformers, which renames the keys of its own older files."""
    options = {"config": config, "output_loading_info": True}
    others: list[str] = []
    with fetching(f"hf:{order.name}"), _quietly() as show_report:
        if state := order.state:
            # DETR's head has one more row, for no object.
            classes = _class_rows(state) - (state.find(_CLASS_ROWS[-1]) is not None)
            if classes > 0 and classes != config.num_labels:
                config.num_labels = classes
            with torch.device("meta"):
                empty = auto.from_config(config)
            own = empty.state_dict()
            weights, _, others = state.unwrapped(own)
            places = (key for key in own.keys() & weights.keys() if "position_embeddings" in key)
            if "size" in order.recipe and any(own[k].shape != weights[k].shape for k in places):
                height, width = order.recipe["size"]
                config.image_size = height if height == width else [height, width]
            net, report = type(empty).from_pretrained(
                None, state_dict=weights, ignore_mismatched_sizes=True, **options
            )
        else:
            net, report = auto.from_pretrained(order.name, trust_remote_code=False, **options)
    missing = sorted(report["missing_keys"])
    if missing and all(key.startswith("pooler.") for key in missing):  # a ViT's, never trained
        net.pooler, missing = None, []
    unused = [k for k in [*others, *report["unexpected_keys"]] if "num_batches_tracked" not in k]
    unused *= order.task != "embedding"
    if state:
        reshaped = [key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]]
        state.check_fit(sorted(reshaped), missing, sorted(unused))
    if missing:
        raise ValueError(
            f"hf:{order.name} has no trained weights for {missing[0]}, so its outputs would be "
            "random. Choose a fine-tuned model."
        )
    if unused:
        show_report()
    return net


@contextlib.contextmanager
def _quietly() -> Iterator[Callable[[], None]]:
    """Hide the bar for loading weights, and hold back the report on them. An error shows it."""
    from transformers.utils import logging as their_logging

    logger, held = logging.getLogger("transformers.modeling_utils"), []

    def passes(record: logging.LogRecord) -> bool:
        is_report = re.search("LOAD REPORT|^Some weights of", record.getMessage())
        held.extend([record] if is_report else [])
        return not is_report

    def show() -> None:
        for record in held:
            logger.callHandlers(record)

    set_hook = getattr(their_logging, "set_tqdm_hook", lambda _: None)  # since transformers 5
    before = set_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    logger.addFilter(passes)
    try:
        yield show
    except Exception:
        show()
        raise
    finally:
        logger.removeFilter(passes)
        set_hook(before)


class Embedder(nn.Module):
    """Returns (N, D) embeddings: those of CLIP's image tower, or a ViT's class token."""

    def __init__(self, net: Any) -> None:
        super().__init__()
        self.net: Any = net
        if hasattr(net, "text_model"):
            net.text_model = None  # every copy of the model would carry it

    def forward(self, batch: Tensor) -> Tensor:
        """Return the embeddings of a batch."""
        if hasattr(self.net, "text_model"):
            return _pooled(self.net.get_image_features(batch))
        return self.net(batch).last_hidden_state[:, 0]


class Prompted(nn.Module):
    """CLIP as a classifier: returns each image's logits for prompts that were encoded once."""

    def __init__(self, net: Any, tokenizer: Any, prompts: Sequence[str]) -> None:
        super().__init__()
        room = net.config.text_config.max_position_embeddings
        tokens = tokenizer(list(prompts), padding="max_length", max_length=room)
        for prompt, row in zip(prompts, tokens["input_ids"], strict=True):
            if len(row) > room:
                raise ValueError(f"The prompt {prompt!r} has over {room} tokens. Shorten it.")
        with torch.no_grad():
            texts = _pooled(net.eval().get_text_features(**tokens.convert_to_tensors("pt")))
        self.texts = nn.Parameter(nn.functional.normalize(texts), requires_grad=False)
        self.images = Embedder(net)

    def forward(self, batch: Tensor) -> Tensor:
        """Return the (N, prompts) logits of a batch."""
        net, images = self.images.net, nn.functional.normalize(self.images(batch))
        return net.logit_scale.exp() * images @ self.texts.T + getattr(net, "logit_bias", 0)


def _pooled(features: Any) -> Tensor:
    return getattr(features, "pooler_output", features)  # transformers 4 returns the tensor
