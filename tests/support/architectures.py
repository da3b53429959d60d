"""Tiny models from transformers and diffusers, with random weights. Their activations outweigh their parameters."""

import dataclasses
import inspect
from functools import partial

import torch

BATCH, LENGTH, WIDTH, WORDS, SIDE = 4, 32, 32, 96, 32

# A configuration takes those of these sizes that it has a name for.
_SIZES = {
    1: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers depth n_group"
    " topk_group n_groups mamba_n_groups num_encoder_layers n_shared_experts",
    2: "num_key_value_heads num_experts_per_tok linear_num_key_heads num_conv_pos_embedding_groups",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads attention_heads"
    " num_local_experts num_experts n_routed_experts linear_num_value_heads rotary_dim state_size mamba_d_state",
    8: "head_dim d_kv d_head qk_rope_head_dim qk_nope_head_dim v_head_dim linear_key_head_dim linear_value_head_dim"
    " num_conv_pos_embeddings",
    16: "sliding_window kv_lora_rank q_lora_rank chunk_size mamba_chunk_size num_mel_bins",
    WIDTH: "hidden_size d_model n_embd dim embedding_size embed_dim emb_dim projection_dim word_embed_proj_dim"
    " pooler_hidden_size output_hidden_size",
    2 * WIDTH: "intermediate_size ffn_dim d_ff dff n_inner d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim"
    " moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size ffn_hidden_size"
    " max_position_embeddings n_positions max_seq_len",
    WORDS: "vocab_size",
    0: "first_k_dense_replace",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()} | {
    "image_size": SIDE, "patch_size": 4, "use_cache": False,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1,
}  # fmt: skip


def _sizes(kind, given):
    """A size that is a list has one entry for each stage, and has to be given."""
    fields = {field.name: field.default for field in dataclasses.fields(kind)}
    sizes = {
        name: size for name, size in _SMALL.items() if name in fields and not isinstance(fields[name], list | tuple)
    }
    parts = {
        name: _sizes(part, given.get(name, {}))
        for name, part in kind.sub_configs.items()
        if dataclasses.is_dataclass(part)
    }
    return sizes | given | parts


def _words(length=LENGTH):
    return torch.randint(3, WORDS - 1, (BATCH, length))


def _inputs(model):
    """Words are padded in one row, so that there is a mask."""
    taken, mask = inspect.signature(model.forward).parameters, torch.ones(BATCH, LENGTH, dtype=torch.int64)
    mask[0, -5:] = 0
    inputs = {
        "input_ids": (words := _words()),
        "labels": words,
        "decoder_input_ids": _words(),
        "pixel_values": torch.randn(BATCH, 3, SIDE, SIDE),
        "input_values": torch.randn(BATCH, 640),
    } | ({"attention_mask": mask} if "input_ids" in taken else {})
    return {name: x for name, x in inputs.items() if name in taken}


def _transformer(name, head="AutoModel", inputs=dict, **given):
    """`inputs` gives those that differ from the usual ones, with None for one to leave out."""
    import transformers

    kind = transformers.CONFIG_MAPPING[name]
    config, model = kind(**_sizes(kind, given)), getattr(transformers, head)
    model = model.from_config(config) if head.startswith("Auto") else model(config)
    return model, {name: x for name, x in (_inputs(model) | inputs()).items() if x is not None}


def _diffuser(name, inputs, **given):
    import diffusers

    return getattr(diffusers, name)(**given), inputs()


def _random(**shapes):
    """Normal numbers for a tuple, steps of diffusion or classes for `int`, and anything else as it is."""

    def made(shape):
        if shape is int:
            return torch.randint(1, 10, (BATCH,))
        return torch.randn(BATCH, *shape) if isinstance(shape, tuple) else shape

    return lambda: {name: made(shape) for name, shape in shapes.items()}


def _with_picture(tokens):
    def inputs():
        words = _words()
        words[:, 1 : 1 + tokens] = WORDS - 1
        return {"input_ids": words}

    return inputs


ARCHITECTURES = {}


def _add(names, build=_transformer, **given):
    ARCHITECTURES.update({name: partial(build, name, **given) for name in names.split()})


_decoder = partial(_add, head="AutoModelForCausalLM")

# Decoders
_decoder(
    "apertus arcee biogpt bitnet bloom codegen cohere ctrl diffllama falcon gemma gemma2 gemma3_text glm4 gpt2"
    " gpt_bigcode gpt_neox gptj granite helium llama mistral mpt nanochat nemotron olmo olmo2 opt persimmon phi phi3"
    " qwen3 stablelm starcoder2"
)
_decoder("gpt_neo", attention_types=[[["local"], 1]], window_size=8)

