"""The command line."""

import argparse
import io
import os
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pandas as pd

import panelglm as pg
from panelglm._cli import arguments as flags
from panelglm._cli.output import as_csv, as_json, describe
from panelglm._families import get_family
from panelglm._files import FileOptions, read_with
from panelglm._files.fitted import are_words, read_like
from panelglm._formula import parse, plan
from panelglm._formula.frame import BUILT_IN
from panelglm._formula.recipe import plan_for
from panelglm._formula.syntax import column_names
from panelglm._formula.table import open_table
from panelglm._kernels import SIMD
from panelglm._many.origins import with_response
from panelglm._results.new_rows import known_strata

_DEMO = {
    "pooled": "union ~ wage + married",
    "conditional": "union ~ wage + married + strata(nr)",
    "random intercept": "union ~ wage + married + (1 | nr)",
    "hybrid": "union ~ within(wage) + between(wage) + married + (1 | nr)",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status: 0, or 2 for bad input."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = flags.make_parser().parse_args(argv)
        with warnings.catch_warnings(record=True) as caught, _reading_standard_input(arguments):
            warnings.simplefilter("always", pg.PanelGLMWarning)
            text = {"fit": _fit, "predict": _predict, "demo": _demo}[arguments.command](arguments)
        for message in dict.fromkeys(str(warning.message) for warning in caught):
            print(f"panelglm: warning: {flags.in_flags(message)}", file=sys.stderr)
        print(text, flush=True)
    except BrokenPipeError:  # as under `head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (pg.PanelGLMError, OSError) as error:
        print(f"panelglm: {flags.in_flags(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


@contextmanager
def _reading_standard_input(arguments: argparse.Namespace) -> Iterator[None]:
    """Through a file, since the readers go over their input more than once."""
    if getattr(arguments, "file", None) != "-":
        yield
        return
    if sys.stdin is None or sys.stdin.isatty():
        raise pg.PanelGLMError("- reads standard input; pipe delimited text in, or name a file.")
    with tempfile.TemporaryDirectory() as folder:
        arguments.file = os.path.join(folder, "input")
        with open(arguments.file, "wb") as copy:
            shutil.copyfileobj(sys.stdin.buffer, copy)
        try:
            yield
        except pg.PanelGLMError as error:
            raise pg.PanelGLMError(str(error).replace(arguments.file, "Standard input")) from None


def _columns(arguments: argparse.Namespace, options: dict[str, Any]) -> tuple[str, ...] | None:
    """Those that the model reads, so that faults in the others do not matter."""
    asked = get_family(arguments.family).formula_options
    if parse(arguments.formula).has_dot:
        return None
    given = plan.PlanOptions(
        **asked,
        nominal=options.get("nominal"),
        dispformula=options.get("dispformula"),
        weights=options.get("weights"),
        clusters=options.get("cluster", ()),
        panel=options.get("panel"),
    )
    formula = arguments.formula
    if arguments.responses:
        formula = with_response(arguments.responses[0], parse(formula).right.label)
    columns = plan_for(formula, open_table({}), given).columns
    return *columns, *(arguments.by or ()), *(arguments.responses or ())


def _fit(arguments: argparse.Namespace) -> str:
    if any("\udc80" <= letter <= "\udcff" for letter in arguments.formula):
        raise pg.PanelGLMError(
            f"The formula is not {sys.getfilesystemencoding()} text, which is this terminal's "
            "encoding; set LC_ALL=C.UTF-8 or PYTHONUTF8=1."
        )
    options = flags.given(arguments, flags.MODEL)
    # Only the file can say whether a:b is one column or two.
    clusters = [own for own in options.get("cluster", ()) if ":" in own]
    either = (*clusters, *(name for own in clusters for name in plan.cluster_columns(own)))
    columns = _columns(arguments, options)
    reading = FileOptions(
        columns=columns and (*columns, *clusters),
        optional=(*BUILT_IN, *either),
        **flags.given(arguments, flags.FILE),
    )
    data = read_with(arguments.file, reading)
    data.index += 1  # messages cite rows by their label, and people count from one
    if arguments.save and os.path.realpath(arguments.save) == os.path.realpath(arguments.file):
        raise pg.PanelGLMError("--save would replace the data file; give the fit another name.")
    many = {
        name: list(dict.fromkeys(own))
        for name in ("by", "responses")
        if (own := getattr(arguments, name))
    }
    fitter: Any = pg.fit_many if many else pg.fit
    fit = fitter(arguments.formula, data, arguments.family, **many, **options)
    report = (_report_many if many else _report_one)(fit, arguments.format)
    if arguments.save is not None:
        fit.save(arguments.save)
    return report


def _report_one(fit: pg.Fit, format: str) -> str:
    if format == "text":
        return str(fit.summary())
    return as_csv(fit.tidy().reset_index()) if format == "csv" else as_json(describe(fit))


def _report_many(fits: Any, format: str) -> str:
    errors = fits.error.dropna()
    if len(errors) == len(fits.error):
        raise pg.PanelGLMError(f"Every fit failed. For {errors.index[0]}: {errors.iloc[0]}")
    for key, error in errors.items():
        warnings.warn(f"No fit for {key}: {error}", pg.PanelGLMWarning, stacklevel=1)
    if format == "json":
        by_term = {name: getattr(fits, name).T for name in ("coef", "se", "p_value")}
        names = ("loglik", "nobs", "converged", "error")
        return as_json(by_term | {name: getattr(fits, name) for name in names})
    if format == "csv":
        return as_csv(fits.tidy().reset_index(allow_duplicates=True))
    with pd.option_context("display.unicode.east_asian_width", True):
        return str(fits.tidy().to_string())


def _rows_to_predict(fit: Any, arguments: argparse.Namespace, keep: list[str]) -> pd.DataFrame:
    """With ids and levels spelt as the fit knows them."""
    single = isinstance(fit, pg.Fit)
    recipe, by = (fit._fitted.recipe, ()) if single else (fit._origin.recipe, fit._origin.by)
    needed = (*column_names(*recipe.plan.predictor_inputs), *keep, *by)
    # Prediction does without a response, weights or random groups, and says if it needs others.
    reading = FileOptions(
        columns=(*recipe.columns, *by, *keep),
        optional=tuple(name for name in recipe.columns if name not in needed),
        **flags.given(arguments, flags.FILE),
    )
    levels = recipe.known_levels()
    if single and (strata := known_strata(fit._fitted)) and recipe.plan.strata:
        levels |= _plain_levels({recipe.plan.strata.name: strata.labels}, recipe.columns)
    elif not single:  # its fits may each have their own levels, so text is taken as written
        worded = [name for name, own in levels.items() if are_words(own)]
        reading = replace(reading, text=(*reading.text, *worded))
        keys = {name: fit.coef.index.get_level_values(k).unique() for k, name in enumerate(by)}
        dated = {n: own for n, own in levels.items() if isinstance(own[0], str) and n not in worded}
        levels = dated | _plain_levels(keys, by)
    data = read_like(arguments.file, reading, levels)
    data.index += 1
    return data


def _plain_levels(labels: dict[str, Any], columns: Sequence[str]) -> dict[str, Sequence[Any]]:
    found = {name: own.tolist() for name, own in labels.items() if name in columns}
    return {name: own for name, own in found.items() if type(own[0]) in (str, int, float)}


def _predict(arguments: argparse.Namespace) -> str:
    fit, asked = pg.load(arguments.model), flags.given(arguments, flags.PREDICTION)
    if not isinstance(fit, pg.Fit) and (spare := set(asked) - {"type", "effects"}):
        raise pg.PanelGLMError(f"{spare.pop()}= is for one fit, but this file holds a batch.")
    keep = list(dict.fromkeys(arguments.keep))
    data = _rows_to_predict(fit, arguments, keep)
    predicted = fit.predict(data, **asked)
    if getattr(arguments, "type", None) == "class":
        predicted = predicted.convert_dtypes()  # a missing row would otherwise make 1 into 1.0
    if isinstance(predicted, pd.Series):
        predicted = predicted.to_frame("prediction")
    predicted.columns = [
        ":".join(map(str, c)) if isinstance(c, tuple) else str(c) for c in predicted.columns
    ]
    if clash := set(keep) & set(predicted.columns):
        raise pg.PanelGLMError(f"--keep {clash.pop()} has the name of a column of predictions.")
    frame = pd.concat([data[keep], predicted], axis=1)
    if arguments.format == "json":
        return as_json({name: column.tolist() for name, column in frame.items()})
    return as_csv(frame)


def _demo(arguments: argparse.Namespace) -> str:
    males = pg.dataset("males")
    lines = [f"Union membership of {males['nr'].nunique()} men over {len(males):,} rows, by logit"]
    for name, formula in _DEMO.items():
        start = time.perf_counter()
        fit = pg.fit(formula, males, "binomial")
        lines += ["", f"{name}: {formula}  ({1e3 * (time.perf_counter() - start):.1f} ms)"]
        lines += [f"  {term:14}{b:10.5f}  (se {fit.se[term]:.5f})" for term, b in fit.coef.items()]
        lines += [f"  {f'sd({g})':14}{c.iloc[0, 0] ** 0.5:10.5f}" for g, c in fit.re_cov.items()]
    return "\n".join([*lines, "", f"SIMD build in use: {SIMD}"])
