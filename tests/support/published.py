"""Rewrites a random checkpoint in each quantised layout, and gives its reference the same values."""

import json

import torch
from safetensors.torch import load_file, save_file

from support.quantized import Kind, draw, nibbles


def words(codes, bits):
    """Along the last dimension, with the first code in the lowest bits."""
    count = 32 // bits
    codes = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % count)).unflatten(-1, (-1, count))
    return (codes << bits * torch.arange(count)).sum(-1).to(torch.int32)


def fp8(name, drawn):
    return {name: drawn.codes.view(torch.float8_e4m3fn), f"{name}_scale_inv": drawn.scales}


def mxfp4(name, drawn):
    return {f"{name}_blocks": nibbles(drawn.codes).unflatten(-1, (-1, 16)), f"{name}_scales": drawn.scales}


def compressed(name, drawn):
    scales = drawn.scales.flatten() if drawn.kind.block == (0, 0) else drawn.scales
    if drawn.kind.format == "fp8":
        return {name: drawn.codes.view(torch.float8_e4m3fn), f"{name}_scale": scales}
    bits = int(drawn.kind.format[3:])
    tensors = {"packed": words(drawn.codes, bits), "scale": scales, "shape": torch.tensor(drawn.codes.shape)}
    if drawn.zeros is not None:
        tensors["zero_point"] = words(drawn.zeros.mT, bits).mT
    return {f"{name}_{part}": tensor for part, tensor in tensors.items()}


def signed(name, drawn):
    return {name: (drawn.codes.int() - 128).to(torch.int8), f"{name}_scale": drawn.scales}


def gptq(name, drawn, less=1):
    bits, columns = int(drawn.kind.format[3:]), drawn.codes.shape[1]
    tensors = {
        "qweight": words(drawn.codes, bits).T,
        "qzeros": words(drawn.zeros.T - less, bits),
        "scales": drawn.scales.T,
    }
    tensors["g_idx"] = torch.arange(columns, dtype=torch.int32) // (drawn.kind.block[1] or columns)
    return {name.replace(".weight", f".{part}"): tensor for part, tensor in tensors.items()}


def awq(name, drawn):
    def shuffled(codes):
        codes = torch.nn.functional.pad(codes.T, (0, -len(codes) % 8))
        return words(codes.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    tensors = {"qweight": shuffled(drawn.codes), "qzeros": shuffled(drawn.zeros), "scales": drawn.scales.T}
    return {name.replace(".weight", f".{part}"): tensor for part, tensor in tensors.items()}


def compressed_config(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"symmetric": True, "actorder": None, **weights}}}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": groups,
        "quantization_status": "compressed",
    }


HALF, BF16 = torch.float16, torch.bfloat16
_FLOAT, _PACKED = (
    {"format": "float-quantized", "type": "float", "num_bits": 8},
    {"format": "pack-quantized", "type": "int"},
)
LAYOUTS = {
    "fp8": (Kind("fp8", (128, 128)), fp8, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}),
    "fp8-tensor": (Kind("fp8", (0, 0)), compressed, {"quant_method": "fp8", "activation_scheme": "static"}),
    "mxfp4": (Kind("mxfp4", (1, 32)), mxfp4, {"quant_method": "mxfp4"}),
    "ct-fp8-channel": (Kind("fp8", (1, 0), BF16), compressed, compressed_config(**_FLOAT, strategy="channel")),
    "ct-fp8-tensor": (Kind("fp8", (0, 0)), compressed, compressed_config(**_FLOAT, strategy="tensor")),
    "ct-fp8-block": (
        Kind("fp8", (128, 128)),
        compressed,
        compressed_config(**_FLOAT, strategy="block", block_structure=[128, 128]),
    ),
    "ct-int4": (
        Kind("int4", (1, 64), BF16),
        compressed,
        compressed_config(**_PACKED, num_bits=4, strategy="group", group_size=64),
    ),
    "ct-int4-zeros": (
        Kind("int4", (1, 32), HALF, True),
        compressed,
        compressed_config(**_PACKED, num_bits=4, strategy="group", group_size=32, symmetric=False),
    ),
    "ct-int8-zeros": (
        Kind("int8", (1, 0), HALF, True),
        compressed,
        compressed_config(**_PACKED, num_bits=8, strategy="channel", symmetric=False),
    ),
    "ct-int8-bytes": (
        Kind("int8", (1, 0)),
        signed,
        compressed_config("int-quantized", type="int", num_bits=8, strategy="channel"),
    ),
    "gptq": (
        Kind("int4", (1, 128), HALF, True),
        gptq,
        {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False},
    ),
    "gptq-v2-int8": (
        Kind("int8", (1, 0), HALF, True),
        lambda *args: gptq(*args, less=0),
        {"quant_method": "gptq", "bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"},
    ),
    "awq": (
        Kind("int4", (1, 64), HALF, True),
        awq,
        {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True},
    ),
}
_LEFT_PLAIN = (
    "embed_tokens",
    "lm_head",
    "router",
    ".gate.",
    "expert_gate",
    "in_proj_a",
    "in_proj_b",
    "conv1d",
    "visual",
    "bias",
)


def quantize(model, layout, leave=()):
    """Changes a RandomModel in place. Matrices whose names hold a word of `leave` stay plain."""
    (kind, write, settings), generator = LAYOUTS[layout], torch.Generator().manual_seed(0)
    is_oss, files = model.reference.config.model_type == "gpt_oss", sorted(model.folder.glob("*.safetensors"))
    tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}
    # Renamed and split as they are, the matrices are found in the reference by their first row's values.
    views = {
        tuple(view[0, :4].tolist()): view
        for parameter in model.reference.parameters()
        if parameter.ndim > 1
        for matrix in parameter.data.view(-1, *parameter.shape[-2:])
        for view in (matrix, matrix[len(matrix) // 2 :])
    }
    for name, tensor in list(tensors.items()):
        if tensor.ndim < 2 or any(word in name for word in (*_LEFT_PLAIN, *leave)) or is_oss and tensor.ndim == 2:
            continue
        drawn = draw(kind, (tensor.mT if is_oss else tensor).shape, float(tensor.std()), generator)
        del tensors[name]
        tensors |= write(name, drawn)
        values = (drawn.values.mT if is_oss else drawn.values).reshape(-1, *tensor.shape[-2:])
        for old, new in zip(tensor.view(values.shape), values, strict=True):
            views[tuple(old[0, :4].tolist())][: len(new)] = new
    for file in [*files, *model.folder.glob("*.index.json")]:
        file.unlink()
    save_file(
        {name: tensor.contiguous().clone() for name, tensor in tensors.items()}, model.folder / "model.safetensors"
    )
    set_quantization(model.folder, settings)
    return model


def set_quantization(folder, settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": settings}))
