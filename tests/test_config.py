import pytest

from tfrecords_tools.common.errors import InputError
from tpu_training import config
from tpu_training.config import FuseConfig, TrainConfig
from tpu_training.pipelines.recipe import load_recipe


def test_yaml_command_line_and_python_agree(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "epochs: 3\nlearning_rate: 1e-4\nweights: none\naugment:\n  flip: no\ncrops: {fin: 1}\nclip_norm:\n"
    )
    typed = ["epochs=3", "learning_rate=1e-4", "weights=none", "augment.flip=false", "crops.fin=1", "clip_norm=null"]
    in_python = {
        "epochs": 3,
        "learning_rate": 1e-4,
        "weights": "none",
        "augment": {"flip": False},
        "crops": {"fin": 1},
        "clip_norm": None,
    }
    loaded = [
        config.load_settings(TrainConfig, layer)
        for layer in (config.read_yaml(tmp_path / "c.yaml"), config.parse_overrides(typed), in_python)
    ]
    assert loaded[0] == loaded[1] == loaded[2] and loaded[0].augment.flip is False


def test_one_key_of_a_section_leaves_the_others():
    assert config.load_settings(FuseConfig, {"head.margin": 0.1}).head.kind == "arcface"


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("epoch=3", "Did you mean 'epochs'"),
        ("augment.flop=true", "Did you mean 'augment.flip'"),
        ("augmnt.flip=true", "Did you mean 'augment.flip'"),
        ("flip=false", "Did you mean 'augment.flip'"),
        ("epochs=-1", "epochs='-1'"),
        ("learning_rate=nan", "finite"),
        ("epochs", "key=value"),
    ],
)
def test_mistakes_are_named(argument, message):
    with pytest.raises(InputError, match=message):
        config.load_settings(TrainConfig, config.parse_overrides([argument]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40)), "expands"),
        ("a: &a [*a]", "expands"),
        ("epochs: 1\nepochs: 2", "twice"),
        ("#" * 300_000, "limit"),
        ("- 1", "key: value"),
    ],
    ids=range(6),
)
def test_unsafe_or_ambiguous_yaml_is_refused(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        config.read_yaml(tmp_path / "c.yaml")


def test_the_published_recipes_hold_their_models():
    assert [(m.backbone[12:], m.image_size) for m in load_recipe("landmark", {})[1].values()] == [
        ("-b4", 512),
        ("-b6", 384),
        ("v2-s", 512),
        ("v2-m", 384),
        ("v2-xl", 256),
    ]
    assert len(load_recipe("recipes/happywhale.yaml", {})[1]) == 8


def test_overrides_reach_every_model():
    _, models = load_recipe("landmark", {"image_size": 32, "train.epochs": 1, "models.b4": None, "models.b6.epochs": 2})
    assert {name: (m.image_size, m.epochs) for name, m in models.items()} == {
        "b6": (32, 2),
        "v2-s": (32, 1),
        "v2-m": (32, 1),
        "v2-xl": (32, 1),
    }


@pytest.mark.parametrize(
    "mistake",
    [{"search.rerank": "soft"}, {"fuse.epoch": 1}, {"models.b6.epoch": 1}, {"crops.fin": 1}, {"sets.index": None}],
)
def test_a_recipe_is_checked_before_any_work(mistake):
    with pytest.raises(InputError):
        load_recipe("landmark", mistake)
