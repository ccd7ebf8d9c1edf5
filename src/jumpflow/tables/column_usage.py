"""How each column of a table is used, for `inspect` and for checking options."""

from jumpflow.data.names import match_name
from jumpflow.data.records import KnownNames, Records
from jumpflow.tables.derived_columns import find_exclusion_reason
from jumpflow.tables.event_columns import list_response_columns, list_unreserved_columns, resolve_roles
from jumpflow.tables.event_names import find_route_column, parse_codes
from jumpflow.tables.layout import ALL_ROLES, EVENT_ROLES, SCHEDULE_ROLES
from jumpflow.tables.source import SourceTable
from jumpflow.tables.table_parsers import KEY_ROLES
from jumpflow.tables.unused_columns import is_remark_column

_LONG_ROLES = {
    "observations": ("variable", "value", "unit", "lloq", "uloq"),
    "interventions": ("amount", "rate", "name", "duration", "unit", *SCHEDULE_ROLES),
}


def describe_columns(source: SourceTable, records: Records) -> list[dict[str, str]]:
    """Return each column's `name` and `use`: a role, `covariate`, `ignored`, or `excluded` with a `reason`."""
    uses = _find_event_uses(source) if source.kind == "events" else _find_uses(source)
    rows = []
    for column in source.frame.columns:
        row = {"name": column, "use": uses[column]}
        if row["use"] == "covariate" and not match_name(column, records.covariates.columns):
            reason = find_exclusion_reason(records.notes, column)
            row |= {"use": "excluded", "reason": reason} if reason else {"use": "name"}  # It names a dose's route.
        if not (source.has_default_id and row["use"] == "id"):
            rows.append(row)
    return rows + [{"name": column, "use": "ignored"} for column in source.ignored_columns]


def list_variable_names(source: SourceTable) -> list[str]:
    """Return the names that the variables of `source` can have, without parsing its readings."""
    if source.kind == "observations":
        if column := source.find_column("variable"):
            return source.get_text(column).drop_nulls().unique(maintain_order=True).to_list()
        return [column for column, use in _find_uses(source).items() if use == "variable"]
    if source.kind != "events":
        return []
    source = resolve_roles(source, KnownNames())
    column = source.find_column("dvid") or source.find_column("cmt")
    codes = parse_codes(source, column).drop_nulls().unique(maintain_order=True).to_list() if column else []
    return codes if source.find_column("dvid") else [*list_response_columns(source), *(f"cmt {code}" for code in codes)]


def _find_roles(source: SourceTable, roles: tuple[str, ...]) -> dict[str, str]:
    """Return the first of `roles` that each column has."""
    return {column: role for role in reversed(roles) if (column := source.find_column(role))}


def _find_event_uses(source: SourceTable) -> dict[str, str]:
    source = resolve_roles(source, KnownNames())
    return (
        dict.fromkeys(source.frame.columns, "ignored")
        | _find_roles(source, ("id", "time", *EVENT_ROLES, *ALL_ROLES))
        | dict.fromkeys(list_unreserved_columns(source), "covariate")
        | dict.fromkeys(list_response_columns(source), "dv")
        | dict.fromkeys(filter(None, [find_route_column(source)]), "name")
    )


def _find_uses(source: SourceTable) -> dict[str, str]:
    columns = source.frame.columns
    if source.kind == "static":
        return dict.fromkeys(columns, "covariate") | _find_roles(source, ("id",))
    roles = _find_roles(source, ("time", *KEY_ROLES, *_LONG_ROLES[source.kind]))
    if {"variable", "amount", "rate"} & set(roles.values()):
        return dict.fromkeys(columns, "ignored") | dict.fromkeys(source.mapped_columns, "filter") | roles
    use = "variable" if source.kind == "observations" else "intervention"
    uses = {column: "ignored" if is_remark_column(source, column) else use for column in columns}
    return uses | _find_roles(source, ("time", *KEY_ROLES, "unit"))
