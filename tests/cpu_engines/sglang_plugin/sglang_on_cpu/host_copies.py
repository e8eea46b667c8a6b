"""CPU versions of the kernels that copy between SGLang's device pools and host pools.

They have SGLang's names and keyword arguments. In a name, `lf` is the layout `layer_first`, `pf` is
`page_first` and `ph` is `page_head`, with the source first.
"""

import ctypes


def lend_to(module):
    """Put every `transfer_kv_*` function of this file into `module`."""
    vars(module).update({n: f for n, f in globals().items() if n.startswith("transfer_kv_")})


def _scatter(layers, dst, src_indices, dst_indices, item_size, dst_layout_dim):
    """Copy tokens from the device layers at the addresses `layers` to a token-major host pool."""
    for source, target in zip(src_indices.tolist(), dst_indices.tolist(), strict=True):
        for layer, address in enumerate(layers.tolist()):
            at = dst.data_ptr() + target * dst_layout_dim + layer * item_size
            ctypes.memmove(at, address + source * item_size, item_size)


def _by_page(indices, page_size):
    return indices // page_size, indices % page_size


# For a host pool in the layout layer_first.


def transfer_kv_direct(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for src, dst in zip(src_layers, dst_layers, strict=True):
        dst[dst_indices] = src[src_indices]


def transfer_kv_per_layer_mla(src, dst, src_indices, dst_indices, **_):
    dst[dst_indices] = src[src_indices].reshape(-1, *dst.shape[1:])


def transfer_kv_per_layer(src_k, dst_k, src_v, dst_v, **rest):
    transfer_kv_per_layer_mla(src_k, dst_k, **rest)
    transfer_kv_per_layer_mla(src_v, dst_v, **rest)


def transfer_kv_all_layer_mla(src_layers, dst_layers, src_indices, dst_indices, item_size, **_):
    for src, dst in zip(src_layers.tolist(), dst_layers.tolist(), strict=True):
        for source, target in zip(src_indices.tolist(), dst_indices.tolist(), strict=True):
            ctypes.memmove(dst + target * item_size, src + source * item_size, item_size)


def transfer_kv_all_layer(src_k_layers, dst_k_layers, src_v_layers, dst_v_layers, **rest):
    transfer_kv_all_layer_mla(src_k_layers, dst_k_layers, **rest)
    transfer_kv_all_layer_mla(src_v_layers, dst_v_layers, **rest)


# For a host pool in the layout page_first.


def transfer_kv_per_layer_mla_pf_lf(src, dst, src_indices, dst_indices, layer_id, **_):
    dst[dst_indices] = src[src_indices, layer_id].reshape(-1, *dst.shape[1:])


def transfer_kv_per_layer_pf_lf(src_k, dst_k, src_v, dst_v, **rest):
    transfer_kv_per_layer_mla_pf_lf(src_k, dst_k, **rest)
    transfer_kv_per_layer_mla_pf_lf(src_v, dst_v, **rest)


def transfer_kv_all_layer_mla_lf_pf(src_layers, num_layers, **rest):
    _scatter(src_layers, **rest)


def transfer_kv_all_layer_lf_pf(src_k_layers, dst_k, src_v_layers, dst_v, num_layers, **rest):
    _scatter(src_k_layers, dst_k, **rest)
    _scatter(src_v_layers, dst_v, **rest)


transfer_kv_mamba_pf_lf = transfer_kv_per_layer_mla_pf_lf


def transfer_kv_mamba_lf_pf(src_ptrs, num_layers, **rest):
    _scatter(src_ptrs, **rest)


# For a host pool in the layout page_first_direct.


def transfer_kv_per_layer_direct_pf_lf(
    src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size
):
    pages, places = _by_page(src_indices, page_size)
    for src, dst in zip(src_ptrs, dst_ptrs, strict=True):
        dst[dst_indices] = src[pages, layer_id, places]


def transfer_kv_all_layer_direct_lf_pf(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    pages, places = _by_page(dst_indices, page_size)
    for number, src in enumerate(src_ptrs):
        which, layer = divmod(number, len(src_ptrs) // len(dst_ptrs))
        dst_ptrs[which][pages, layer, places] = src[src_indices]


# For a host pool in the layout page_head.


def transfer_kv_per_layer_ph_lf(
    src_k, dst_k, src_v, dst_v, src_indices, dst_indices, layer_id, page_size, **_
):
    pages, places = _by_page(src_indices, page_size)
    for src, dst in ((src_k, dst_k), (src_v, dst_v)):
        dst[dst_indices] = src[pages, :, places, layer_id]


def transfer_kv_all_layer_lf_ph(
    src_k_layers, dst_k, src_v_layers, dst_v, src_indices, dst_indices, item_size, page_size, **_
):
    pages, places = _by_page(dst_indices, page_size)
    for layers, dst in ((src_k_layers, dst_k), (src_v_layers, dst_v)):
        _, heads, _, count, width = dst.shape
        rows = dst.new_empty(len(src_indices), count, heads, width)
        order = src_indices.new_tensor(range(len(rows)))
        _scatter(layers, rows, src_indices, order, item_size, count * item_size)
        dst[pages, :, places] = rows.transpose(1, 2)
