"""The base class and value types that every section of a recipe shares."""

import sys
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

MAX_COUNT = 2**63 - 1  # of anything that torch or NumPy counts


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        ser_json_inf_nan="constants",  # in a mapping of any values, which would store null
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )


def _not_a_bool(value: object) -> object:
    # pydantic would read `true` as 1.
    if isinstance(value, bool):
        raise ValueError(f"expected a number, got {str(value).lower()}")
    return value


def _whole(value: object) -> object:
    # pydantic would refuse 1e30 as text that it cannot parse, whatever the key's own limit is.
    return int(value) if isinstance(value, float) and value.is_integer() else _not_a_bool(value)


def _fits_a_float(value: int) -> int:
    if value > sys.float_info.max:
        raise ValueError(f"is over the limit of {sys.float_info.max:.3g}")
    return value


def _printable(name: str) -> str:
    if not name.strip() or not name.isprintable():
        raise ValueError(f"a name must be printable and not blank, got {name!r:.100}")
    return name


def expanded(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise ValueError(f"{path.parts[0]} is no user's home folder") from None


_NUMBER = BeforeValidator(_not_a_bool)
_INTEGER = BeforeValidator(_whole)
FITS_A_FLOAT = AfterValidator(_fits_a_float)  # for an integer with no limit that is divided

PositiveInt = Annotated[int, Field(gt=0), _INTEGER]
NonNegativeInt = Annotated[int, Field(ge=0), _INTEGER]
Count = Annotated[PositiveInt, Field(le=MAX_COUNT)]
PositiveFloat = Annotated[float, Field(gt=0), _NUMBER]
NonNegativeFloat = Annotated[float, Field(ge=0), _NUMBER]
Proportion = Annotated[float, Field(ge=0, lt=1), _NUMBER]
UserPath = Annotated[Path, AfterValidator(expanded)]
Name = Annotated[str, AfterValidator(_printable)]
