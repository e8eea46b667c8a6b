"""Lets the oldest releases run LLaVA beside a transformers that is newer than they are."""

import wrapt


def _restore_names(module):
    """vLLM imports these on its way to LLaVA, which does not use them."""
    for name in ("PixtralRotaryEmbedding", "position_ids_in_meshgrid"):
        vars(module).setdefault(name, None)


def _accept_text_alone(module):
    """vLLM processes a prompt's text apart from its images."""
    module.LlavaProcessor.validate_inputs = lambda *args, **kwargs: None


def install():
    wrapt.register_post_import_hook(_restore_names, "transformers.models.pixtral.modeling_pixtral")
    wrapt.register_post_import_hook(
        _accept_text_alone, "transformers.models.llava.processing_llava"
    )