# Mixtures of experts
_decoder("gpt_oss granitemoe mixtral olmoe phimoe qwen2_moe qwen3_moe glm4_moe")
_decoder("deepseek_v3", num_key_value_heads=4)
_add("switch_transformers", num_sparse_encoder_layers=1, num_sparse_decoder_layers=1)

# State spaces, recurrences and their hybrids
_SHORT = {"inputs": lambda: {"input_ids": (words := _words(4)), "labels": words, "attention_mask": None}}
_decoder("mamba falcon_mamba", **_SHORT)
_decoder("jamba", **_SHORT, num_hidden_layers=2, attn_layer_period=2, attn_layer_offset=1, use_mamba_kernels=False)
_decoder("rwkv", **_SHORT, num_hidden_layers=2)
_decoder("recurrent_gemma", **_SHORT, block_types=["recurrent"])
_decoder("mamba2", num_heads=8)
_decoder("falcon_h1", mamba_d_ssm=WIDTH, mamba_n_heads=4)
_decoder("lfm2", num_hidden_layers=2, full_attn_idxs=[1])

# Encoders
_add(
    "albert bert convbert deberta deberta-v2 distilbert electra fnet layoutlm megatron-bert modernbert mpnet"
    " nystromformer roberta roformer squeezebert xlm xlnet"
)
_add("mobilebert", intra_bottleneck_size=16, num_feedforward_networks=2)

# Sequence to sequence
_add("bart m2m_100 marian mt5 pegasus t5 t5gemma")

# Vision
_STAGES = {"depths": [1, 1], "hidden_sizes": [16, 32]}
_add("beit deit dinov2 dinov3_vit ijepa siglip_vision_model vit vit_mae")
_add("convnext convnextv2", **_STAGES, num_stages=2, drop_path_rate=0.2)
_add("resnet", **_STAGES)
_add("regnet", **_STAGES, groups_width=8)
_add("bit", **_STAGES, num_groups=2)
_add("focalnet", **_STAGES, embed_dim=16, focal_levels=[2, 2], focal_windows=[3, 3])
_add("swin swinv2", depths=[2], num_heads=[2], window_size=4)
_add("poolformer", **_STAGES, num_encoder_blocks=2)
_add("segformer", **_STAGES, num_encoder_blocks=2, num_attention_heads=[1, 2], sr_ratios=[2, 1])
_add("swiftformer", depths=[1, 1], embed_dims=[16, 32], downsamples=[True, True])
_add("mobilenet_v1 mobilenet_v2", depth_multiplier=0.25, inputs=_random(pixel_values=(3, 96, 96)))
_add(
    "efficientnet", width_coefficient=1.0, depth_coefficient=1.0, in_channels=[32, 16], out_channels=[16, 16],
    kernel_sizes=[3, 5], strides=[1, 2], num_block_repeats=[1, 2], expand_ratios=[1, 4], hidden_dim=1280,
)  # fmt: skip
_add("videomae timesformer", num_frames=2, inputs=_random(pixel_values=(2, 3, SIDE, SIDE)))

# Audio
_WAVES = {"conv_dim": [16, 16], "conv_stride": [5, 2], "conv_kernel": [10, 3], "mask_time_prob": 0.0, "layerdrop": 0.0}
_add("data2vec-audio hubert sew wav2vec2 wav2vec2-conformer wavlm", **_WAVES)
_add("whisper", max_source_positions=LENGTH, inputs=_random(input_features=(16, 2 * LENGTH)))
_add("speech_to_text", conv_channels=WIDTH, inputs=_random(input_features=(4 * LENGTH, 80)))
_add("audio-spectrogram-transformer", max_length=160, inputs=_random(input_values=(160, 16)))
_add(
    "dac", encoder_hidden_size=4, decoder_hidden_size=8, downsampling_ratios=[2], n_codebooks=1, codebook_size=16,
    inputs=_random(input_values=(1, 256)),
)  # fmt: skip
_add(
    "speecht5_hifigan", head="SpeechT5HifiGan", upsample_initial_channel=32, upsample_rates=[4],
    upsample_kernel_sizes=[8], resblock_kernel_sizes=[3, 5], resblock_dilation_sizes=[[1], [3]],
    inputs=_random(spectrogram=(LENGTH, 80)),
)  # fmt: skip

# Several modalities
_add("clip siglip git")
_add("blip", text_config={"encoder_hidden_size": WIDTH})
_add(
    "llava", image_token_index=WORDS - 1, inputs=_with_picture(16), vision_feature_layer=-1,
    text_config=_SMALL | {"model_type": "llama"},
    vision_config=_SMALL | {"model_type": "clip_vision_model", "patch_size": 8},
)  # fmt: skip
_add(
    "gemma3", image_token_index=WORDS - 1, mm_tokens_per_image=4, inputs=_with_picture(4),
    text_config=_SMALL | {"model_type": "gemma3_text"}, vision_config=_SMALL | {"model_type": "siglip_vision_model"},
)  # fmt: skip

