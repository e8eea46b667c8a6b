"""Lets the oldest vLLM releases run LLaVA with a transformers that is newer than they are."""

import wrapt


def _restore_names(module):
    """Define two removed names. vLLM imports them along with LLaVA, which does not use them."""
    for name in ("PixtralRotaryEmbedding", "position_ids_in_meshgrid"):
        vars(module).setdefault(name, None)


def _accept_text_alone(module):
    """Skip a check that text comes with its images, since vLLM processes the two separately."""
    module.LlavaProcessor.validate_inputs = lambda *args, **kwargs: None


def install():
    wrapt.register_post_import_hook(_restore_names, "transformers.models.pixtral.modeling_pixtral")
    wrapt.register_post_import_hook(
        _accept_text_alone, "transformers.models.llava.processing_llava"
    )
