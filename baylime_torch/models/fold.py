"""Folding BatchNorm into the convolution before it, where that changes nothing."""

import sys
from collections import Counter

from torch import fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from .state import CONVOLUTIONS, hooks_of, private_copy

_NORMS = (nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def fold_batch_norms(net: nn.Module) -> None:
    """Fold, in place, each BatchNorm that is the only reader of a convolution.

    The data flow is read from a symbolic trace. Where a module cannot be traced, its children
    are tried one by one. The network keeps its own `forward`.
    """
    if not _has_norm(net):
        return
    places = Counter(module for _, module in net.named_modules(remove_duplicate=False))
    # Tracing runs user code on proxies, which it may store: trace a copy to throw away.
    for conv_name, norm_name in _pairs(private_copy(net, share_tensors=True), ""):
        conv, norm = net.get_submodule(conv_name), net.get_submodule(norm_name)
        rest = _after_norm(norm)
        if (
            rest is not None
            and type(conv) in CONVOLUTIONS
            and places[conv] == places[norm] == 1
            and not hooks_of(conv) + hooks_of(norm)
            and "forward" not in vars(conv) | vars(norm)
            and norm.running_mean is not None
        ):
            conv.weight, conv.bias = fuse_conv_bn_weights(
                *(conv.weight, conv.bias, norm.running_mean, norm.running_var),  # type: ignore[arg-type]
                *(norm.eps, norm.weight, norm.bias),  # type: ignore[arg-type]
            )
            net.set_submodule(norm_name, rest.eval())


def _has_norm(module: nn.Module) -> bool:
    return any(isinstance(child, _NORMS) for child in module.modules())


def _after_norm(norm: nn.Module) -> nn.Module | None:
    """Return what a module does besides normalising, or None if that is not known."""
    if type(norm) in _NORMS:
        return nn.Identity()
    timm_layers = sys.modules.get("timm.layers")
    if timm_layers and type(norm) is timm_layers.BatchNormAct2d:
        return nn.Sequential(norm.get_submodule("drop"), norm.get_submodule("act"))
    return None


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        # A hook may read or change what passes, and must not be called with a proxy.
        plain = isinstance(m, _NORMS + CONVOLUTIONS)
        return plain or bool(hooks_of(m)) or not _has_norm(m)


def _pairs(module: nn.Module, prefix: str) -> list[tuple[str, str]]:
    """Return the names of each (module, BatchNorm) where one feeds the other and nothing else."""
    if isinstance(module, _NORMS) or not _has_norm(module):
        return []
    try:
        nodes = list(_Tracer(autowrap_modules=()).trace(module).nodes)  # type: ignore[arg-type]
    except Exception:  # control flow on values, or anything else that a proxy cannot do
        children = module.named_children()
        return [pair for name, child in children for pair in _pairs(child, f"{prefix}{name}.")]
    uses = Counter(node.target for node in nodes if node.op == "call_module")
    uses.update(node.target.rpartition(".")[0] for node in nodes if node.op == "get_attr")
    pairs = []
    for node in nodes:
        if node.op != "call_module" or uses[node.target] > 1:
            continue
        called = module.get_submodule(node.target)
        source = node.args[0] if len(node.args) == 1 else None
        if not isinstance(called, _NORMS):
            pairs += _pairs(called, f"{prefix}{node.target}.")
        elif (
            isinstance(source, fx.Node)
            and source.op == "call_module"
            and len(source.users) == uses[source.target] == 1
        ):
            pairs.append((f"{prefix}{source.target}", f"{prefix}{node.target}"))
    return pairs
