"""The `objective` section, whose keys depend on its name."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Discriminator, Field, Tag, field_validator, model_validator

from unbroken.config.section import Count, Fraction, Name, NonNegative, Positive, Section

_BUILT_IN = ("causal", "mlm", "dpo", "kto")


class CausalConfig(Section):
    name: Literal["causal"] = "causal"


class MlmConfig(Section):
    name: Literal["mlm"]
    mask_probability: Annotated[float, Field(gt=0, le=1)] = 0.15
    mask_token_share: Fraction = 0.8
    random_token_share: Fraction = 0.1
    whole_word: bool = False

    @model_validator(mode="after")
    def _shares_fit(self) -> Self:
        if self.mask_token_share + self.random_token_share > 1 + 1e-9:
            raise ValueError("mask_token_share and random_token_share add up to more than 1")
        return self


class ReferenceConfig(Section):
    """The keys of every objective that compares the policy with a frozen model."""

    reference: Name | None = None
    reference_mode: Literal["auto", "copy", "adapter_off", "precompute"] = "auto"
    max_prompt_length: Count | None = None


class DpoConfig(ReferenceConfig):
    name: Literal["dpo"]
    beta: Positive = 0.1
    loss: Literal["sigmoid", "sigmoid_norm", "hinge", "ipo", "robust", "apo_zero"] = "sigmoid"
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    sft_weight: NonNegative = 0.0

    @field_validator("loss", mode="before")
    @classmethod
    def _sums_over_pairs(cls, loss: Any) -> Any:
        if loss in ("aot", "aot_pair", "aot_unpaired"):
            raise ValueError(f"{loss} sorts the pairs of a micro-batch, so it would depend on how the batch is split")
        return loss

    @model_validator(mode="after")
    def _smoothing_applies(self) -> Self:
        if self.label_smoothing and self.loss not in ("sigmoid", "sigmoid_norm", "robust"):
            raise ValueError(f"label_smoothing has no meaning for the {self.loss} loss; set it to 0")
        return self


class KtoConfig(ReferenceConfig):
    name: Literal["kto"]
    beta: Positive = 0.1
    loss: Literal["kto", "apo_zero_unpaired"] = "kto"
    desirable_weight: Positive = 1.0
    undesirable_weight: Positive = 1.0


class CustomConfig(ReferenceConfig):
    """A user's own objective, which reads any further keys as attributes."""

    model_config = ConfigDict(extra="allow")

    name: Name

    @field_validator("name")
    @classmethod
    def _is_import_path(cls, name: str) -> str:
        if ":" not in name:
            raise ValueError(f"got {name!r}, but it should be {', '.join(_BUILT_IN)} or package.module:Class")
        return name


def _tag(section: Any) -> str:
    name = section.get("name", "causal") if isinstance(section, dict) else getattr(section, "name", "causal")
    return name if name in _BUILT_IN else "custom"


ObjectiveConfig = Annotated[
    Annotated[CausalConfig, Tag("causal")]
    | Annotated[MlmConfig, Tag("mlm")]
    | Annotated[DpoConfig, Tag("dpo")]
    | Annotated[KtoConfig, Tag("kto")]
    | Annotated[CustomConfig, Tag("custom")],
    Discriminator(_tag),
]
