"""`--train-layers`: an encoder in two parts, of which the lower is frozen, so that its activations can be cached.

Shapes: B batch, T frames, D model width.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from minasr.core.layers import LayerStack
from minasr.core.masking import SpecAugmentConfig, spec_augment
from minasr.core.types import UserError
from minasr.models.checkpoint import Checkpoint
from minasr.models.surgery import copy_sharing_weights

TIME_SHARE, SPAN_SECONDS = 0.4, 0.1  # the share of the frames that masks cover at most, and the length of one
CHANNEL_SHARE, SPAN_CHANNELS = 0.5, 64  # the same for the channels


class EncoderParts(NamedTuple):
    """Where a model keeps the parts of its encoder, by their dotted names."""

    encoder: str  # takes (input, lengths, states) to (B, T, D) and lengths. The other names start from it.
    layer_inputs: Callable[[Tensor, Tensor], tuple]  # from x and lengths, what each layer takes besides x
    final_norm: str | None = None  # follows the layers, and takes x
    adapter: str | None = None  # follows that, and takes x and lengths
    fewest_lower_layers: int = 1  # it is not split below this many layers


def encoder_stack(model: nn.Module) -> tuple[str, LayerStack]:
    """The encoder's layers and their name. They are the model's first `LayerStack`."""
    for name, module in model.named_modules():
        if isinstance(module, LayerStack):
            return name, module
    raise UserError("--train-layers needs a model whose layers are in a LayerStack. Leave it out.")


def freeze_below(checkpoint: Checkpoint, trained_layers: int) -> None:
    """Freeze all that comes before the encoder's top layers. Modules are registered in the order that they run."""
    model, parts = checkpoint.model, checkpoint.family.encoder_parts(checkpoint.model)
    name, stack = encoder_stack(model)
    if trained_layers > len(stack):
        raise UserError(f"--train-layers is {trained_layers}, and the encoder has only {len(stack)} layers.")
    for module_name, module in model.named_modules():
        if module_name == name:
            break
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)
    for layer in list(stack)[: len(stack) - trained_layers]:
        layer.requires_grad_(False)
    if parts and parts.final_norm:  # which follows the layers, wherever it is registered
        model.get_submodule(f"{parts.encoder}.{parts.final_norm}").requires_grad_(trained_layers > 0)


class SplitEncoder(nn.Module):
    """The same encoder. Its lower part has no dropout and no LayerDrop, so a clip always gives it the same output."""

    def __init__(self, encoder: nn.Module, parts: EncoderParts, trained_layers: int) -> None:
        """`encoder` is changed in place: it loses its upper layers, and becomes the lower part."""
        super().__init__()
        name, stack = encoder_stack(encoder)
        frozen = len(stack) - trained_layers
        self.lower, self.layer_inputs = encoder, parts.layer_inputs
        self.masks: SpecAugmentConfig | None = None  # for the lower part's output, in training
        self.layers = LayerStack(list(stack)[frozen:], stack.layerdrop)
        self.layers.checkpointing = stack.checkpointing
        self.final_norm = _swap_out(encoder, parts.final_norm, nn.Identity()) or nn.Identity()
        self.adapter = _swap_out(encoder, parts.adapter, None)
        encoder.set_submodule(name, LayerStack(list(stack)[:frozen], layerdrop=0.0))
        for module in encoder.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0

    def forward(self, x: Tensor, lengths: Tensor, states: list[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        x, lengths = self.lower(x, lengths, states)
        if self.masks and self.training:
            frames = torch.full((len(x),), x.shape[1])  # with the padding, since not all `lengths` count frames
            x = spec_augment(x, frames, self.masks)
        upper_states: list[Tensor] | None = None if states is None else []
        x = self.final_norm(self.layers(x, *self.layer_inputs(x, lengths), states=upper_states))
        if states is not None:
            states += upper_states or []
        return self.adapter(x, lengths) if self.adapter else x, lengths


def _swap_out(encoder: nn.Module, name: str | None, replacement: nn.Module | None) -> nn.Module | None:
    """Take the submodule of this name out of the encoder, and return it."""
    if name is None:
        return None
    part, (owner, _, attribute) = encoder.get_submodule(name), name.rpartition(".")
    setattr(encoder.get_submodule(owner), attribute, replacement)
    return part


def split(checkpoint: Checkpoint, trained_layers: int) -> tuple[Any, SplitEncoder | None]:
    """A copy of the model that shares its weights, and its encoder if that could be split."""
    model = copy_sharing_weights(checkpoint.model)
    parts = checkpoint.family.encoder_parts(model)
    if parts is None or len(encoder_stack(model)[1]) - trained_layers < parts.fewest_lower_layers:
        return model, None
    encoder = SplitEncoder(model.get_submodule(parts.encoder), parts, trained_layers)
    model.set_submodule(parts.encoder, encoder.train(model.training))
    return model, encoder


def mask_frozen_output(model: nn.Module, frame_seconds: float) -> None:
    """SpecAugment between the two parts of a split model, so that the lower part's output can still be cached."""
    for encoder in model.modules():
        if isinstance(encoder, SplitEncoder):
            encoder.masks = SpecAugmentConfig(
                mask_time_prob=TIME_SHARE,
                mask_time_length=max(round(SPAN_SECONDS / frame_seconds), 1),
                mask_time_min_masks=0,
                mask_feature_prob=CHANNEL_SHARE,
                mask_feature_length=SPAN_CHANNELS,
            )
