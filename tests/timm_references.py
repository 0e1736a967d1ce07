"""What timm computes, stored so that the tests need no PyTorch. With timm installed, run this file to renew it."""

import json
import zlib
from pathlib import Path

import numpy as np

FILE = Path(__file__).with_name("timm_references.npz")
PRETRAINED = {
    "efficientnet-b0": "tf_efficientnet_b0.ns_jft_in1k",
    "efficientnetv2-b0": "tf_efficientnetv2_b0.in1k",
    "efficientnetv2-s": "tf_efficientnetv2_s.in21k_ft_in1k",
}
RANDOM = {
    "efficientnet-b3": "tf_efficientnet_b3.ns_jft_in1k",
    "efficientnetv2-b3": "tf_efficientnetv2_b3.in1k",
    "efficientnetv2-xl": "tf_efficientnetv2_xl.in21k_ft_in1k",
    "eca-nfnet-l0": "eca_nfnet_l0.ra2_in1k",
    "eca-nfnet-l2": "eca_nfnet_l2.ra3_in1k",
}
POOLED = {
    "vit_small_patch14_reg4_dinov2": (42, 70),
    "vit_small_patch14_dinov2": (56, 42),
    "vit_tiny_patch16_224": (48, 256),
    "vit_base_patch32_clip_quickgelu_224": (64, 96),
    "vit_base_patch16_siglip_224": (48, 32),
    "convnext_tiny": (64, 70),
    "swin_tiny_patch4_window7_224": (224, 288),
    "resnet18": (60, 45),
    "resnet50": (60, 45),
}
"""Checked as whole embeddings from a random checkpoint, each at a size other than its own."""
POOLED_PRETRAINED = {
    "dinov2-s": ("vit_small_patch14_reg4_dinov2.lvd142m", (126, 98)),
    "convnext-tiny": ("convnext_tiny.fb_in22k", (64, 96)),
}
ALL = {
    **{f"efficientnet-b{n}": f"tf_efficientnet_b{n}" for n in range(8)},
    **{f"efficientnetv2-{size}": f"tf_efficientnetv2_{size}" for size in ("b0", "b1", "b2", "b3", "s", "m", "l", "xl")},
    **{f"eca-nfnet-{size}": f"eca_nfnet_{size}" for size in ("l0", "l2")},
}


def make_pixels(height=60, width=45):
    """Smooth, and of sides that meet both odd and even padding."""
    rows, columns, channels = np.mgrid[:height, :width, :3]
    return (127.5 + 127.5 * np.sin(rows / 5 + channels) * np.cos(columns / 3 - channels))[None].astype(np.float32)


def make_random_checkpoint(shapes):
    """Every tensor differs from its default, and the signal survives a hundred blocks."""
    tensors = {}
    for name, shape in shapes.items():
        noise = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32) * 2 - 1
        if name.endswith("gamma"):
            tensors[name] = 0.3 + 0.1 * noise
        elif name.endswith(("running_var", "gain")) or (name.endswith("weight") and len(shape) == 1):
            tensors[name] = 1 + 0.2 * noise
        else:
            tensors[name] = noise * np.float32(0.1 if len(shape) == 1 else (3 / np.prod(shape[1:])) ** 0.5)
    return tensors


def main():
    import timm
    import torch

    stored = {}
    for name, timm_name in {**PRETRAINED, **RANDOM}.items():
        model = timm.create_model(timm_name, pretrained=name in PRETRAINED, num_classes=0).eval()
        if name in RANDOM:
            shapes = {key: list(value.shape) for key, value in model.state_dict().items() if value.ndim}
            model.load_state_dict(
                {key: torch.from_numpy(value) for key, value in make_random_checkpoint(shapes).items()}, strict=False
            )
            stored[f"{name} shapes"] = np.bytes_(json.dumps(shapes))
        scaled = ((make_pixels() / 255 - model.pretrained_cfg["mean"]) / model.pretrained_cfg["std"]).astype(np.float32)
        with torch.no_grad():
            stored[name] = (
                model.forward_features(torch.from_numpy(scaled).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).numpy()
            )
    for name, (timm_name, size) in ({name: (name, size) for name, size in POOLED.items()} | POOLED_PRETRAINED).items():
        options = {"dynamic_img_size": True} if "vit" in timm_name else {"img_size": size} if "swin" in name else {}
        model = timm.create_model(timm_name, pretrained=name not in POOLED, num_classes=0, **options).eval()
        if name in POOLED:
            shapes = {key: list(value.shape) for key, value in model.state_dict().items() if value.ndim}
            model.load_state_dict(
                {key: torch.from_numpy(value) for key, value in make_random_checkpoint(shapes).items()}, strict=False
            )
            stored[f"{name} shapes"] = np.bytes_(json.dumps(shapes))
            stored[f"{name} config"] = np.bytes_(
                json.dumps({key: model.pretrained_cfg[key] for key in ("mean", "std", "input_size")})
            )
        scaled = ((make_pixels(*size) / 255 - model.pretrained_cfg["mean"]) / model.pretrained_cfg["std"]).astype(
            np.float32
        )
        with torch.no_grad():
            stored[name] = model(torch.from_numpy(scaled).permute(0, 3, 1, 2)).numpy()
    for name, timm_name in ALL.items():
        with torch.device("meta"):
            stored[f"{name} parameters"] = sum(
                each.numel() for each in timm.create_model(timm_name, num_classes=0).parameters()
            )
    np.savez_compressed(FILE, **stored)


if __name__ == "__main__":
    main()
