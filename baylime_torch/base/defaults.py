"""Defaults and choices that the command line needs before torch is imported."""

MODEL = "timm:resnet50.tv_in1k"
SAMPLES = 512
SAMPLES_WITH_CELLS = 256  # where a network's cells are read
SAMPLES_CAP = 4096  # where sampling until a rule is met gives up
SEGMENTS = 60
KERNEL_WIDTH = 0.25
FILL = "haze"

FILLS = ("haze", "gray", "blur", "mean", "black")
OUTPUTS = ("probability", "log_odds")
ESTIMATORS = ("auto", "proxy", "linear")
PRIORS = ("auto", "gradcam", "integrated_gradients")
PRECISIONS = ("auto", "float32", "float16", "bfloat16")
TASKS = (
    "multiclass",
    "binary",
    "multilabel",
    "regression",
    "detection",
    "segmentation",
    "embedding",
)
RETURNS = ("auto", "logits", "probabilities")
