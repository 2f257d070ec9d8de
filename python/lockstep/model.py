"""The user's model without its wrappers: parameter names, and what lockstep needs to recompute it."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

import torch

from lockstep.errors import Refused

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")
_PEFT_WRAPPERS = re.compile(r"^base_model\.model\.|(?<=\.)base_layer\.")
_LORA_FACTOR = re.compile(r"\.(lora_[AB])\.[^.]+\.weight$")


@dataclass(frozen=True, eq=False)
class Parameter:
    name: str
    tensor: torch.Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape. ZeRO-3 leaves an empty placeholder in the model."""
        return tuple(getattr(self.tensor, "ds_shape", self.tensor.shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_quantised(self) -> bool:
        return not self.tensor.is_floating_point() or self.tensor.element_size() < 2


def has_class(value: object, *names: str) -> bool:
    """Like isinstance, for classes of packages that need not be installed."""
    return any(base.__name__ in names for base in type(value).__mro__)


def _wrapped(module: Any) -> Any:
    if has_class(module, "OptimizedModule"):
        return module._orig_mod
    return module.module if has_class(module, "DistributedDataParallel", "DeepSpeedEngine") else None


class Model:
    def __init__(self, outermost: torch.nn.Module) -> None:
        if not isinstance(outermost, torch.nn.Module):
            raise Refused(f"the model is a {type(outermost).__name__}, but must be a torch.nn.Module")
        self.layers: list[Any] = [outermost]  # From the outermost wrapper to the model itself.
        while (inner := _wrapped(self.layers[-1])) is not None:
            self.layers.append(inner)
        self.module = self.layers[-1]
        self._is_peft = has_class(self.module, "PeftModel")
        self.base = self.module.get_base_model() if self._is_peft else self.module
        # A hook inside compiled code would split its graph, and could change its arithmetic.
        compiled = [layer for layer in self.layers if has_class(layer, "OptimizedModule")]
        self.entry = compiled[0] if compiled else self.module
        self.is_compiled = any(
            has_class(module, "OptimizedModule") or getattr(module, "_compiled_call_impl", None)
            for module in outermost.modules()
        )
        self.is_causal = has_class(self.base, "PreTrainedModel") and any(
            base.__name__.endswith(("ForCausalLM", "LMHeadModel")) for base in type(self.base).__mro__
        )

        self._by_id: dict[int, Parameter] = {}
        for path, tensor in self.module.named_parameters():
            if torch.nn.parameter.is_lazy(tensor):
                raise Refused(f"{path} has no shape yet; run the model once before recording")
            self._by_id[id(tensor)] = Parameter(self.name_of(path), tensor)

    @property
    def device(self) -> torch.device:
        devices = (parameter.tensor.device for parameter in self._by_id.values())
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    def name_of(self, path: str) -> str:
        """A parameter's or module's name in transformers, from its path in the wrapped model."""
        name = _WRAPPERS.sub("", f"{path}.")[:-1]
        if not self._is_peft:
            return name
        name = _PEFT_WRAPPERS.sub("", name)
        return _LORA_FACTOR.sub(r".\1.weight", name) if len(self.module.peft_config) == 1 else name

    def parameters(self) -> list[Parameter]:
        return list(self._by_id.values())

    def find(self, tensor: torch.Tensor) -> Parameter:
        if id(tensor) not in self._by_id:
            raise Refused(
                f"the optimizer has a parameter of shape {list(tensor.shape)} that the model lacks; pass "
                "all that is trained in one torch.nn.ModuleList, and make the optimizer after sharding"
            )
        return self._by_id[id(tensor)]

    def config(self) -> dict[str, Any] | None:
        if not self.is_causal:
            return None
        # Python reads and writes Infinity, which is not JSON.
        config: dict[str, Any] = json.loads(self.base.config.to_json_string(False), parse_constant=str)
        return config

    def lora(self) -> dict[str, float]:
        """The scaling of each linear module that has a LoRA adapter."""
        return {
            self.name_of(path): float(*module.scaling.values())
            for path, module in self.module.named_modules()
            if has_class(module, "LoraLayer") and len(module.scaling) == 1
        }

    def gap(self) -> str | None:
        """Why the weights and config.json do not describe this model, if they do not."""
        if not self.is_causal:
            return "the model is not a causal language model of transformers"
        if any(parameter.is_quantised for parameter in self.parameters()):
            return "the model has quantised weights"
        if self._is_peft and self.module.active_peft_config.is_prompt_learning:
            return "the model has a learned prompt"
        for path, module in self.module.named_modules():
            if has_class(module, "BaseTunerLayer", "AuxiliaryTrainingWrapper") and not (
                self._is_peft and _is_plain_lora(module)
            ):
                return f"{self.name_of(path)} has an adapter other than one plain LoRA on a linear module"
        return None


def _is_plain_lora(module: Any) -> bool:
    return (
        has_class(module, "LoraLayer")
        and type(module.base_layer) is torch.nn.Linear
        and len(module.scaling) == 1
        and not (module.merged or module.disable_adapters or getattr(module, "lora_variant", None))
        and all(factor.bias is None for factor in module.lora_B.values())
    )
