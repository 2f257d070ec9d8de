"""Parameter groups as trace.json states them, from the settings that the user gave the optimizer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lockstep.errors import Refused
from lockstep.model import Parameter, has_class

# PyTorch's name for each kind of state, and the trace's.
_ADAM_STATE = {"exp_avg": "state/exp_avg", "exp_avg_sq": "state/exp_avg_sq"}
_MOMENTUM_STATE = {"momentum_buffer": "state/momentum"}
_KINDS = ("adamw", "adam", "sgd", "muon")

# Settings that the reference has no formula for, unless they have these values.
_FIXED = {"amsgrad": False, "maximize": False, "dampening": 0}
_FIXED_FOR_MUON = {"ns_coefficients": (3.4445, -4.775, 2.0315), "eps": 1e-7}


@dataclass(frozen=True)
class Group:
    parameters: list[Parameter]
    settings: dict[str, Any]  # The keys of a group in trace.json, but for `parameters`.
    rate: Any  # A number or a tensor: the rate of the coming update.

    @property
    def is_muon(self) -> bool:
        return bool(self.settings["optimizer"] == "muon")

    @property
    def state_kinds(self) -> dict[str, str]:
        if self.settings["optimizer"] in ("adam", "adamw"):
            return _ADAM_STATE
        return _MOMENTUM_STATE if self.settings["momentum"] else {}


def kind_of(optimizer: Any, group: Mapping[str, Any]) -> str:
    if has_class(optimizer, "Optimizer8bit"):  # Its classes have PyTorch's names, but may quantise the state.
        return f"{type(optimizer).__name__} of bitsandbytes"
    if has_class(optimizer, "FusedAdam", "DeepSpeedCPUAdam"):
        return "adamw" if optimizer.adam_w_mode else "adam"
    if has_class(optimizer, "Adam", "AdamW"):
        return "adamw" if has_class(optimizer, "AdamW") or group.get("decoupled_weight_decay") else "adam"
    if has_class(optimizer, "SGD"):
        return "sgd"
    if has_class(optimizer, "Muon") and "ns_coefficients" in group:
        return "muon"
    return type(optimizer).__name__


def stated_for(stated: Sequence[Mapping[str, Any]], count: int) -> Sequence[Mapping[str, Any]]:
    if stated and len(stated) != count:
        raise Refused(f"groups has {len(stated)} entries, but there are {count} parameter groups")
    return stated or [{}] * count


def settings_of(kind: str, given: Mapping[str, Any], stated: Mapping[str, Any]) -> dict[str, Any]:
    """`given` has PyTorch's keys. `stated` has the trace's, and wins."""
    kind = stated.get("optimizer", kind)
    if kind not in _KINDS:
        raise Refused(
            f"the optimizer is {kind}, but lockstep knows only {', '.join(_KINDS)}; if it is meant to be "
            'one of them, say so for each parameter group, as in groups=[{"optimizer": "adamw"}]'
        )
    for key, fixed in (_FIXED | (_FIXED_FOR_MUON if kind == "muon" else {})).items():
        value = given.get(key, fixed)
        if (tuple(value) if isinstance(value, list) else value) != fixed:
            raise Refused(f"the optimizer has {key}={value}, but lockstep can judge only {key}={fixed}")

    settings: dict[str, Any] = {"optimizer": kind, "weight_decay": float(given.get("weight_decay", 0))}
    if kind in ("adam", "adamw"):
        if missing := {"betas", "eps"} - {*given, *stated}:
            raise Refused(f"the optimizer has no {min(missing)}; state it in groups=[...]")
        settings["betas"] = [float(beta) for beta in given.get("betas", ())]
        settings["eps"] = float(given.get("eps", 0))
        settings["bias_correction"] = bool(given.get("bias_correction", True))
    else:
        settings["momentum"] = float(given.get("momentum", 0))
        settings["nesterov"] = bool(given.get("nesterov", kind == "muon"))
    if kind == "muon":
        method = given.get("ns_method", "standard")
        settings["ns_steps"] = int(given.get("ns_steps", 5))
        settings["ns_method"] = method
        settings["ns_precision"] = "fp16" if method == "gram" else "bf16"
        settings["shape_factor"] = given.get("adjust_lr_fn") or "original"
        if settings["shape_factor"] not in ("original", "match_rms_adamw"):
            raise Refused(f"Muon has adjust_lr_fn={given['adjust_lr_fn']}; use original or match_rms_adamw")
    return settings | dict(stated)


def changed_setting(first: list[Group], now: list[Group]) -> str | None:
    for before, after in zip(first, now, strict=True):
        for key, value in before.settings.items():
            if after.settings[key] != value:
                return f"the optimizer's {key} went from {value} to {after.settings[key]}"
    return None
