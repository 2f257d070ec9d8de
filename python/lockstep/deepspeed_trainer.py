"""A DeepSpeed engine, at ZeRO stages 0 to 3."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from lockstep import ranks, zero_layout
from lockstep.errors import Refused
from lockstep.groups import Group, kind_of, settings_of, stated_for
from lockstep.hooks import intercept
from lockstep.model import Model, Parameter, has_class
from lockstep.options import Options
from lockstep.trainer import Listener, Piece, Scaling, Trainer, coarsest, type_name

_TYPE_SPELLINGS = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32", "float": "fp32"}

# Sections and switches under which state is out of reach, or the maths is not the reference's.
_UNSUPPORTED = (
    "zero_optimization.zenflow",
    "zero_optimization.reflow",
    "zero_optimization.zero_quantized_weights",
    "zero_optimization.zero_quantized_nontrainable_weights",
    "zero_optimization.zero_quantized_gradients",
    "zero_optimization.offload_optimizer.super_offload",
    "optimizer.params.per_head_muon",
    "compile.deepcompile",
    "amp.enabled",
)
_MUON_DEFAULTS = {"momentum": 0.95, "ns_method": "gram"}
_AUXILIARY_DEFAULTS = {"betas": (0.9, 0.95), "eps": 1e-10}


def _without_auto(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_auto(item) for key, item in value.items() if item != "auto"}


def _is_for_muon(parameter: Parameter) -> bool:
    return len(parameter.shape) >= 2 and not any(
        word in parameter.name.lower() for word in ("embed", "lm_head")
    )


class DeepSpeedTrainer(Trainer):
    def __init__(self, model: Model, engine: Any, options: Options) -> None:
        super().__init__(model, options)
        self._engine = engine
        self._config = _without_auto(json.loads(json.dumps(engine._config._param_dict, default=str)))
        self._refuse_unsupported()
        self._handed: Scaling | None = None
        self._stage = int(engine.zero_optimization_stage())
        version = sys.modules["deepspeed"].__version__
        self.producer = f"deepspeed {version} ZeRO-{self._stage}, torch {torch.__version__}"
        self.accumulation = int(engine.gradient_accumulation_steps())
        self.clip = max(0.0, float(engine.gradient_clipping()))
        self.weight_copies = 1 if self._stage == 3 else ranks.count()

    def _get(self, path: str, default: Any = None) -> Any:
        value = self._config
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return default if value is None else value

    def _refuse_unsupported(self) -> None:
        engine = self._engine
        for path in _UNSUPPORTED:
            if self._get(path, False) is not False and self._get(f"{path}.enabled") is not False:
                raise Refused(f"DeepSpeed's {path} cannot be recorded; turn it off for the recording")
        for part in "offload_optimizer", "offload_param":
            if self._get(f"zero_optimization.{part}.device") == "nvme":
                raise Refused(f"state on NVMe cannot be recorded; set zero_optimization.{part}.device to cpu")
        if (
            has_class(engine, "PipelineEngine")
            or engine.has_moe_layers
            or engine.dp_world_size != ranks.count()
            or getattr(engine, "sequence_parallel_size", 1) > 1
            or self._get("zero_optimization.mics_shard_size", 0) > 0
        ):
            raise Refused(
                "DeepSpeed's pipeline, tensor, sequence and expert parallelism and MiCS cannot be recorded; "
                "record a job that uses only ZeRO"
            )
        if getattr(engine, "basic_optimizer", None) is None:
            raise Refused(
                "the DeepSpeed engine has no optimizer; give it one, in its config or in initialize"
            )

    def watch(self, listener: Listener, hooks: ExitStack) -> None:
        intercept(hooks, self._engine, "backward", self._backward)
        intercept(hooks, self._engine, "step", partial(self._step, listener))

    def _backward(self, original: Callable[..., Any], loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        divisor = self.accumulation if kwargs.get("scale_wrt_gas", True) else None
        self._handed = Scaling(self._loss_scale(), loss, divisor)
        try:
            return original(loss, *args, **kwargs)
        finally:
            self._handed = None

    def _step(self, listener: Listener, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        engine = self._engine
        if (
            self._get("managed_gradient_accumulation", True)
            and not engine.is_gradient_accumulation_boundary()
        ):
            return original(*args, **kwargs)
        listener.before_update()
        scaler = self._autocast_scaler()
        scale, skips = self._loss_scale(), engine.skipped_steps
        result = original(*args, **kwargs)
        skipped = engine.skipped_steps > skips or (scaler is not None and self._loss_scale() < scale)
        # Without clipping the norm steers nothing, and some wrappers leave it at 0 or stale.
        if self.clip and not skipped:
            listener.clipped(None, engine.get_global_grad_norm())
        listener.after_update(skipped)
        return result

    def _autocast_scaler(self) -> Any:
        return getattr(self._engine, "torch_autocast_z0_gradscaler", None) or getattr(
            self._engine.optimizer, "torch_autocast_gradscaler", None
        )

    def _loss_scale(self) -> Any:
        wrapper = self._engine.optimizer
        if scaler := self._autocast_scaler():
            return scaler.get_scale()
        if not self._engine.fp16_enabled():
            return None
        if getattr(wrapper, "custom_loss_scaler", False):
            return wrapper.external_loss_scale
        return getattr(wrapper, "loss_scale_config", wrapper).cur_scale

    def scaling(self) -> Scaling:
        return self._handed or Scaling(self._loss_scale(), None, self.accumulation)

    def groups(self) -> list[Group]:
        """The config says which optimizer is meant. The live groups add the rates and per-group settings."""
        basic = self._engine.basic_optimizer
        named = None if self._engine.client_optimizer else self._get("optimizer.type", "").lower()
        members: dict[tuple[int, str], list[Parameter]] = {}
        for place in zero_layout.places(self._engine.optimizer):
            parameter = self.model.find(place.tensor)
            if named == "muon":
                kind = "muon" if _is_for_muon(parameter) else self._adam_kind()
            elif named in ("adam", "adamw"):
                kind = "adamw" if named == "adamw" else self._adam_kind()
            else:
                kind = kind_of(basic, basic.param_groups[place.group])
            members.setdefault((place.group, kind), []).append(parameter)

        groups = []
        for (index, kind), stated in zip(members, stated_for(self.options.groups, len(members)), strict=True):
            given = basic.param_groups[index]
            if named == "muon":
                given = self._muon_half(given, kind == "muon")
            groups.append(Group(members[index, kind], settings_of(kind, given, stated), given["lr"]))
        return groups

    def _adam_kind(self) -> str:
        return "adamw" if self._get("optimizer.params.adam_w_mode", True) else "adam"

    def _muon_half(self, live: dict[str, Any], is_muon: bool) -> dict[str, Any]:
        """DeepSpeed ignores some of Muon's settings, and may put a matrix in the other half."""
        asked = self._get("optimizer.params", {})
        defaults = _MUON_DEFAULTS if is_muon else _AUXILIARY_DEFAULTS
        keys = [*defaults, "weight_decay", *(["nesterov", "ns_steps"] if is_muon else [])]
        rate = asked.get("muon_lr" if is_muon else "adam_lr", asked.get("lr", 0.02 if is_muon else 3e-4))
        half = {**defaults, "lr": rate, **{key: asked[key] for key in keys if key in asked}}
        if live["use_muon"] == is_muon:
            half |= {key: live[key] for key in ("lr", "weight_decay")}
        return half

    def weight(self, parameter: Parameter) -> Iterator[Piece]:
        tensor = parameter.tensor
        if hasattr(tensor, "ds_tensor"):
            begin, count = zero_layout.stage3_range(tensor)
            yield Piece("weight", parameter, tensor.ds_tensor[:count], begin)
        else:
            yield Piece("weight", parameter, tensor, owner=ranks.rank())

    def state(self, groups: list[Group]) -> Iterator[Piece]:
        wrapper = self._engine.optimizer
        optimizers = [self._engine.basic_optimizer, getattr(wrapper, "backup_optimizer", None)]
        group_of = {parameter: group for group in groups for parameter in group.parameters}
        for place in zero_layout.places(wrapper):
            parameter = self.model.find(place.tensor)
            group = group_of[parameter]
            tensors = {"master": place.master} if place.tensor.element_size() == 2 else {}
            state = {k: v for o in optimizers if o for k, v in o.state.get(place.master, {}).items()}
            # ZeRO keeps Muon's momentum in the gradients' type and scale, so the reference carries it.
            if not (group.is_muon and self._stage > 0):
                tensors |= {kind: state.get(key) for key, kind in group.state_kinds.items()}
            for kind, tensor in tensors.items():
                if tensor is not None and place.count > 0:
                    values = tensor.detach().reshape(-1)[place.offset : place.offset + place.count]
                    yield Piece(kind, parameter, values, place.begin)

    def starting_state(self, groups: list[Group]) -> Iterator[Piece]:
        matrices = {p for group in groups if group.is_muon and self._stage > 0 for p in group.parameters}
        if matrices and self._loss_scale() is not None:
            raise Refused("ZeRO keeps Muon's momentum loss-scaled; record from the first update, or in bf16")
        wrapper = self._engine.optimizer
        for place in zero_layout.places(wrapper):
            parameter = self.model.find(place.tensor)
            momentum = self._engine.basic_optimizer.state.get(place.master, {}).get("momentum_buffer")
            if parameter in matrices and place.count > 0:
                if momentum is None:
                    raise Refused(
                        f"ZeRO holds no momentum for {parameter.name}; record from the first update"
                    )
                offset = zero_layout.momentum_offset(wrapper, place)
                yield Piece("state/momentum", parameter, momentum[offset : offset + place.count], place.begin)

    def applied_updates(self) -> int:
        return int(self._engine.global_steps - self._engine.skipped_steps)

    def is_accumulating(self) -> bool:
        engine = self._engine
        managed = self._get("managed_gradient_accumulation", True)
        counts = managed and engine._is_gradient_accumulation_boundary is None
        return bool(counts and engine.micro_steps % self.accumulation)

    def _type(self, path: str, default: str) -> str:
        name = self._get(path, default).lower().removeprefix("torch.")
        return str(_TYPE_SPELLINGS.get(name, name))

    def types(self, autocast: str | None) -> dict[str, str]:
        stored = type_name(self._engine.get_data_types()[0])
        bf16 = "bf16" if "bf16" in self._config else "bfloat16"
        section = bf16 if stored == "bf16" else stored
        narrow_master = self._get(f"{section}.{stored}_master_weights_and_grads")
        sent = [self._type("communication_data_type", stored)]
        if autocast and self._get("torch_autocast.enabled"):
            sent.append(autocast)  # DeepSpeed documents that linear layers then travel in this type.
        return {
            "compute": autocast or stored,
            "accumulate": self._type("data_types.grad_accum_dtype", stored),
            "reduce": coarsest(sent),
            "master": stored if narrow_master else "fp32",
            "state": "bf16" if stored == "bf16" and self._get(f"{bf16}.bf16_optimizer_states") else "fp32",
        }

    def header(self) -> dict[str, Any]:
        header: dict[str, Any] = {"unused": "zero", "deepspeed": self._config}
        if self._get("gradient_allreduce_op") == "sum":
            header["gradient_factor"] = ranks.count()
        if self._engine.fp16_enabled():
            fixed = self._get("fp16.loss_scale", 0)
            header["loss_scaling"] = {
                "dynamic": not fixed,
                "initial": fixed or 2.0 ** self._get("fp16.initial_scale_power", 16),
                "window": self._get("fp16.loss_scale_window", 1000),
                "hysteresis": self._get("fp16.hysteresis", 2),
                "consecutive_hysteresis": self._get("fp16.consecutive_hysteresis", False),
                "minimum": self._get("fp16.min_loss_scale", 1),
            }
        return header
