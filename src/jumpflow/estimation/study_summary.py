"""What a drug study's records suggest before any fit: the roles of its variables, and orders of magnitude."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from jumpflow.data.records import DoseMode, Records
from jumpflow.models.mechanistic.library import Disposition, Response

MIN_SUBJECTS = 4
MAX_VARIABLES = 4
MAX_INTERVENTIONS = 4
MAX_READINGS_PER_SUBJECT = 200
_WEIGHT_NAME = re.compile(r"(wt|wgt|wght|weight|bw|tbw|bwt|body ?_?weight)([ _]?\(?(kg|g|lb)\)?)?", re.IGNORECASE)


@dataclass(frozen=True)
class StudySummary:
    records: Records

    @cached_property
    def doses(self) -> pl.DataFrame:
        return self.records.sorted_doses.filter(pl.coalesce("amount", "rate") != 0).sort("id", "time")

    @cached_property
    def readings(self) -> pl.DataFrame:
        """The readings, with the time `since_dose`, which is null before the first, and the total `given` so far."""
        length = (pl.col("end") - pl.col("time")).fill_null(self.span)
        doses = self.doses.select(
            "id", dose_time="time", given=pl.col("amount").fill_null(pl.col("rate") * length).cum_sum().over("id")
        )
        joined = self.records.readings.sort("id", "time").join_asof(
            doses, left_on="time", right_on="dose_time", by="id", allow_exact_matches=False, check_sortedness=False
        )
        return joined.with_columns(since_dose=pl.col("time") - pl.col("dose_time"))

    @cached_property
    def span(self) -> float:
        """The median time from a subject's first record to its last."""
        times = pl.concat([table.select("id", "time") for table in (self.records.readings, self.doses)])
        return float(np.median(times.group_by("id").agg(pl.col("time").max() - pl.col("time").min())["time"])) or 1.0

    @cached_property
    def variable_names(self) -> list[str]:
        """The variables, the most frequently read first."""
        return (
            self.readings.group_by("variable")
            .len()
            .sort("len", "variable", descending=[True, False])["variable"]
            .to_list()
        )

    @cached_property
    def concentration_names(self) -> list[str]:
        """The variables that may be concentrations, the most plausible first.

        They are not negative, and are near 0 before the first dose or else, if never read then, rise with the amount
        given and fall with the time since a dose.
        """
        scores = {}
        for name in self.variable_names:
            before = self._get_undosed_values(name)
            rows = self.readings.filter(variable=name).drop_nulls("since_dose")
            after = rows["value"].to_numpy()
            if not (after > 0).any() or np.quantile(after, 0.03) < -0.02 * after.max() or np.mean(after > 0) < 0.5:
                continue
            if after.min() < 0 and np.quantile(after, 0.1) > 0.2 * np.median(after):
                continue  # Noise makes a concentration negative only if it is often near 0. This may be a logarithm.
            if len(before):
                scores[name] = 3.0 if np.abs(before).mean() < 0.1 * after.mean() else -np.inf
            elif np.log(after[after > 0]).std() > 0.25:
                correlations = (
                    pl.corr("value", other, method="spearman").fill_nan(0).alias(other)
                    for other in ("given", "since_dose")
                )
                scores[name] = float(np.subtract(*rows.select(correlations).fill_null(0).row(0)))
        return sorted((name for name, score in scores.items() if score > -0.2), key=lambda name: -scores[name])

    def is_role_ambiguous(self, variable: str) -> bool:
        """Return whether a further one of `concentration_names` could also be a response to the first."""
        return variable in self.concentration_names[1:] and not len(self._get_undosed_values(variable))

    def _get_undosed_values(self, variable: str) -> np.ndarray:
        has_history = pl.col("id").is_in(self.records.steady_states["id"].implode())
        return self.readings.filter(pl.col("since_dose").is_null(), ~has_history, variable=variable)["value"].to_numpy()

    @property
    def is_drug_study(self) -> bool:
        """Whether several subjects received few kinds of dose, and a concentration was measured."""
        subject_count = self.readings["id"].n_unique()
        return bool(
            subject_count >= MIN_SUBJECTS
            and len(self.readings) <= MAX_READINGS_PER_SUBJECT * subject_count
            and len(self.variable_names) <= MAX_VARIABLES
            and 0 < self.doses["name"].n_unique() <= MAX_INTERVENTIONS
            and self.doses.select((pl.coalesce("amount", "rate") > 0).all()).item()
            and self.concentration_names
        )

    @property
    def weight_name(self) -> str | None:
        """The covariate that its name marks as body weight."""
        columns = (
            column
            for column in self.records.covariates
            if column.dtype.is_numeric() and _WEIGHT_NAME.fullmatch(column.name)
        )
        return next(
            (
                column.name
                for column in columns
                if column.count() and (column > 0).all() and column.drop_nulls().n_unique() > 1
            ),
            None,
        )

    def propose_disposition(self, variable: str | None, suffix: str) -> Disposition:
        """Return one compartment, with first-order absorption of impulses."""
        rows = (self.readings if variable is None else self.readings.filter(variable=variable)).drop_nulls("since_dose")
        early, late = np.quantile(rows["since_dose"], [0.1, 0.9]) if len(rows) else (self.span / 10, self.span)
        volume, concentration = 1.0, float(np.median(rows["given"])) if len(rows) else 1.0
        if variable is not None:
            peaks = (
                rows.filter(pl.col("value") > 0)
                .group_by("id")
                .agg(ratio=(pl.col("given") / pl.col("value")).min(), peak=pl.col("value").max())
            )
            volume = float(np.median(peaks["ratio"]))
            concentration = float(np.median(peaks["peak"]))
        kinds = self.doses.group_by("name").agg(
            is_impulse=pl.col("amount").is_not_null().mean() > 0.5,
            is_modelled=(pl.col("mode") == DoseMode.MODELLED).any(),
            count=pl.len(),
        )
        kinds = kinds.sort("count", "name", descending=[True, False])
        return Disposition(
            variable,
            suffix,
            {
                name: "first-order" if is_impulse else "direct"
                for name, is_impulse in kinds.select("name", "is_impulse").rows()
            },
            tuple(kinds.filter("is_modelled")["name"]),
            volume,
            elimination_rate=1.5 / max(late, self.span / 2),
            absorption_rate=max(1.5 / early, 10 / max(late, self.span / 2)),
            concentration=concentration,
        )

    def propose_response(self, variable: str, suffix: str, driver: Disposition) -> Response:
        rows = self.readings.filter(variable=variable)
        values = rows["value"].to_numpy()
        before = rows.filter(pl.col("since_dose").is_null())["value"].to_numpy()
        earliest = rows.filter(pl.col("time") == pl.col("time").min().over("id"))["value"]
        baseline = float(np.median(before if len(before) else earliest))
        is_positive, spread = bool(values.min() >= 0 and baseline > 0), float(values.std()) or 1.0
        return Response(
            variable,
            suffix,
            driver.suffix,
            -1,
            "effect compartment",
            is_positive,
            baseline,
            spread,
            2 * driver.elimination_rate,
            driver.concentration / 3,
        )
