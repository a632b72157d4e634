"""The base class and value types that every section of a recipe shares."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )


def _not_a_bool(value: object) -> object:
    # pydantic would read `true` as 1.
    if isinstance(value, bool):
        raise ValueError(f"expected a number, got {str(value).lower()}")
    return value


def _printable(name: str) -> str:
    if not name.strip() or not name.isprintable():
        raise ValueError(f"a name must be printable and not blank, got {name!r}")
    return name


def expanded(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise ValueError(f"{path.parts[0]} is no user's home folder") from None


_NUMBER = BeforeValidator(_not_a_bool)

PositiveInt = Annotated[int, Field(gt=0), _NUMBER]
NonNegativeInt = Annotated[int, Field(ge=0), _NUMBER]
PositiveFloat = Annotated[float, Field(gt=0), _NUMBER]
NonNegativeFloat = Annotated[float, Field(ge=0), _NUMBER]
Proportion = Annotated[float, Field(ge=0, lt=1), _NUMBER]
UserPath = Annotated[Path, AfterValidator(expanded)]
Name = Annotated[str, AfterValidator(_printable)]
