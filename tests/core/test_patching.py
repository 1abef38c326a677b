import pytest
import torch

from halotune.core.patching import patch


def test_an_instance_gets_its_method_back_after_an_error():
    layer = torch.nn.Identity()
    with pytest.raises(KeyError), patch(layer, "forward", lambda x: x + 1):
        assert layer(1) == 2
        raise KeyError
    assert layer(1) == 1 and "forward" not in vars(layer)


def test_nested_patches_of_a_dict_are_undone_in_turn():
    values = {"a": None}
    with patch(values, "a", 1):
        with patch(values, "a", 2), patch(values, "b", 3):
            assert values == {"a": 2, "b": 3}
        assert values == {"a": 1}
    assert values == {"a": None}


def test_a_patch_stays_if_its_handle_is_dropped():
    values = {}
    patch(values, "a", 1)
    assert values == {"a": 1}
