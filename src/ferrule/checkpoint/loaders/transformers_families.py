"""What transformers does to the weights of some families as it loads them.

The names are model types, at any depth of a config. The facts are from its `conversion_mapping.py`
and its models' buffers, and `tests/checkpoint/sweep` finds what a new version adds.
"""

from __future__ import annotations

import re


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: It splits some `.weight` in several, and raises an error when a quantizer adds scales to that
#: step. So it does even where the checkpoint has no such weight.
UNLOADABLE = _names("""
    dinov2 dinov2_with_registers ernie4_5_vl_moe gradium_phonon_tts hrm_text inkling_mm_model
    molmo2_text molmo3_text nemo_speechlm qianfan_ocr sapiens2 tipsv2_vision_model
    unlimited_ocr_vision_encoder
""")

#: It joins or reshapes some `.weight` other than an expert's, and decodes that as an expert too.
RESHAPED = _names("""
    bailing_hybrid glm5_next glm5_next_text inkling2 inkling2_loop inkling2_loop_text inkling2_text
    kimi_linear minimax_m3_vl olmo_hybrid ovis2_5 qwen4_exp_text qwen4_moe_text step3p7
""")

#: The linear layers that it splits or joins before it has applied their scales.
RECUT = {
    "gte": re.compile(r".*\.(qkv_proj|up_gate_proj)"),
    "jina_embeddings_v3": re.compile(r".*\.Wqkv"),
    "kimi_k25": re.compile(r".*\.wqkv"),
    "lara_mini": re.compile(r".*\.linear_attn\.in_proj"),
    "minimax_m3_vl": re.compile(r".*\.(gate|up)_proj"),
    "mistral_large4": re.compile(r"vision_encoder\..*\.w[qk]"),
    "nomic_bert": re.compile(r".*\.Wqkv"),
    "param2moe": re.compile(r".*\.query_key_value"),
    "radio": re.compile(r".*\.attn\.qkv"),
    "sarvam_moe": re.compile(r".*\.query_key_value"),
}

#: They have a buffer whose name ends in `weight`, as a frozen batch norm does. `dequantize` takes
#: it for a parameter, and fails.
WEIGHT_BUFFERS = _names("""
    conditional_detr d_fine dab-detr deformable_detr deimv2 detr eomt eomt_dinov3 grounding-dino
    mask2former maskformer mm-grounding-dino oneformer pp_doclayout_v2
    pp_doclayout_v3 pp_doclayout_v4 rt_detr rt_detr_v2 table-transformer videomt
""")

#: Their initializers read each layer's `weight` even when it is loaded. So do those above. The
#: list may be incomplete: without `dequantize`, another family's FP4 layers may fail unwarned.
INITIALIZED_BY_NAME = _names("longt5 mt5 switch_transformers t5 umt5")

#: Some linear layers have one name on disk and another in the model.
RENAMED = _names("""
    altclip aria audio-spectrogram-transformer audioflamingo3 axk2 aya_vision bailing_hybrid beit
    clip_vision_model cohere_asr cohere_asr_v2 colqwen2 conditional_detr cosmos3_edge cosmos3_omni
    d_fine deepseek_ocr2 deepseek_v4 deformable_detr deit detr dinov3_convnext dinov3_vit dory
    dots3_note emu3 ergo exaone flint fuyu gemma3 glm5_next glm5_next_text glmasr got_ocr2
    granite_speech granite_speech_plus gte hunyuan_vl hy_v3 hy_v4 hy_v4_vl hyperclovax_vision_v2
    ijepa inkling2 inkling2_loop_text inkling2_text internvl jev jina_embeddings_v3 kimi_k25
    kimi_linear laguna lfm3 lfm3_vl_vision liquid_codec llava llava_next llava_next_video
    llava_onevision llava_onevision1_5 lw_detr maskformer mimi minicpm5_moe minimax_m3_vl mistral3
    mistral_large4 mistral_large4_text mllama musicflamingo nemotron_h nemotron_h_omni nomic_bert
    ovis2_5 paddleocr_vl paligemma param2moe pi0 pi05 pixio pp_chart2table pp_doclayout_v2
    pp_doclayout_v3 pp_doclayout_v4 qwen2_5_omni_thinker qwen2_5_vl qwen2_audio qwen2_vl
    qwen3_omni_moe_thinker radio rf_detr rt_detr rt_detr_v2 sam3_tracker sam3_tracker_video
    sarvam_moe segformer shieldgemma2 siglip2_vision_model siglip_vision_model step3p7 swin
    t5gemma2_encoder timesfm2_5 timm_wrapper tipsv2_text_model ultrabert ultravbert vibevoice_asr
    video_llava vipllava vit vit_mae vit_msn vivit voxtral voxtral_realtime
""")

#: They touch a weight only by calling its module, under the name that it has on disk.
PLAIN = _names("llama mistral qwen2 qwen3")
