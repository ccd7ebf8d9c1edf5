"""Options for reading tables, and the TOML mapping files that store them."""

import math
import re
import tomllib
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from pathlib import Path
from typing import Any, Self

from jumpflow.atomic_write import PathLike
from jumpflow.errors import JumpflowError, cite_parameter

SCHEDULE_ROLES = ("end", "frequency", "interval", "count")
ROLES = ("id", "date", "time", "variable", "value", "name", "amount", "rate", "duration", "label")
EVENT_ROLES = ("dv", "amt", "dur", "evid", "mdv", "cmt", "dvid", "ii", "addl", "ss", "steady", "cens", "lloq", "limit")
INPUT_KINDS = ("observations", "interventions", "static", "events")
TABLE_KINDS = (*INPUT_KINDS, "labels", "query", "plan")
READING_KINDS = {"observations", "events"}
_OPTIONAL_ROLES = ("unit", "uloq", *SCHEDULE_ROLES)
ALL_ROLES = ROLES + EVENT_ROLES + _OPTIONAL_ROLES
_HEADER_ALIASES = {
    "unit": ["units"],
    "end": ["end time", "end_time", "endtime", "stop", "stop time", "stop_time", "stoptime"],
    "time": ["date"],
}
_EVENT_HEADER_ALIASES = {
    "id": ["subject"],
    "amt": ["amount"],
    "dur": ["tinf", "duration"],
    "cmt": ["adm"],
    "dvid": ["ytype"],
    "cens": ["blq"],
}
_ENTRY_KEYS = ["files", "called", "keep", "where", "sheet", "ignore", "optional", "constant_unit", "format"]
_FORMATS = ("carelink", "sdtm")
_BUILTIN_MAPPING_DIRECTORY = Path(__file__).with_name("mappings")
COLUMN_LIST_OPTIONS = ("ignore", "categories", "covariates")
_LIST_OPTIONS = {"missing", "optional_keys", *COLUMN_LIST_OPTIONS}
LIMIT_OPTIONS = ("lloq", "uloq")


