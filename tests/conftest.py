import gc
import logging
import os
import sys
import tempfile

import jax
import pytest
from servers import build_tank_tables, start_server
from support import fit_perturbed_model

import jumpflow as jf
from jumpflow.cli import app, main
from jumpflow.core.devices import configure_cpu_devices
from jumpflow.models.registry import FORECASTERS
from jumpflow.simulators.doc_examples import simulate_dosing

# Each differs from a model of the `model` fixture only in its flow, which test_models and test_released_models check.
FLOW_VARIANTS = {"imode-decay", "gru-dt", "gru-decay", "ode-rnn"}
MODEL_NAMES = [*(name for name in FORECASTERS if name not in FLOW_VARIANTS), "equations", "state-space", "average"]
GROUP_BY_FIXTURE = {
    "titration_model": "titration",
    "demo_directory": "titration",
    "default": "imode",
    "drug_server": "server",
    "plant_server": "server",
}
# In descending order of duration. They start first, so that the short groups balance the workers at the end.
SLOW_GROUPS = [
    "imode",
    "titration",
    "server",
    "test_released_models",
    "test_population",
    "test_classifier",
    "test_scale",
    "test_docs",
    "test_state_space",
    "test_models",
    "test_whatif",
    "test_cde",
    "ncde",
]
# Level 1 takes up to half as long again to compile, but unoptimised programs run several times slower.
OPTIMIZED_GROUPS = {
    "imode",
    "server",
    "titration",
    "test_classifier",
    "test_control",
    "test_docs",
    "test_population",
    "test_released_models",
    "test_report_diagnostics",
    "test_simulation",
    "test_state_space",
    "test_time_of_day",
    "test_whatif",
}

configure_cpu_devices()


def pytest_configure(config):
    """The workers, and the processes that tests start, inherit these environment variables."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:  # One cache for the run, separate from the user's.
        cache_directory = tempfile.TemporaryDirectory()
        config.add_cleanup(cache_directory.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache_directory.name
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    # XLA's optimisation level is 0, or 1 where `pytest_runtest_setup` enables optimisations.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    # The workers occupy the cores, so further BLAS threads would only spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(200_000)  # Tracing creates many long-lived objects.


def pytest_sessionfinish():
    gc.freeze()  # Otherwise pytest and the interpreter traverse every traced program several times on exit.


def choose_xdist_group(item):
    """Return the group of the fitted model that `item` uses, or else the name of its module."""
    if name := getattr(getattr(item, "callspec", None), "params", {}).get("model"):
        return "imode" if name in ("equations", "state-space", "average") else name
    groups = (group for fixture, group in GROUP_BY_FIXTURE.items() if fixture in item.fixturenames)
    return next(groups, item.module.__name__)


def get_xdist_group(item):
    return item.get_closest_marker("xdist_group").args[0]


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Keep the tests that share a fitted model on one worker, and schedule the slow groups first."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(choose_xdist_group(item)))
    yield
    ranks = {group: rank for rank, group in enumerate(SLOW_GROUPS)}
    items.sort(key=lambda item: ranks.get(get_xdist_group(item), len(ranks)))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    jax.config.update("jax_disable_most_optimizations", get_xdist_group(item) not in OPTIMIZED_GROUPS)


@pytest.fixture(scope="session", params=MODEL_NAMES)
def model(request):
    return fit_perturbed_model(request.param)


@pytest.fixture(scope="session")
def default():
    return fit_perturbed_model("imode")


@pytest.fixture(scope="session")
def demo_directory(tmp_path_factory):
    """The output directory that `jumpflow demo` writes."""
    directory = tmp_path_factory.mktemp("demo")
    app(["demo", "--out", str(directory)], standalone_mode=False)
    return directory


@pytest.fixture(scope="session")
def titration_model(demo_directory):
    return jf.load(demo_directory / "model.jumpflow")


@pytest.fixture(scope="session")
def drug_server():
    """A compartment model of an oral drug, with the patients 61 to 63."""
    study = simulate_dosing()
    model = jf.Forecaster(model="compartment", time_unit="h", verbose=False).fit(**study.train)
    with start_server(model, {"events": study.test["events"]}) as server:
        yield server


@pytest.fixture(scope="session")
def plant_server():
    """A state-space model of a tank whose log has dates, with the runs of `build_tank_tables(1)`."""
    model = jf.Forecaster(model="state-space", horizon="30min", time_unit="min", verbose=False)
    with start_server(model.fit(**build_tank_tables(0)), build_tank_tables(1)) as server:
        yield server


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Run the command line in a temporary directory. Returns the exit status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("jumpflow"), "handlers", [])

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["jumpflow", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command
