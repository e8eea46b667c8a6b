"""The architectures that are refused or cannot run here, and why. All others have to match.

Without this list, the sweep would still pass if a bug made us refuse every launch, or broke the CPU
platform.
"""

from typing import NamedTuple

from tests.architectures.results import COULD_NOT_RUN, FAILED, MATCHED, REFUSED


class Verdict(NamedTuple):
    """An architecture's final outcome, with the reason that the report gives for it."""

    outcome: str
    reason: str


# Maps (outcome, reason) to {architecture: a substring that its error message must contain}.
EXPECTED = {
    (REFUSED, "A diffusion model"): {"DiffusionGemmaForBlockDiffusion": "a diffusion model"},
    (REFUSED, "An encoder-decoder model"): {"WhisperForConditionalGeneration": "encoder-decoder"},
    (REFUSED, "Bidirectional attention over the prompt"): {
        "HrmTextForCausalLM": "attends both ways"
    },
    (COULD_NOT_RUN, "vLLM implements it only with GPU kernels"): {
        "Dots3NoteForCausalLM": "failed to be inspected",
        "ErgoForCausalLM": "needs DeepGEMM",
        "FlintForCausalLM": "'flashinfer'",
        "Glm5NextForConditionalGeneration": "hc_pre_fused_cpu",
        "HYV4VLForConditionalGeneration": "does not support `--runner generate`",
        "MiniMaxM3SparseForConditionalGeneration": "No Unquantized MoE backend",
        "MuseSparkForConditionalGeneration": "'flashinfer'",
        "Qwen4ExpForCausalLM": "QSA CUDA compression",
        "Qwen4ExpForConditionalGeneration": "QSA CUDA compression",
        "Qwen4MoeForConditionalGeneration": "QSA CUDA compression",
    },
    (COULD_NOT_RUN, "vLLM expects settings or weights that transformers does not save"): {
        "CohereAsrForConditionalGeneration": "'transf_decoder'",
        "CohereAsrV2ForConditionalGeneration": "has no processor_config.json",
        "DeepseekV4ForCausalLM": "'hc_head.hc_base'",
        "Ernie4_5_VLMoeForConditionalGeneration": "'embed_dim'",
        "HYV4ForCausalLM": "were not initialized",
        "Inkling2ForConditionalGeneration": "is invalid for input",
        "Inkling2LoopForConditionalGeneration": "with a loop_config",
        "InklingForCausalLM": "'use_embed_norm'",
        "InklingForConditionalGeneration": "'use_embed_norm'",
        "KimiLinearForCausalLM": "block_sparse_moe.down_proj",
        "Molmo2ForConditionalGeneration": "'vit_config'",
        "Nemotron3_5TranscribeForConditionalGeneration": "'preprocessor'",
        "NemotronH_Omni_Reasoning_V3": "'patch_size'",
        "Step3p7ForConditionalGeneration": "'output_dim'",
        "VoxtralForConditionalGeneration": "'downsample_factor'",
    },
    (COULD_NOT_RUN, "It needs torchaudio or timm, which the environment lacks"): {
        "CanaryForConditionalGeneration": "failed to be inspected",
        "Gemma3nForConditionalGeneration": "requires the timm library",
    },
}


def judged(architecture, result):
    """Turn a result into a verdict. A refusal or an obstacle that is not listed is a failure."""
    outcome, message = result["outcome"], result["reason"]
    if outcome in (MATCHED, FAILED):
        return Verdict(outcome, message)
    for (expected, reason), parts in EXPECTED.items():
        if outcome == expected and architecture in parts and parts[architecture] in message:
            return Verdict(outcome, reason)
    return Verdict(FAILED, f"{outcome}, which expected.py does not list: {message}")
