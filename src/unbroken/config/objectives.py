"""The `objective` section, whose keys depend on its name."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Discriminator, Field, Tag, field_validator, model_validator

from unbroken.config.section import (
    ByContent,
    Count,
    ForBits,
    Fraction,
    Name,
    NonNegative,
    Positive,
    Refused,
    Section,
)

_BUILT_IN = ("causal", "mlm", "dpo", "kto", "orpo", "simpo", "distill", "reward", "classify")


class CausalConfig(Section):
    name: Refused[Literal["causal"]] = "causal"
    """`causal`, `mlm`, `dpo`, `kto`, `orpo`, `simpo`, `distill`, `reward`, `classify` or `package.module:Class`."""


class MlmConfig(Section):
    name: Refused[Literal["mlm"]]
    mask_probability: Refused[Annotated[float, Field(gt=0, le=1)]] = 0.15
    """mlm: the share of tokens to predict."""
    mask_token_share: Refused[Fraction] = 0.8
    """mlm: of those, the share shown as the mask token."""
    random_token_share: Refused[Fraction] = 0.1
    """mlm: the share shown as a random token. The rest stay as they are."""
    whole_word: Refused[bool] = False
    """mlm: choose words rather than tokens."""

    @model_validator(mode="after")
    def _shares_fit(self) -> Self:
        if self.mask_token_share + self.random_token_share > 1 + 1e-9:
            raise ValueError("mask_token_share and random_token_share add up to more than 1")
        return self


class ReferenceConfig(Section):
    """The keys of every objective that compares the policy with a frozen model."""

    reference: ByContent[Name | None] = None
    """dpo, kto: anything that `model.path` takes. Defaults to the starting model."""
    reference_mode: ForBits[Literal["auto", "copy", "adapter_off", "precompute"]] = "auto"
    """dpo, kto: `copy`, `adapter_off` or `precompute`."""
    max_prompt_length: Refused[Count | None] = None
    """dpo, kto: keep only this many of a prompt's last tokens."""


class DpoConfig(ReferenceConfig):
    name: Refused[Literal["dpo"]]
    beta: Refused[Positive] = 0.1
    """dpo: the higher, the closer the policy stays to the reference."""
    loss: Refused[Literal["sigmoid", "sigmoid_norm", "hinge", "ipo", "robust", "apo_zero"]] = "sigmoid"
    """dpo: TRL's `loss_type`."""
    label_smoothing: Refused[Annotated[float, Field(ge=0, lt=0.5)]] = 0.0
    """dpo: below 0.5."""
    sft_weight: Refused[NonNegative] = 0.0
    """dpo: the weight of a next-token loss on the chosen answer."""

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
    name: Refused[Literal["kto"]]
    beta: Refused[Positive] = 0.1
    """kto: the higher, the closer the policy stays to the reference."""
    loss: Refused[Literal["kto", "apo_zero_unpaired"]] = "kto"
    """kto: TRL's `loss_type`."""
    desirable_weight: Refused[Positive] = 1.0
    """kto: the weight of a desirable example."""
    undesirable_weight: Refused[Positive] = 1.0
    """kto: the weight of an undesirable example."""


class OrpoConfig(Section):
    name: Refused[Literal["orpo"]]
    beta: Refused[Positive] = 0.1
    """orpo: the weight of the odds ratio's term, which is the paper's λ."""
    max_prompt_length: Refused[Count | None] = None
    """orpo, simpo: as for dpo."""


class SimpoConfig(Section):
    name: Refused[Literal["simpo"]]
    beta: Refused[Positive] = 2.0
    """simpo: what the mean log-probabilities are multiplied by."""
    gamma: Refused[NonNegative] = 0.5
    """simpo: the margin by which the chosen answer's reward should lead."""
    max_prompt_length: Refused[Count | None] = None


class DistillConfig(Section):
    name: Refused[Literal["distill"]]
    teacher: ByContent[Name | None] = None
    """distill: anything that `model.path` takes."""
    teacher_quantize: Refused[Literal["nf4"] | None] = None
    """distill: `nf4` holds the teacher's blocks in 4 bits."""
    beta: Refused[Fraction] = 0.0
    """distill: 0 is KL(teacher ‖ student), 1 the reverse, and between them Jensen-Shannon."""
    temperature: Refused[Positive] = 1.0
    """distill: what both models' logits are divided by."""
    sft_share: Refused[Fraction] = 0.0
    """distill: the share of the loss that is the ordinary one."""


class RewardConfig(Section):
    name: Refused[Literal["reward"]]
    center_rewards_coefficient: Refused[NonNegative] = 0.0
    """reward: the weight of the square of a pair's sum."""


class ClassifyConfig(Section):
    name: Refused[Literal["classify"]]
    labels: Refused[Annotated[list[Name], Field(min_length=2)] | None] = None
    """classify: the classes in order. Defaults to those of the model's head, or else of the training data."""
    regression: Refused[bool | Literal["auto"]] = "auto"
    """classify: `auto` regresses on fractions, or on a column `score`."""

    @field_validator("labels", mode="before")
    @classmethod
    def _are_names(cls, labels: Any) -> Any:
        if not isinstance(labels, list):
            return labels
        names = [str(each).lower() if isinstance(each, bool) else str(each) for each in labels]
        if len({name.casefold() for name in names}) < len(names):
            raise ValueError("it names a class twice")
        return names

    @model_validator(mode="after")
    def _is_one_or_the_other(self) -> Self:
        if self.labels and self.regression is True:
            raise ValueError("labels names classes, and a regression has none; set it to null")
        return self


class CustomConfig(ReferenceConfig):
    """A user's own objective, which reads any further keys as attributes."""

    model_config = ConfigDict(extra="allow")

    name: Refused[Name]

    @field_validator("name")
    @classmethod
    def _is_import_path(cls, name: str) -> str:
        if ":" not in name:
            raise ValueError(f"got {name!r}, but it should be {', '.join(_BUILT_IN)} or package.module:Class")
        return name


def _tag(section: Any) -> str:
    name = section.get("name", "causal") if isinstance(section, dict) else getattr(section, "name", "causal")
    if name in _BUILT_IN:
        return name
    return "custom"


ObjectiveConfig = Annotated[
    Annotated[CausalConfig, Tag("causal")]
    | Annotated[MlmConfig, Tag("mlm")]
    | Annotated[DpoConfig, Tag("dpo")]
    | Annotated[KtoConfig, Tag("kto")]
    | Annotated[OrpoConfig, Tag("orpo")]
    | Annotated[SimpoConfig, Tag("simpo")]
    | Annotated[DistillConfig, Tag("distill")]
    | Annotated[RewardConfig, Tag("reward")]
    | Annotated[ClassifyConfig, Tag("classify")]
    | Annotated[CustomConfig, Tag("custom")],
    Discriminator(_tag),
]