@dataclass(frozen=True)
class FileMapping:
    """How to read the files that match a pattern as one kind of table.

    Attributes:
        files: A pattern of file names. `*` matches any text, and `{id}` matches the id of all of a file's rows.
        columns: Headers by role.
        constant_name: `called` in a mapping file: the name of the only variable or intervention in the files.
        keep: The only variables, interventions or covariates to read from a wide table, as `{name: header}`.
        where: A row is read only if each of these columns has one of the listed texts.
        sheet: The sheet of a workbook.
        ignore: Columns to leave out. `*` stands for all that have no role.
        is_optional: `optional` in a mapping file: skip the entry where its files, columns or rows are absent.
        constant_unit: The unit of every value, amount or rate in the files.
        limits: `lloq` and `uloq`, where the entry gives them as numbers.
        format: The name of a format whose conventions need code: `carelink` or `sdtm`.
    """

    kind: str
    files: str
    columns: dict[str, str] = field(default_factory=dict)
    constant_name: str | None = None
    keep: dict[str, str] = field(default_factory=dict)
    where: dict[str, list[str]] = field(default_factory=dict)
    sheet: str | None = None
    ignore: list[str] = field(default_factory=list)
    is_optional: bool = False
    constant_unit: str | None = None
    limits: dict[str, float] = field(default_factory=dict)
    format: str | None = None

    @classmethod
    def from_entry(cls, kind: str, entry: dict[str, Any]) -> Self:
        """Build the mapping from a `[[kind]]` entry of a mapping file, whose keys are roles and options."""
        _check_keys([key for key in entry if key not in ALL_ROLES], [*_ENTRY_KEYS, *ROLES], f"[[{kind}]]")
        limits = {name: entry[name] for name in LIMIT_OPTIONS if _is_finite_number(entry.get(name))}
        columns = _split_date_and_time({key: entry[key] for key in entry if key in ALL_ROLES and key not in limits})
        files, keep, ignore = entry.get("files", "*"), entry.get("keep", {}), _ensure_list(entry.get("ignore", []))
        keep = {header: header for header in keep} if isinstance(keep, list) else keep
        where = {header: list(map(str, _ensure_list(texts))) for header, texts in entry.get("where", {}).items()}
        texts = [files, *columns.values(), *keep.values(), *ignore]
        texts += [entry.get(key, "") for key in ("called", "sheet", "constant_unit")]
        if not all(isinstance(text, str) for text in texts) or "/" in files:
            raise JumpflowError(f"In [[{kind}]], write headers and names in quotes, and `files` without a directory.")
        if not isinstance(is_optional := entry.get("optional", False), bool):
            raise JumpflowError(f"In [[{kind}]], `optional` is true or false, not {is_optional!r}.")
        if (format_name := entry.get("format")) not in (None, *_FORMATS):
            raise JumpflowError(f"In [[{kind}]], `format` is {' or '.join(_FORMATS)}, not {format_name!r}.")
        return cls(
            kind,
            files,
            columns,
            constant_name=entry.get("called"),
            keep=keep,
            where=where,
            sheet=entry.get("sheet"),
            ignore=ignore,
            is_optional=is_optional,
            constant_unit=entry.get("constant_unit"),
            limits=limits,
            format=format_name,
        )

    @property
    def headers(self) -> list[str]:
        """The columns that the entry reads."""
        return [*self.columns.values(), *self.keep.values(), *self.where]

    @property
    def description(self) -> str:
        """The entry as a message cites it."""
        return f"the mapping's [[{self.kind}]] entry" + (f" for {self.constant_name!r}" if self.constant_name else "")

    def match_file_name(self, name: str) -> re.Match[str] | None:
        """Match `name` against `files`. If the pattern has `{id}`, the match has the group `id`."""
        pattern = re.escape(self.files).replace(r"\*", ".*?").replace(r"\{id\}", "(?P<id>.+)", 1)
        return re.fullmatch(pattern, name, re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    """Options for reading tables. A fitted model stores those that it was fitted with.

    Attributes:
        columns: Column names by role: `{"id": "Subject"}`, or `{"interventions.time": "start"}` for one kind of table.
        missing: Texts that mean "not measured", besides an empty cell, `NA`, `N/A`, `NaN`, `null` and `.`.
        categories: Covariates that are categorical although their values are numbers.
        time_unit: With dates, the time unit of rates (default: hour). With numbers, the unit of the times.
        date_order: `dmy`, `mdy` or `ymd`, for dates such as 01/02/2024.
        timezone: The zone of times without a UTC offset, such as `Europe/London`.
        decimal: `.` or `,`, for numbers such as 1,234.
        ignore: Columns to exclude from every table.
        exports: How to read files, by their names. `Layout.read` loads them from a mapping file.
        covariates: Columns to use as covariates although they would be excluded, such as a copy of the response.
        lloq: The lower limit of quantification by variable, for cells such as `BLQ` and `Low`. The key `""` applies
            to every variable.
        uloq: The upper limit, likewise, for cells such as `High`.
        units: The units that readings, doses and covariates are converted to, as `{"interventions.drug": "mg"}`.
            By default, the most frequent in the tables.
        optional_keys: The keys, as `option_keys` lists them, of the options that may match nothing in a call's tables.
        is_legacy: Whether columns without a role are skipped, as they were for models in file formats 1 and 2.
    """

    columns: dict[str, str] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    categories: list[str] = field(default_factory=list)
    time_unit: str | None = None
    date_order: str | None = None
    timezone: str | None = None
    decimal: str | None = None
    ignore: list[str] = field(default_factory=list)
    exports: list[FileMapping] = field(default_factory=list)
    covariates: list[str] = field(default_factory=list)
    lloq: dict[str, float] = field(default_factory=dict)
    uloq: dict[str, float] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)
    optional_keys: list[str] = field(default_factory=list, repr=False, compare=False)
    is_legacy: bool = field(default=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for key in self.columns:
            kind, _, role = key.rpartition(".")
            if role not in ALL_ROLES or kind not in ("", *TABLE_KINDS):
                parameter = cite_parameter("columns")
                raise JumpflowError(f"{parameter}: {key!r} is not a role. Use one of {', '.join(ALL_ROLES)}.")
        if self.date_order not in (None, "dmy", "mdy", "ymd"):
            raise JumpflowError(f"{cite_parameter('date_order')} is dmy, mdy or ymd, not {self.date_order!r}.")
        if self.decimal not in (None, ".", ","):
            raise JumpflowError(f"{cite_parameter('decimal')} is '.' or ',', not {self.decimal!r}.")
        for key in self.units:
            if key.partition(".")[0] not in ("observations", "interventions", "covariates"):
                forms = "'observations.NAME', 'interventions.NAME' or 'covariates.NAME'"
                raise JumpflowError(f"units: write {key!r} as {forms}.")
        for name in LIMIT_OPTIONS:
            if not isinstance(limits := getattr(self, name), dict) or not all(map(_is_finite_number, limits.values())):
                example = cite_parameter(name, {"glucose": 40})
                raise JumpflowError(
                    f"{cite_parameter(name)} needs a number by variable, like {example}, not {limits!r}."
                )

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """Read a mapping file.

        Args:
            path: A TOML file. Its top-level keys are the attributes of `Layout`, and its `[[observations]]`,
                `[[interventions]]`, `[[static]]`, `[[events]]` and `[[labels]]` entries describe files.
                Or the name of a built-in mapping: `carelink`, `dexcom-clarity`, `libreview` or `sdtm`.

        Returns:
            The file's options, with its entries as `exports`.

        Raises:
            JumpflowError: If the file cannot be read, is not TOML, or has an unknown key or an invalid value.
        """
        try:
            document = tomllib.loads(_locate_mapping_file(Path(path)).read_text("utf-8-sig"))
            option_names = [option.name for option in fields(cls) if option.compare and option.name != "exports"]
            _check_keys(list(document), [*option_names, *TABLE_KINDS], "the top level")
            options = {name: _convert_option(name, value) for name, value in document.items() if name in option_names}
            entries = [(kind, entry) for kind in TABLE_KINDS for entry in _ensure_list(document.get(kind, []))]
            return cls(**options, exports=[FileMapping.from_entry(kind, entry) for kind, entry in entries])
        except JumpflowError as error:
            raise JumpflowError(f"{path}: {error.template}") from error
        except (OSError, ValueError) as error:
            raise JumpflowError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
        except (AttributeError, TypeError) as error:
            message = "`columns`, `where` and each kind of table need key-value pairs, such as a = 'b'."
            raise JumpflowError(f"{path}: {message}") from error

    @property
    def missing_texts(self) -> list[str]:
        """`missing`, trimmed and in lower case."""
        return [text.strip().lower() for text in self.missing]

    def list_headers(self, kind: str, role: str) -> list[str]:
        """Return the headers that can have `role` in a table of `kind`, in order of precedence."""
        if self.is_legacy and kind in INPUT_KINDS and role in ("date", *_OPTIONAL_ROLES):
            defaults = []
        else:
            defaults = [role, *(_EVENT_HEADER_ALIASES if kind == "events" else _HEADER_ALIASES).get(role, [])]
        return [name for name in (self.columns.get(f"{kind}.{role}"), self.columns.get(role), *defaults) if name]

    @property
    def option_keys(self) -> list[str]:
        """One key for each option that must match a column, a variable or a file."""
        return [
            *(format_option_key("columns", item) for item in self.columns.items()),
            *(format_option_key(option, name) for option in COLUMN_LIST_OPTIONS for name in getattr(self, option)),
            *(format_option_key(option, item) for option in LIMIT_OPTIONS for item in getattr(self, option).items()),
            *(format_option_key("exports", mapping) for mapping in self.exports),
        ]

    def make_options_optional(self) -> "Layout":
        """Return this layout as a fitted model stores it, since later calls may have fewer tables and columns."""
        return replace(self, optional_keys=self.option_keys)

    def merge_with(self, other: "Layout | None") -> "Layout":
        """Return this layout overridden by the options set in `other`. Dictionaries and lists of texts are united."""
        overrides = {name: value for name, value in vars(other or self).items() if value}
        for name in overrides.keys() & {"columns", "units", *LIMIT_OPTIONS}:
            overrides[name] = getattr(self, name) | overrides[name]
        for name in overrides.keys() & _LIST_OPTIONS:
            overrides[name] = list(dict.fromkeys([*getattr(self, name), *overrides[name]]))
        return Layout(**vars(self) | overrides)


def format_option_key(option: str, value: object) -> str:
    """Return the key of one value of `option`, for `Layout.optional_keys`."""
    return f"{option}={value!r}"


def _locate_mapping_file(path: Path) -> Path:
    """Return `path` if it is a file, or else the built-in mapping that it names."""
    if path.is_file() or path.suffix:
        return path
    builtin_paths = {file.stem: file for file in sorted(_BUILTIN_MAPPING_DIRECTORY.glob("*.toml"))}
    if (name := str(path).lower()) not in builtin_paths:
        raise JumpflowError(f"it is neither a file nor a built-in mapping: {', '.join(builtin_paths)}.")
    return builtin_paths[name]


def _ensure_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _split_date_and_time(columns: dict[str, Any]) -> dict[str, Any]:
    """Replace `time = [date_header, time_header]` with the roles `date` and `time`."""
    if not isinstance(headers := columns.get("time"), list):
        return columns
    if len(headers) != 2:
        raise JumpflowError(f"time = {headers} needs two headers: the date's, then the time of day's.")
    return columns | {"date": headers[0], "time": headers[1]}


def _convert_option(name: str, value: Any) -> Any:
    """Convert a TOML value to the type of the `Layout` field `name`."""
    if name in ("columns", "units"):
        return {role: str(header) for role, header in _split_date_and_time(value).items()}
    if name in LIMIT_OPTIONS:
        return value if isinstance(value, dict) else {"": value}
    return list(map(str, _ensure_list(value))) if name in _LIST_OPTIONS else str(value)


def _check_keys(keys: list[str], valid_keys: list[str], location: str) -> None:
    if unknown_keys := [key for key in keys if key not in valid_keys]:
        raise JumpflowError(f"{unknown_keys[0]!r} is not a key of {location}. Use {', '.join(valid_keys)}.")
