"""What replacing modules by faster ones needs. Only those whose exact type is known are ever replaced."""

from torch import Tensor, nn

from minasr.models.transformer import Attention, EncoderLayer
from minasr.models.wav2vec2 import Layer


def is_known(module: nn.Module) -> bool:
    """Whether its class is torch's or minasr's own. A subclass from elsewhere may compute anything."""
    return type(module).__module__.startswith(("torch.nn.modules.", "minasr."))


def is_all_known(module: nn.Module) -> bool:
    return all(map(is_known, module.modules()))


def take_parts(new: nn.Module, old: nn.Module) -> None:
    """Initialise a subclass's instance with the submodules and parameters of the instance that it replaces."""
    nn.Module.__init__(new)
    for name, part in (*old.named_children(), *old.named_parameters(recurse=False)):
        setattr(new, name, part)


def shorten_calls(layer: nn.Module) -> None:
    """For inference: spare a layer `nn.Module`'s look-up of its parts, and the hooks around each call.

    A decoder's step on one row is a hundred small calls, and that bookkeeping is a fifth of its time. Afterwards
    `layer.fc1` is that part's `forward`, and a hook on the part is not called.
    """
    for module in layer.modules():
        # What is in an object's own dictionary is found before `nn.Module.__getattr__` is asked.
        vars(module).update(module.named_parameters(recurse=False))
        for name, part in module.named_children():
            if isinstance(part, nn.Dropout | nn.Identity):
                vars(module)[name] = _unchanged
            else:
                vars(module)[name] = part if isinstance(part, Attention) else part.forward


def _unchanged(x: Tensor) -> Tensor:
    return x


def compile_layers(model: nn.Module) -> None:
    """Compile one encoder layer for any batch and length. The others share its graph, so it is soon done."""
    for module in model.modules():
        if isinstance(module, Layer) or type(module) is EncoderLayer:
            module.compile(dynamic=True)
