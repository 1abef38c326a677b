"""DeepSpeed's ZeRO. Stage 1 shards the optimizer, stage 2 the gradients too, and stage 3 the weights as well.

DeepSpeed runs in fp32, under the same autocast and loss scale as every other backend, so the results agree.
"""

import logging
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, ClassVar

import deepspeed
import torch
from deepspeed import utils as fragments
from deepspeed.utils import groups
from torch import Tensor, nn

from halotune.core.patching import patch
from halotune.models.prepare import place, require_input_gradients
from halotune.models.vocabulary import token_layers
from halotune.trainers.backends.optimizers import MakeOptimizer
from halotune.trainers.backends.single import FILLER_ROW, Backend

LARGEST_BUCKET = 100_000_000


class Zero1(Backend):
    name = "zero1"
    stage: ClassVar[int] = 1
    module: Any
    has_state = False

    @staticmethod
    @contextmanager
    def environment() -> Iterator[None]:
        logger = logging.getLogger("DeepSpeed")
        # DeepSpeed would compile its shared-memory operator, which is not needed.
        with patch(deepspeed.ops, "__compatible_ops__", {"deepspeed_shm_comm": False}), ExitStack() as undo:
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
            undo.enter_context(warnings.catch_warnings())  # DeepSpeed calls deprecated collectives.
            warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")
            if "LOCAL_RANK" not in os.environ:  # DeepSpeed needs it, and a single process has no launcher to set it.
                os.environ["LOCAL_RANK"] = "0"
                undo.callback(os.environ.pop, "LOCAL_RANK")
            if torch.distributed.get_world_size() == 1:  # DeepSpeed caches this group, which ends with the run.
                undo.enter_context(patch(groups, "_WORLD_GROUP", None))
            yield

    def _place(self) -> nn.Module:
        deepspeed.init_distributed("nccl" if self.world.device.type == "cuda" else "gloo", verbose=False)
        self.n_shards = self.world.size
        self._move_to_device()
        return self.policy.scorer

    def _move_to_device(self) -> None:
        place(self.policy.scorer, self.world.device, torch.float32)

    def _config(self) -> dict[str, Any]:
        bucket = min(LARGEST_BUCKET, 64 * self.world.size * (self.policy.n_trainable // 64 + 1))
        zero: dict[str, Any] = {"stage": self.stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
        if self.settings.cpu_offload:
            zero["offload_optimizer"] = {"device": "cpu", "pin_memory": self.world.device.type == "cuda"}
        return {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": 0.0,
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }

    def _make_optimizer(self, make: MakeOptimizer) -> torch.optim.Optimizer:
        optimizer = super()._make_optimizer(make)
        self.loss_scale = 1.0
        optimizer.register_step_pre_hook(self._unscale)
        self.module, *_ = deepspeed.initialize(model=self.policy.scorer, optimizer=optimizer, config=self._config())
        return optimizer

    def microbatch(self, is_last: bool) -> AbstractContextManager[Any]:
        self.module.set_gradient_accumulation_boundary(is_last)
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        self.module.backward(loss * self.world.size, scale_wrt_gas=False)

    def update(self, lr: float, max_norm: float | None, loss_scale: float) -> float:
        """DeepSpeed measures and clips the gradient, and skips the step if it is not finite."""
        self._set_lr(lr)
        self.loss_scale, self.module.optimizer.clip_grad = loss_scale, (max_norm or 0.0) * loss_scale
        self.module.step()
        return math.nan if self.module.optimizer.overflow else float(self.module.get_global_grad_norm()) / loss_scale

    def discard_gradients(self) -> None:
        """DeepSpeed clears all its buffers only in a step after a complete pass, so this takes a dummy step."""
        if not self.has_state:
            self._create_state()
            return
        # A backward pass that ran out of memory leaves gradients half reduced, and DeepSpeed waiting for the rest.
        self.module.optimizer.exit_backward()
        for weight in self.weights.values():
            weight.grad = None
        self._empty_buckets(self.module.optimizer)
        with torch.enable_grad(), self.microbatch(is_last=True):
            self.backward(self.score(self.policy.scorer.packer().pack([FILLER_ROW])).sum() * 0)
        # Even with a zero gradient and lr, a real optimizer step would decay its moving averages.
        with patch(self.optimizer, "step", lambda *_: None):
            self.module.step()

    def _create_state(self) -> None:
        """An optimizer allocates its state in its first step. This takes a dummy one, so that a resume can fill it."""
        (group,) = self.optimizer.param_groups
        decay, group["weight_decay"], group["lr"], self.loss_scale = group["weight_decay"], 0.0, 0.0, math.inf
        self.module.step()
        group["weight_decay"], self.has_state = decay, True
        for state in self.optimizer.state.values():
            state.get("step", torch.zeros(())).zero_()

    def _empty_buckets(self, zero: Any) -> None:
        for bucket in zero.ipg_buckets.values():
            bucket.clear()
        zero._release_ipg_buffers()
        zero.extra_large_param_to_reduce.clear()
        zero.params_already_reduced[:] = [False] * len(zero.params_already_reduced)

    def _unscale(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self.loss_scale != 1:
            for flat in optimizer.param_groups[0]["params"]:
                flat.grad.div_(self.loss_scale)

    def assign(self, weight: nn.Parameter, full: Tensor) -> None:
        fragments.safe_set_full_fp32_param(weight, full)
        weight.detach().copy_(full)

    def optimizer_state(self, weight: nn.Parameter) -> Iterator[tuple[str, Any]]:
        for key, value in next(iter(self.optimizer.state.values()), {}).items():
            yield key, value.clone() if value.ndim == 0 else fragments.safe_get_full_optimizer_state(weight, key)

    def assign_optimizer_state(self, weight: nn.Parameter, state: dict[str, Any]) -> None:
        for key, value in state.items():
            if value.ndim:
                fragments.safe_set_full_optimizer_state(weight, value, key)
            else:
                for flat_state in self.optimizer.state.values():
                    flat_state[key].copy_(value)


class Zero2(Zero1):
    name = "zero2"
    stage = 2


class Zero3(Zero1):
    name = "zero3"
    stage = 3

    def _move_to_device(self) -> None:
        scorer, blocks = self.policy.scorer, self.policy.blocks
        # Each call of a module is a collective, so every rank must make the same calls: a block is gathered as a unit,
        # whichever of its experts run, and an adapted head is called a fixed number of times.
        fragments.set_z3_leaf_modules(scorer, list({type(block) for block in blocks}))
        scorer.head_calls = 8
        require_input_gradients(scorer.base)
        offload = "cpu" if self.settings.cpu_offload else None
        for module in [*blocks, scorer]:
            place(module, self.world.device, torch.float32)
            deepspeed.zero.Init(module, config_dict_or_path=self._config(), remote_device=offload, dtype=torch.float32)
        for head in token_layers(scorer.base)[1:]:  # The scorer reads these weights without calling their module.
            for weight in head.parameters():
                deepspeed.zero.register_external_parameter(scorer, weight)

    def _config(self) -> dict[str, Any]:
        config = super()._config()
        zero = config["zero_optimization"]
        zero["stage3_param_persistence_threshold"] = 0
        if self.settings.cpu_offload:
            zero["offload_param"] = zero["offload_optimizer"]
        return config

    def _empty_buckets(self, zero: Any) -> None:
        for bucket in zero.ipg_buckets.values():
            bucket.clear_params()
        self.module.empty_partition_cache()

    def local(self, tensor: Tensor) -> Tensor:
        return getattr(tensor, "ds_tensor", tensor).detach()

    def full_tensor(self, tensor: Tensor) -> Tensor:
        with deepspeed.zero.GatheredParameters([tensor]):
            return tensor.detach().clone()

    def assign(self, weight: nn.Parameter, full: Tensor) -> None:
        with deepspeed.zero.GatheredParameters([weight], modifier_rank=0):
            super().assign(weight, full)
