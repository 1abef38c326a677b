"""Every use of a private API of torch, transformers, peft or datasets. tests/core/test_compat.py tests each one."""

__lazy_modules__ = ["torch", "transformers.utils.chat_template_utils"]

import copy
from collections.abc import Mapping
from typing import Any

import torch
from transformers.utils.chat_template_utils import _compile_jinja_template


def compile_chat_template(source: str) -> Any:
    """A Jinja template in the sandbox, and with the functions, that transformers gives chat templates."""
    return _compile_jinja_template(source)


def dataset_fingerprint(dataset: Any) -> str:
    return dataset._fingerprint


def attention_implementation(model: Any) -> str:
    return model.config._attn_implementation


def can_set_attention(model: Any) -> bool:
    return model._can_set_attn_implementation()


def is_stateful(model: Any) -> bool:
    """Whether it flags recurrent layers. transformers 5.27 sets no flag, and lists them in `config.layer_types`."""
    return getattr(model, "_is_stateful", False)


def supports_dynamic_cache(model: Any) -> bool:
    return model._supports_default_dynamic_cache()


def keep_generation_config(model: Any) -> None:
    """Stops transformers from rebuilding the generation config from the model's config."""
    model.generation_config._from_model_config = False


def check_can_merge(peft_model: Any) -> None:
    """Raises peft's error if the adapter cannot be merged into its base."""
    getattr(peft_model.base_model, "_check_merge_allowed", lambda: None)()


def copy_with(module: "torch.nn.Module", members: Mapping[str, Any]) -> Any:
    """A shallow copy with these submodules or parameters replaced. The original is left as it is."""
    result = copy.copy(module)
    result._modules, result._parameters = dict(module._modules), dict(module._parameters)
    for name, member in members.items():
        setattr(result, name, member)
    return result


def scale_in_place(tensors: "list[torch.Tensor]", factor: Any) -> None:
    """Launches one kernel for all of the tensors."""
    torch._foreach_mul_(tensors, factor)


def is_view(tensor: "torch.Tensor") -> bool:
    return tensor._is_view()
