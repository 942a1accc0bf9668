"""Which modules the fast path may replace: those whose exact type is listed here, and that have no hook.

Any other, such as a subclass of yours, may compute anything. It is left alone, with all that is inside it.
"""

from typing import Any

import torch
from torch import nn

from minasr.core import layers, speech2text, wav2vec2, whisper
from minasr.core.types import cause_of
from minasr.models import conformer, frozen, granite, w2v_bert
from minasr.models.lora import LoraLinear
from minasr.models.parakeet import encoder as parakeet
from minasr.models.parakeet import transducer
from minasr.models.surgery import hooks_of, replace_modules
from minasr.models.wav2vec2 import mms, pretraining, wavlm
from minasr.utils import log

ENCODER_LAYERS = (layers.EncoderLayer, wav2vec2.Layer, mms.AdapterLayer, parakeet.Layer, granite.Layer, w2v_bert.Layer)
KNOWN_TYPES = {
    *(nn.Linear, nn.Conv1d, nn.Embedding, nn.LayerNorm, nn.GroupNorm, nn.Dropout, nn.Identity),
    *(nn.GELU, nn.ReLU, nn.SiLU, nn.ModuleList, nn.ModuleDict, nn.Sequential, nn.Conv2d, nn.ParameterDict),
    *(*ENCODER_LAYERS, layers.Attention, layers.DecoderLayer, layers.LayerStack, LoraLinear),
    *(wav2vec2.Wav2Vec2ForCTC, wav2vec2.Wav2Vec2, wav2vec2.FeatureEncoder, wav2vec2.ConvLayer, wav2vec2.Encoder),
    *(wav2vec2.FeatureProjection, wav2vec2.PositionalConv, wav2vec2.WeightNormConv, wav2vec2.FeedForward),
    *(wavlm.WavLMEncoder, wavlm.GatedRelativeAttention, mms.MMSEncoder, mms.Adapter),
    *(pretraining.Wav2Vec2ForPreTraining, pretraining.GumbelQuantizer),
    *(speech2text.Speech2Text, speech2text.Encoder, speech2text.Subsampler, speech2text.Decoder),
    *(whisper.Whisper, whisper.Encoder, whisper.FixedPositions, whisper.Decoder),
    *(conformer.FeedForward, conformer.FrozenBatchNorm, conformer.PointwiseConv, frozen.SplitEncoder),
    *(parakeet.ParakeetForCTC, parakeet.Encoder, parakeet.Subsampling),
    *(parakeet.SelfAttention, parakeet.ConvolutionBlock),
    *(granite.GraniteForCTC, granite.Encoder, granite.BlockAttention, granite.ConvolutionBlock),
    *(transducer.Transducer, transducer.PredictionNetwork, transducer.JointNetwork),
    *(w2v_bert.W2vBertForCTC, w2v_bert.W2vBert, w2v_bert.SelfAttention, w2v_bert.ConvolutionBlock),
    *(w2v_bert.Adapter, w2v_bert.AdapterLayer),
}


def is_known(module: nn.Module) -> bool:
    return type(module) in KNOWN_TYPES and not hooks_of(module) and "forward" not in vars(module)


def is_all_known(module: nn.Module) -> bool:
    return all(map(is_known, module.modules()))


def init_from(new: nn.Module, old: nn.Module) -> None:
    """Called in place of `super().__init__`: `new` shares the submodules and parameters of `old`."""
    nn.Module.__init__(new)
    for name, part in (*old.named_children(), *old.named_parameters(recurse=False)):
        setattr(new, name, part)


class CompiledLayer(nn.Module):
    """The compiler needs a toolchain that many machines lack. Where it fails, the layer runs as it is."""

    def __init__(self, layer: nn.Module, failures: list[str]) -> None:
        """The layers of one model share `failures`, so that after one has failed no other tries."""
        super().__init__()
        self.layer, self.failures = layer, failures
        self.compiled = torch.compile(layer.__call__, dynamic=True)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("layer"), name)

    def forward(self, *inputs: Any) -> Any:
        if not self.failures:
            try:
                return self.compiled(*inputs)
            except Exception as error:
                if not type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
                    raise
                self.failures.append(cause_of(error))
                log.warning("The compiler failed (%s), so the encoder goes on without it.", self.failures[0])
        return self.layer(*inputs)


def compile_layers(model: nn.Module) -> None:
    """Compile the encoder's layers for any batch size and length. They share one graph, which is compiled once."""
    failures: list[str] = []
    replace_modules(model, lambda each: CompiledLayer(each, failures) if type(each) in ENCODER_LAYERS else None)
