"""Reading a study from a recipe's name, a TOML file or a mapping, with errors that name the line and the key."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias, get_args

from pydantic import BaseModel, ValidationError

from prunelab.errors import PrunelabError, explained, unknown
from prunelab.study.objects import Objects
from prunelab.study.spec import Spec
from prunelab.training import TrainingOptions

RECIPES = Path(__file__).with_name("recipes")
MOST_BYTES = 2**20
# Finding a line takes a parse for each line before it.
MOST_LINES_SEARCHED = 1000

# The keys and indices that lead to a value, as in ("methods", 0, "name").
Place: TypeAlias = Sequence[str | int]
StudyLike: TypeAlias = str | PathLike[str] | Mapping[str, Any]


def recipe_names() -> list[str]:
    return sorted(file.stem for file in RECIPES.glob("*.toml"))


@dataclass(frozen=True)
class StudyFile:
    """A study as it was written. Relative paths start from `folder`, which a recipe does not have."""

    name: str
    content: Mapping[str, Any]
    text: str = ""
    folder: Path | None = None
    objects: Objects = field(default_factory=Objects)

    @classmethod
    def open(cls, study: StudyLike) -> "StudyFile":
        if isinstance(study, Mapping):
            objects = Objects()
            return cls("study", objects.taken_from(study), folder=Path(), objects=objects)
        path = Path(study).expanduser()
        folder: Path | None = path.parent
        if not path.is_file():
            if path.suffix or len(path.parts) > 1:
                raise PrunelabError(f"There is no study file {path}.")
            if path.name.lower() not in recipe_names():
                raise unknown("recipe", path.name, recipe_names())
            path, folder = RECIPES / f"{path.name.lower()}.toml", None
        if path.stat().st_size > MOST_BYTES:
            raise PrunelabError(f"{path} is larger than {MOST_BYTES:,} bytes, so it is not a study file.")
        with explained(f"Cannot read {path}", "A study is a TOML file in UTF-8."):
            text = path.read_text(encoding="utf-8-sig")
            return cls(str(study), tomllib.loads(text), text, folder)

    @property
    def profiles(self) -> dict[str, Mapping[str, Any]]:
        profiles = self.content.get("profiles", {})
        if not isinstance(profiles, dict) or not all(isinstance(each, dict) for each in profiles.values()):
            raise PrunelabError(f"{self.describe(['profiles'], None)}: Write each profile as a table, [profiles.NAME].")
        return profiles

    def profile(self, name: str | None) -> str | None:
        """Check a profile's name and return it. The first in the file is the default."""
        if name is not None and name not in self.profiles:
            raise PrunelabError(f"{self.name}: {unknown('profile', name, self.profiles)}")
        return name or next(iter(self.profiles), None)

    def spec(self, profile: str | None) -> Spec:
        """Validate the study, with the profile's keys in the place of the file's own."""
        own = self.profiles[profile] if profile else {}
        replaced = {"profiles"} | ({"steps", "epochs"} if {"steps", "epochs"} & own.keys() else set())
        try:
            return Spec.model_validate({key: self.content[key] for key in self.content.keys() - replaced} | dict(own))
        except ValidationError as error:
            # A misspelt key also leaves one missing, and says more.
            problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
            raise PrunelabError(f"{self.describe(problem['loc'], profile)}: {_in_words(problem)}") from None

    @contextmanager
    def at(self, profile: str | None, *place: str | int) -> Iterator[None]:
        """Put the place in the file before the message of any `PrunelabError` that is raised within this."""
        try:
            yield
        except PrunelabError as error:
            raise PrunelabError(f"{self.describe(place, profile)}: {error}") from error

    def describe(self, place: Place, profile: str | None) -> str:
        if profile and place and place[0] in self.profiles[profile]:
            place = ("profiles", profile, *place)
        written, value = _follow(self.content, place)
        if not written:
            return self.name
        keys = "".join(f"[{key + 1}]" if isinstance(key, int) else f".{key}" for key in written).removeprefix(".")
        line = self._line(written, value)
        return f"{self.name}, line {line} ({keys})" if line else f"{self.name} ({keys})"

    def _line(self, place: Place, value: Any) -> int | None:
        """Find a place's line. tomllib keeps no positions, so this parses ever longer starts of the file."""
        lines, before = self.text.split("\n")[:MOST_LINES_SEARCHED], 0
        clue = value if isinstance(place[-1], int) and isinstance(value, str) else str(place[-1])
        for end in range(1, len(lines) + 1):
            with suppress(tomllib.TOMLDecodeError):
                if _follow(tomllib.loads("\n".join(lines[:end])), place)[0] == place:
                    return next((n + 1 for n in range(before, end) if clue in lines[n]), before + 1)
                before = end
        return None


def _follow(content: Any, place: Place) -> tuple[Place, Any]:
    """Return as much of a place as is written, and the value there. Shorthands leave out indices and keys."""
    written: list[str | int] = []
    for key in place:
        if key in (content if isinstance(content, Mapping) else range(len(content))):
            written.append(key)
            content = content[key]
        if not isinstance(content, Mapping | list):
            break
    return written, content


def _in_words(problem: Any) -> str:
    place = problem["loc"]
    if problem["type"] == "missing":
        return f"The key {place[-1]} is missing."
    if problem["type"] == "extra_forbidden":
        valid = list(_section(place[:-1]).model_fields) + ["profiles"] * (len(place) == 1)
        if place[-1] in TrainingOptions.model_fields and "training" in valid:
            return f"{place[-1]} belongs in the table training."
        return str(unknown("key", place[-1], valid))
    if problem["type"] == "literal_error" and isinstance(problem["input"], str):
        return str(unknown("value", problem["input"], problem["ctx"]["expected"].split("'")[1::2]))
    reason = problem["msg"].removeprefix("Value error, ")
    return f"{reason[0].upper()}{reason[1:]}."


def _section(place: Place) -> type[BaseModel]:
    def within(annotation: Any) -> Iterator[type[BaseModel]]:
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            yield annotation
        for argument in get_args(annotation):
            yield from within(argument)

    section: type[BaseModel] = Spec
    for key in place:
        if isinstance(key, str):
            section = next(within(section.model_fields[key].annotation))
    return section
