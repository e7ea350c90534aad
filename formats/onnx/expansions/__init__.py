"""Fused and recurrent ops, written as the ops that they consist of, so that their products lower.

Where a schema leaves something open, they follow onnxruntime's CPU provider.
"""

from . import (
    activations,
    attention,
    experts,
    group_query,
    multi_head,
    normalization,
    recurrent,
    rotary,
)

EXPANSIONS = {
    "com.microsoft.Gelu": activations.gelu,
    "com.microsoft.BiasGelu": activations.bias_gelu,
    "com.microsoft.FastGelu": activations.fast_gelu,
    "com.microsoft.QuickGelu": activations.quick_gelu,
    "com.microsoft.FusedMatMul": activations.fused_matmul,
    "com.microsoft.FusedGemm": activations.fused_gemm,
    "com.microsoft.FusedConv": activations.fused_conv,
    "MeanVarianceNormalization": normalization.mean_variance,
    "SimplifiedLayerNormalization": normalization.simplified,
    "com.microsoft.SkipLayerNormalization": normalization.skip,
    "com.microsoft.SkipSimplifiedLayerNormalization": normalization.skip_simplified,
    "com.microsoft.EmbedLayerNormalization": normalization.embed,
    "com.microsoft.QEmbedLayerNormalization": normalization.quantized_embed,
    "Attention": attention.attention,
    "com.microsoft.Attention": multi_head.attention,
    "com.microsoft.QAttention": multi_head.quantized_attention,
    "com.microsoft.MultiHeadAttention": multi_head.multi_head_attention,
    "com.microsoft.GroupQueryAttention": group_query.group_query_attention,
    "com.microsoft.QMoE": experts.quantized_experts,
    "RotaryEmbedding": rotary.rotary_embedding,
    "com.microsoft.RotaryEmbedding": rotary.microsoft_rotary_embedding,
    "RNN": recurrent.rnn,
    "GRU": recurrent.gru,
    "LSTM": recurrent.lstm,
    "com.microsoft.DynamicQuantizeLSTM": recurrent.dynamic_quantize_lstm,
}
