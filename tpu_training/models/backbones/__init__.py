"""The backbones by name. Each family is one file, whose `find` gives the description for a name that it knows."""

from tfrecords_tools.common.errors import InputError, make_unknown_name_error
from tpu_training.engines.quiet_keras import keras
from tpu_training.models.backbones import convnext, efficientnet, nfnet, resnet, swin, vit
from tpu_training.models.backbones.description import Backbone, BuildOptions
from tpu_training.models.blocks import Block
from tpu_training.models.layers import PixelScaling
from tpu_training.models.transformer_layers import PatchDropout

BACKBONES = {
    each.name: each for family in (vit, efficientnet, nfnet, convnext, swin, resnet) for each in family.BACKBONES
}
"""Those with a short name, and any that the user has registered."""
_BUILT_IN_BACKBONES = dict(BACKBONES)


def register_backbone(backbone: Backbone) -> str:
    """Makes it known to this process, and returns its name."""
    BACKBONES[backbone.name] = backbone
    return backbone.name


def is_built_in_backbone(name: str) -> bool:
    return BACKBONES.get(name) is _BUILT_IN_BACKBONES.get(name)


def find_backbone_or_none(name: str) -> Backbone | None:
    """By its short name, or by timm's name for its architecture."""
    by_architecture = (each for each in BACKBONES.values() if each.architecture == name)
    return (
        BACKBONES.get(name)
        or next(by_architecture, None)
        or vit.parse_vit_architecture(name)
        or swin.parse_swin_architecture(name)
    )


def find_backbone(name: str) -> Backbone:
    backbone = find_backbone_or_none(name)
    if backbone is None:
        raise make_unknown_name_error(
            "backbone",
            name,
            BACKBONES,
            "For one of your own, call register_backbone or pass --register MODULE:ATTRIBUTE.",
        )
    return backbone


def build_backbone(
    name: str,
    dtype: str = "float32",
    drop_path: float = 0.0,
    outputs: tuple[int, ...] = (-1,),
    patch_dropout: float = 0.0,
) -> keras.Model:
    """From pixels in 0–255, at any size, to the outputs of some of its blocks."""
    pixels = keras.Input((None, None, 3), name="pixels")
    x, after_each = PixelScaling(name="pixel_scaling", dtype=dtype, autocast=False)(pixels), []
    backbone = find_backbone(name)
    for number, body in enumerate(backbone.blocks(BuildOptions(dtype, drop_path))):
        if not isinstance(body, keras.layers.Layer):
            inputs = keras.Input(x.shape[1:], dtype=x.dtype)
            body = keras.Model(inputs, body(inputs))
        x = Block(body, name=f"block{number}")(x)
        if number == 0 and patch_dropout:
            if x.ndim != 3:
                raise InputError(f"patch_dropout={patch_dropout} needs a vision transformer, and {name} is not one.")
            x = PatchDropout(patch_dropout, backbone.extra_tokens, name="patch_dropout")(x)
        after_each.append(x)
    picked = [after_each[number] for number in outputs]
    return keras.Model(pixels, picked if len(picked) > 1 else picked[0], name="backbone")
