"""Methods that training/ still calls by their old names. This file goes when it no longer does."""

from typing import Any


class OldMethods:
    def anatomy(self: Any, model: Any) -> Any:
        return self.encoder_parts(model)

    def frame_seconds(self, checkpoint: Any, *given: Any) -> Any:
        return checkpoint.frame_seconds

    def takes_language(self, checkpoint: Any, *given: Any) -> Any:
        return checkpoint.takes_language

    def has_own_style(self, checkpoint: Any, *given: Any) -> Any:
        return checkpoint.has_own_style

    def noise_only_seconds(self, checkpoint: Any, *given: Any) -> Any:
        return checkpoint.family.examples(checkpoint).noise_only_seconds

    def label_language(self, checkpoint: Any, *given: Any) -> Any:
        return checkpoint.family.examples(checkpoint).language(*given)

    def with_languages(self, checkpoint: Any, *given: Any) -> Any:
        return checkpoint.family.examples(checkpoint).with_languages(*given)

    def longest_example(self, checkpoint: Any, *given: Any) -> Any:
        return checkpoint.family.examples(checkpoint).longest(*given)

    def cost(self, checkpoint: Any, *given: Any) -> Any:
        return checkpoint.family.examples(checkpoint).cost(*given)

    def packer(self, checkpoint: Any, *given: Any) -> Any:
        return checkpoint.family.examples(checkpoint).packer(*given)

    def packed_loader(self, checkpoint: Any, *given: Any) -> Any:
        return checkpoint.family.examples(checkpoint).packed_loader(*given)
