"""Tiny random models, saved as directories, with a byte-level tokenizer. Nothing is downloaded."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
_GROUPED = {"num_key_value_heads": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_WINDOWED = _GROUPED | {
    "head_dim": 8,
    "sliding_window": 9,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
_HYBRID = _GROUPED | {
    "head_dim": 8,
    "layer_types": ["full_attention", "linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
FAMILIES = {
    "llama": _GROUPED,
    "qwen2": _GROUPED,
    "phi3": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 4},
    "qwen2_moe": _GROUPED | _EXPERTS | {"shared_expert_intermediate_size": 16},
    "gpt_neox": {},
    "gemma": _GROUPED | {"head_dim": 8},
    "gpt2": {},
    "qwen3": _GROUPED | {"head_dim": 8},
    "qwen3_moe": _GROUPED | _EXPERTS | {"head_dim": 8},
    "qwen3_next": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_5_text": _HYBRID,
    "gemma3_text": _WINDOWED,
    "olmo2": _GROUPED,
    "granite": _GROUPED | {"attention_multiplier": 0.3, "residual_multiplier": 0.7},
    "granitemoe": _GROUPED | {"num_local_experts": 4, "logits_scaling": 2.0},
    "gpt_oss": _WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 4,
        "v_head_dim": 6,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "n_group": 1,
        "topk_group": 1,
    },
}


def build_tokenizer(adds_bos):
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 0)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=TEMPLATE,
    )


def save_model(directory, family="llama", seed=0, **overrides):
    config_fields = {
        "vocab_size": 264,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,  # far from uniform attention, whose modes would be tied
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": None,
    }
    config = transformers.AutoConfig.for_model(
        family, **config_fields | FAMILIES[family] | overrides
    )
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    build_tokenizer(adds_bos=family in ("llama", "mistral", "gemma")).save_pretrained(directory)
    return str(directory)
