import subprocess
import sys

import pytest

from mmretrieval import UserError, load_recipe
from mmretrieval.train.recipe import Recipe, shipped_recipes


def test_the_shipped_default_is_the_default():
    assert load_recipe("finetune").model_dump() == load_recipe().model_dump()
    assert load_recipe().lr < load_recipe(from_scratch=True).lr / 10  # A pre-training rate wrecks a fine-tune.


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_shipped_recipe_loads_by_name_and_by_path(name):
    recipe = load_recipe(name)
    assert recipe == load_recipe(shipped_recipes()[name]) == load_recipe(recipe)
    assert recipe.from_scratch == name.startswith("scratch")


def test_overrides_beat_the_file_which_beats_the_defaults(tmp_path):
    file = tmp_path / "mine.toml"
    file.write_text("lr = 0.5\nwd = 0.3\nmax_steps = 7")
    recipe = load_recipe(file, lr=0.25, wd=None)
    assert (recipe.lr, recipe.wd, recipe.max_steps, recipe.batch_size) == (0.25, 0.3, 7, 64)
    assert load_recipe(file, epochs=3).max_steps is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batchsize = 8", "no key 'batchsize'; did you mean 'batch_size'"),
        ("zzz = 8", "no key 'zzz'; the keys are model, "),
        ("batch_size = 0", "batch_size cannot be 0; it should be greater than 0"),
        ("lr = nan", "lr cannot be nan"),
        ("loss = 'hinge'", "'sigmoid' or 'triplet'"),
        ("top_blocks = 'ALL'", "or it should be 'all'"),
        ("pairs = 'views'\nmine_epochs = 5", "Pairs of views cannot have mine_epochs"),
        ("pairs = 'captions'\nkeep_text = false", "cannot have keep_text"),
        ("top_blocks = 0\nlora_rank = 4", "top_blocks is 0"),
        ("lr: 1e-5", "is not TOML"),
        ("lock_image = true\nlock_text = true", "nothing to train"),
        ("[architecture]\nembed_dim = 8", "add --from-scratch"),
    ],
)
def test_a_mistake_gets_one_sentence(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(UserError, match=message) as caught:
        load_recipe(tmp_path / "bad.toml")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["finetune", "lora", "simclr", "triplet-products"])
def test_from_scratch_leaves_no_random_weight_frozen(name):
    recipe = load_recipe(name, from_scratch=True)
    assert (recipe.top_blocks, recipe.lora_rank, recipe.blend, recipe.lr) == ("all", 0, 1, load_recipe("scratch").lr)


def test_which_recipes_give_up_text():
    names = ("finetune", "simclr", "triplet-products", "triplet-faces")
    assert [load_recipe(name).gives_up_text for name in names] == [False, False, False, True]
    assert [load_recipe(name, from_scratch=True).gives_up_text for name in names] == [False, True, True, True]


def test_the_margin_defaults_to_a_fifth():
    assert load_recipe(loss="triplet", pairs="labels").margin == 0.2


def test_an_unknown_name_lists_the_recipes():
    with pytest.raises(UserError, match="one of finetune-full"):
        load_recipe("fine")


def test_the_manual_explains_every_key_and_recipe(request):
    manual = "".join((request.config.rootpath / "docs" / page).read_text() for page in ("training.md", "identities.md"))
    assert [name for name in (*Recipe.model_fields, *shipped_recipes()) if f"`{name}`" not in manual] == []


def test_the_commands_help_needs_neither_torch_nor_pydantic():
    check = "import sys, mmretrieval.cli.train; assert not {'torch', 'pydantic'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
