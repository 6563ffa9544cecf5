"""The kinds of the memory-bound operators that torch tags neither pointwise nor reduction."""

from itercast_schemas.nodes import OperatorKind
from itercast_tracegen.pytorch.operators import names

_NAMES_BY_KIND = {
    OperatorKind.NORMALIZATION: """
        native_batch_norm native_batch_norm_backward _native_batch_norm_legit
        _native_batch_norm_legit_no_training _batch_norm_with_update batch_norm_backward
        cudnn_batch_norm cudnn_batch_norm_backward miopen_batch_norm miopen_batch_norm_backward
        native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward
        _softmax _safe_softmax _softmax_backward_data _log_softmax _log_softmax_backward_data
        _weight_norm_interface _weight_norm_interface_backward renorm
        _batch_norm_no_update batch_norm_stats batch_norm_elemt batch_norm_update_stats
        batch_norm_gather_stats batch_norm_gather_stats_with_counts batch_norm_backward_reduce
        batch_norm_backward_elemt _fused_rms_norm _fused_rms_norm_backward
        _masked_softmax _masked_softmax_backward _sparse_softmax _sparse_softmax_backward_data
        _sparse_log_softmax _sparse_log_softmax_backward_data
    """,
    OperatorKind.REDUCTION: """
        max_pool2d_with_indices max_pool2d_with_indices_backward
        max_pool3d_with_indices max_pool3d_with_indices_backward
        avg_pool2d avg_pool2d_backward avg_pool3d avg_pool3d_backward
        _adaptive_avg_pool2d _adaptive_avg_pool2d_backward
        _adaptive_avg_pool3d _adaptive_avg_pool3d_backward
        adaptive_max_pool2d adaptive_max_pool2d_backward
        adaptive_max_pool3d adaptive_max_pool3d_backward
        cumsum cumprod cummax cummin logcumsumexp sort topk kthvalue median histc bincount trace
        nonzero _unique2 unique_dim unique_consecutive multinomial searchsorted bucketize isin
        mse_loss smooth_l1_loss huber_loss soft_margin_loss _is_all_true _is_any_true
        binary_cross_entropy binary_cross_entropy_with_logits _ctc_loss _ctc_loss_backward
        fractional_max_pool2d fractional_max_pool2d_backward
        fractional_max_pool3d fractional_max_pool3d_backward
        multi_margin_loss multi_margin_loss_backward
        multilabel_margin_loss_forward multilabel_margin_loss_backward
        dist mode nanmedian histogram allclose _logcumsumexp _unique unique_dim_consecutive
        nonzero_static segment_reduce _segment_reduce_backward _coalesce _sparse_sum
        _embedding_bag_per_sample_weights_backward
    """,
    OperatorKind.ELEMENTWISE: """
        native_dropout native_dropout_backward bernoulli uniform normal random exponential
        rand randn randint randperm rand_like randn_like randint_like
        gelu gelu_backward glu glu_backward elu_backward hardtanh_backward leaky_relu_backward
        hardswish hardswish_backward hardsigmoid_backward softplus_backward mish_backward
        softshrink_backward hardshrink_backward log_sigmoid_forward log_sigmoid_backward
        _prelu_kernel _prelu_kernel_backward rrelu_with_noise rrelu_with_noise_backward
        mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward
        binary_cross_entropy_backward floor_divide masked_fill where tril triu complex polar
        __and__ __or__ __iand_ __ior_ addr linalg_cross
        poisson binomial cauchy geometric log_normal _standard_gamma _standard_gamma_grad
        _sample_dirichlet _dirichlet_grad _fused_dropout _masked_scale _add_relu
        fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask
        _fake_quantize_per_tensor_affine_cachemask_tensor_qparams _fused_moving_avg_obs_fq_helper
        _fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_channel_affine
        _fake_quantize_learnable_per_tensor_affine_backward
        _fake_quantize_learnable_per_channel_affine_backward
        hann_window hamming_window bartlett_window blackman_window kaiser_window
        _thnn_fused_lstm_cell _thnn_fused_lstm_cell_backward_impl
        _thnn_fused_gru_cell _thnn_fused_gru_cell_backward
    """,
    OperatorKind.GATHER: """
        embedding_dense_backward _embedding_bag_backward _embedding_bag_dense_backward
        masked_select masked_scatter masked_scatter_backward repeat_interleave
        grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward
        max_unpool2d max_unpool3d sparse_mask _sparse_sum_backward _unsafe_masked_index
    """,
    OperatorKind.COPY: """
        clone copy _to_copy lift_fresh_copy cat stack repeat roll flip rot90 diag_embed
        zeros ones full zero fill scalar_tensor arange linspace logspace eye
        zeros_like ones_like full_like new_zeros new_ones new_full tril_indices triu_indices
        slice_backward select_backward diagonal_backward unfold_backward
        slice_scatter select_scatter diagonal_scatter as_strided_scatter
        constant_pad_nd im2col col2im pixel_shuffle pixel_unshuffle channel_shuffle
        reflection_pad1d reflection_pad1d_backward reflection_pad2d reflection_pad2d_backward
        reflection_pad3d reflection_pad3d_backward replication_pad1d replication_pad1d_backward
        replication_pad2d replication_pad2d_backward replication_pad3d replication_pad3d_backward
        block_diag lu_unpack fft_fftfreq fft_rfftfreq range native_channel_shuffle _chunk_cat
        _to_dense _to_sparse _to_sparse_csr _to_sparse_csc _efficientzerotensor
        _pack_padded_sequence fsdp::chunk_cat fsdp::split_with_sizes_copy
    """,
}
STREAMING_KINDS = {name: kind for kind, text in _NAMES_BY_KIND.items() for name in names(text)}
OVERWRITES = names("""
    copy_ _foreach_copy_ fill_ zero_ uniform_ normal_ random_ bernoulli_ exponential_
""")
"""In-place operators that do not read their target."""