# Diffusion: U-Nets
_diffusion = partial(_add, build=_diffuser)
_PICTURE, _LATENT, _CLIP, _PROMPT = (3, 16, 16), (4, 16, 16), (4, 2, 8, 8), (8, WIDTH)
_LEVELS = {"block_out_channels": (16, 16), "layers_per_block": 1, "norm_num_groups": 4}
_diffusion(
    "UNet2DModel", **_LEVELS, down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"), resnet_time_scale_shift="scale_shift",
    inputs=_random(sample=_PICTURE, timestep=int),
)  # fmt: skip
_diffusion(
    "UNet2DConditionModel", **_LEVELS, down_block_types=("DownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "UpBlock2D"), cross_attention_dim=WIDTH, attention_head_dim=2,
    inputs=_random(sample=_LATENT, timestep=int, encoder_hidden_states=_PROMPT),
)  # fmt: skip

# Diffusion: autoencoders
_diffusion(
    "AutoencoderKL VQModel", **_LEVELS, down_block_types=("DownEncoderBlock2D",) * 2,
    up_block_types=("UpDecoderBlock2D",) * 2, inputs=_random(sample=_PICTURE),
)  # fmt: skip
_diffusion(
    "AutoencoderTiny", encoder_block_out_channels=(8, 8), decoder_block_out_channels=(8, 8), num_encoder_blocks=(1, 1),
    num_decoder_blocks=(1, 1), inputs=_random(sample=_PICTURE),
)  # fmt: skip
_diffusion(
    "AutoencoderOobleck", encoder_hidden_size=8, downsampling_ratios=[2], channel_multiples=[1], decoder_channels=8,
    decoder_input_channels=4, inputs=_random(sample=(2, 256)),
)  # fmt: skip

# Diffusion: transformers
_dit = partial(_diffusion, num_attention_heads=2, attention_head_dim=16, in_channels=4, num_layers=1)
_PROMPTED = {"timestep": int, "encoder_hidden_states": _PROMPT}
_dit("DiTTransformer2DModel", sample_size=16, inputs=_random(hidden_states=_LATENT, timestep=int, class_labels=int))
_dit(
    "PixArtTransformer2DModel", sample_size=16, cross_attention_dim=WIDTH, caption_channels=WIDTH,
    inputs=_random(hidden_states=_LATENT, **_PROMPTED),
)  # fmt: skip
_dit(
    "SD3Transformer2DModel", num_layers=2, joint_attention_dim=WIDTH, caption_projection_dim=WIDTH,
    pooled_projection_dim=8, pos_embed_max_size=8, qk_norm="rms_norm",
    inputs=_random(hidden_states=_LATENT, pooled_projections=(8,), **_PROMPTED),
)  # fmt: skip
_dit(
    "FluxTransformer2DModel", num_single_layers=1, joint_attention_dim=WIDTH, pooled_projection_dim=8,
    axes_dims_rope=(4, 4, 8),
    inputs=_random(
        hidden_states=(64, 4), pooled_projections=(8,), encoder_hidden_states=_PROMPT,
        timestep=torch.linspace(0.1, 0.9, BATCH), img_ids=torch.arange(192.0).view(64, 3) % 8,
        txt_ids=torch.zeros(8, 3),
    ),
)  # fmt: skip
_dit(
    "SanaTransformer2DModel", num_cross_attention_heads=2, cross_attention_head_dim=16, cross_attention_dim=WIDTH,
    caption_channels=WIDTH, sample_size=16, patch_size=2, inputs=_random(hidden_states=_LATENT, **_PROMPTED),
)  # fmt: skip
_dit(
    "WanTransformer3DModel", text_dim=WIDTH, freq_dim=16, ffn_dim=64, rope_max_seq_len=16,
    inputs=_random(hidden_states=_CLIP, **_PROMPTED),
)  # fmt: skip
_dit(
    "CogVideoXTransformer3DModel", time_embed_dim=8, text_embed_dim=WIDTH, sample_width=8, sample_height=8,
    sample_frames=5, max_text_seq_length=8, inputs=_random(hidden_states=(2, 4, 8, 8), **_PROMPTED),
)  # fmt: skip


def build(name):
    """The model and its inputs. Many parameters start as zeros or ones, which would hide wrong gradients."""
    model, inputs = ARCHITECTURES[name]()
    with torch.no_grad():
        for each in model.parameters():
            each.add_(torch.randn_like(each), alpha=0.05)
    return model, inputs
