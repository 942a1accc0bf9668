"""Which modules the fast path may touch: those whose exact type is listed here, and that nobody has hooked.

Any other, such as a subclass of yours, may compute anything. It is left alone, with all that is inside it.
"""

from torch import nn

from minasr.core import layers, speech2text, wav2vec2, whisper
from minasr.families.lora import LoraLinear
from minasr.families.surgery import hooks_of
from minasr.families.wav2vec2 import mms, pretraining, wavlm

ENCODER_LAYERS = (layers.EncoderLayer, wav2vec2.Layer, mms.AdapterLayer)
KNOWN_TYPES = {
    *(nn.Linear, nn.Conv1d, nn.Embedding, nn.LayerNorm, nn.GroupNorm, nn.Dropout, nn.Identity),
    *(nn.GELU, nn.ReLU, nn.SiLU, nn.ModuleList, nn.ModuleDict),
    *(*ENCODER_LAYERS, layers.Attention, layers.DecoderLayer, layers.LayerStack, LoraLinear),
    *(wav2vec2.Wav2Vec2ForCTC, wav2vec2.Wav2Vec2, wav2vec2.FeatureEncoder, wav2vec2.ConvLayer, wav2vec2.Encoder),
    *(wav2vec2.FeatureProjection, wav2vec2.PositionalConv, wav2vec2.WeightNormConv, wav2vec2.FeedForward),
    *(wavlm.WavLMEncoder, wavlm.GatedRelativeAttention, mms.MMSEncoder, mms.Adapter),
    *(pretraining.Wav2Vec2ForPreTraining, pretraining.GumbelQuantizer),
    *(speech2text.Speech2Text, speech2text.Encoder, speech2text.Subsampler, speech2text.Decoder),
    *(whisper.Whisper, whisper.Encoder, whisper.FixedPositions, whisper.Decoder),
}


def is_known(module: nn.Module) -> bool:
    return type(module) in KNOWN_TYPES and not hooks_of(module) and "forward" not in vars(module)


def is_all_known(module: nn.Module) -> bool:
    return all(map(is_known, module.modules()))


def take_parts(new: nn.Module, old: nn.Module) -> None:
    """Initialise a subclass's instance with the submodules and parameters of the instance that it replaces."""
    nn.Module.__init__(new)
    for name, part in (*old.named_children(), *old.named_parameters(recurse=False)):
        setattr(new, name, part)


def compile_layers(model: nn.Module) -> None:
    """Compile one encoder layer for any batch and length. The others share its graph, so it is soon done."""
    for module in model.modules():
        if type(module) in ENCODER_LAYERS:
            module.compile(dynamic=True)
