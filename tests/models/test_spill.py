import re

import pytest

from llamakiln.models.placement import Moves, loaded_tensors
from llamakiln.models.setup import Override, Setup
from llamakiln.models.shape import read_shape
from llamakiln.models.spill import is_spill
from support.models import sample_model


@pytest.mark.parametrize(
    ("model", "pattern", "count"),
    [
        ("qwen3", r"^blk\.(1|12|03)\.ffn_(gate|down)\.", 4),
        ("qwen3moe", r"^blk\.(4|47|48)\.ffn_(gate|up|down)_exps", 6),
    ],
)
def test_a_spill_moves_what_its_pattern_matches(tmp_path, model, pattern, count):
    shape = read_shape(sample_model(tmp_path, model))
    moves = Moves.of(Setup(context=4096, overrides=(Override(pattern, None),)))
    moved = [one.tensor.name for one in loaded_tensors(shape, moves) if one.override]
    assert is_spill(pattern)
    assert moved == [one.name for one in shape.tensors if re.search(pattern, one.name)]
    assert len(moved) == count
