"""The estimators with default settings, beside a tuned SVM, boosting and xRFM.

For the figures of another commit, run this with a checkout of it first in PYTHONPATH.
`--only` may name any set in the directory: one whose `y` holds floats is a regression.
"""

import contextlib
import io
import resource
import time
import warnings

import harness
import numpy as np
from harness import duration, geometric_mean, header, row
from scipy.stats import spearmanr
from sklearn import ensemble, metrics, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_digits, make_friedman1
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.preprocessing import StandardScaler

from rbf_torch.sklearn import RBFClassifier, RBFRegressor

CLASSIFICATION = ["letter", "satimage", "dna", "usps"]
REGRESSION = ["concrete", "energy", "power", "kin8nm", "california", "protein"]
# The SVM's grid is searched on at most this many rows. That flatters its fitting time.
GRID_ROWS = 4000


def splits(options, name):
    """Training rows, their targets, test rows and theirs: up to five of the published splits."""
    data = harness.dataset(options, name)
    x, y = data["X"], data["y"].ravel()
    if "X_test" in data:
        yield x, y, data["X_test"], data["y_test"].ravel()
        return
    for test in (
        data["test_indices"][: options.splits] if "test_indices" in data else [slice(0, None, 5)]
    ):
        is_test = np.zeros(len(x), dtype=bool)
        is_test[test] = True
        yield x[~is_test], y[~is_test], x[is_test], y[is_test]


def timed(function, *arguments):
    """The result, and the CPU time of all threads: the SVM can use only one."""
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def error(predicted, y, classifies):
    return 100 * np.mean(predicted != y) if classifies else np.sqrt(np.mean((predicted - y) ** 2))


def ours(x, y, x_test, y_test, classifies, **options):
    model, fit = timed(
        (RBFClassifier if classifies else RBFRegressor)(random_state=0, **options).fit, x, y
    )
    predicted, predict = timed(model.predict, x_test)
    result = {"error": error(predicted, y_test, classifies), "fit": fit, "predict": predict}
    if classifies:
        return result | {"log loss": metrics.log_loss(y_test, model.predict_proba(x_test))}
    std = model.predict(x_test, return_std=True)[1]
    return result | {"coverage": np.mean(abs(predicted - y_test) <= 1.6449 * std)}


def standardized(x, y, x_test, y_test, classifies):
    scaler = StandardScaler().fit(x.astype(float))
    mean, unit = (0, 1) if classifies else (y.mean(), y.std())
    y, y_test = (part if classifies else (part - mean) / unit for part in (y, y_test))
    return (
        scaler.transform(x.astype(float)),
        y,
        scaler.transform(x_test.astype(float)),
        y_test,
        unit,
    )


def svm_search(blank, n_features):
    grid = {"C": [1, 10, 100], "gamma": np.array([0.25, 1, 4, 16]) / n_features}
    return GridSearchCV(blank, grid, cv=3, refit=False)


def tuned_svm(x, y, x_test, y_test, classifies, grid_rows=GRID_ROWS):
    x, y, x_test, y_test, unit = standardized(x, y, x_test, y_test, classifies)
    blank = svm.SVC(cache_size=2000) if classifies else svm.SVR(cache_size=2000)
    rows = np.random.default_rng(0).permutation(len(x))[:grid_rows]
    search, searching = timed(svm_search(blank, x.shape[1]).fit, x[rows], y[rows])
    model, fit = timed(blank.set_params(**search.best_params_).fit, x, y)
    predicted, predict = timed(model.predict, x_test)
    result = {
        "error": unit * error(predicted, y_test, classifies),
        "fit": searching + fit,
        "predict": predict,
    }
    if classifies:
        fits = (
            CalibratedClassifierCV(model, method=m, cv=3, ensemble=False).fit(x, y)
            for m in ("sigmoid", "temperature")
        )
        result["log loss"] = min(
            metrics.log_loss(y_test, fit.predict_proba(x_test)) for fit in fits
        )
    return result


def boosting(x, y, x_test, y_test, classifies):
    kind = (
        ensemble.HistGradientBoostingClassifier
        if classifies
        else ensemble.HistGradientBoostingRegressor
    )
    model, fit = timed(kind(random_state=0).fit, x, y)
    return {"error": error(model.predict(x_test), y_test, classifies), "fit": fit}


def by_xrfm(x, y, x_test, y_test, classifies):
    from xrfm import xRFM

    x, y, x_test, y_test, unit = standardized(x, y, x_test, y_test, classifies)
    labels, index = np.unique(y, return_inverse=True)
    parts = train_test_split(
        x.astype("f4"), index if classifies else y.astype("f4"), test_size=0.15, random_state=0
    )
    model = xRFM(device="cpu", verbose=False)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        _, fit = timed(model.fit, parts[0], parts[2], parts[1], parts[3])
        predicted = np.ravel(model.predict(x_test.astype("f4")))
    return {
        "error": unit * error(labels[predicted] if classifies else predicted, y_test, classifies),
        "fit": fit,
    }


def averaged(method, options, name, **settings):
    results = [
        method(*split, split[1].dtype.kind != "f", **settings) for split in splits(options, name)
    ]
    return {key: np.mean([result[key] for result in results]) for key in results[0]}


def table(method, **settings):
    def section(options):
        header("set", "error", "fit", "predict", "log loss, or coverage of 90% intervals")
        errors = []
        for name in options.only or CLASSIFICATION + REGRESSION:
            result = averaged(method, options, name, **settings)
            times = [duration(result[key]) if key in result else "" for key in ("fit", "predict")]
            extra = result.get("log loss", result.get("coverage"))
            row(name, f"{result['error']:.4g}", *times, "" if extra is None else f"{extra:.3f}")
            errors.append(result["error"])
        row("geometric mean", f"{geometric_mean(errors):.4g}")

    return section


def mnist(options):
    print(averaged(ours, options, "mnist", n_centers=1000))


def small(options):
    x, y = make_friedman1(500, noise=0.5, random_state=0)
    pixels, digits = (part[:500] for part in load_digits(return_X_y=True))
    fits = {
        "500 × 10, regression": lambda: RBFRegressor(random_state=0).fit(x, y),
        "500 × 64, ten classes": lambda: RBFClassifier(random_state=0).fit(pixels, digits),
    }
    for name, seconds in harness.race(fits, rounds=1)[0].items():
        print(f"{name}: {duration(seconds)}")


def compute_branin(u):
    a, b = 15 * u[:, 0] - 5, 15 * u[:, 1]
    valley = b - 5.1 * (a / (2 * np.pi)) ** 2 + 5 * a / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def compute_ishigami(u):
    a, b, c = np.pi * (2 * u.T - 1)
    return np.sin(a) * (1 + 0.1 * c**4) + 7 * np.sin(b) ** 2


def compute_borehole(u):
    low = np.array([0.05, 100, 63070, 990, 63.1, 700, 1120, 9855])
    high = np.array([0.15, 50000, 115600, 1110, 116, 820, 1680, 12045])
    radius, reach, upper, upper_head, lower, lower_head, length, conductivity = (
        low + u * (high - low)
    ).T
    logarithm = np.log(reach / radius)
    resistance = 1 + 2 * length * upper / (logarithm * radius**2 * conductivity) + upper / lower
    return 2 * np.pi * upper * (upper_head - lower_head) / (logarithm * resistance)


def compare_surrogates(options):
    header("function", "error over a Gaussian process's", "coverage", "rank correlation of std")
    cases = (compute_branin, 40, 2), (compute_ishigami, 200, 3), (compute_borehole, 200, 8)
    for function, row_count, feature_count in cases:
        results = []
        for rng in map(np.random.default_rng, range(options.splits)):
            x, x_test = rng.random((row_count, feature_count)), rng.random((1000, feature_count))
            y, y_test = function(x), function(x_test)
            mean, std = RBFRegressor(random_state=0).fit(x, y).predict(x_test, return_std=True)
            kernel = 1.0 * kernels.RBF([0.2] * feature_count, (0.02, 1e3))
            peer = GaussianProcessRegressor(
                kernel, normalize_y=True, n_restarts_optimizer=1, random_state=0
            )
            ratio = error(mean, y_test, False) / error(
                peer.fit(x, y).predict(x_test), y_test, False
            )
            errors = abs(mean - y_test)
            results.append((ratio, np.mean(errors < 1.6449 * std), spearmanr(std, errors)[0]))
        row(function.__name__, *(f"{geometric_mean(values):.2f}" for values in zip(*results)))


def measure_many_outputs(options):
    header("rows, with 5,000 outputs", "fit", "peak memory")
    rng = np.random.default_rng(0)
    for row_count in (3000, 12_000):
        x = rng.normal(size=(row_count, 8)).astype("f4")
        y = np.sin(x @ rng.normal(size=(8, 5000)).astype("f4") / 3)
        _, seconds = timed(RBFRegressor(solver="lstsq", random_state=0).fit, x, y)
        peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        row(f"{row_count:,}", duration(seconds), f"{peak_bytes / 1e9:.1f} GB")


def greedy(options):
    header("test RMSE with 30 centres", "greedy", "K-means")
    for name in harness.selected(options, REGRESSION):
        split = next(splits(options, name))
        fits = (
            ours(*split, False, n_centers=30, centers=c, solver="lstsq")
            for c in ("greedy", "kmeans")
        )
        row(name, *(f"{fit['error']:.4g}" for fit in fits))


def novelty(options):
    x, y = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(x, y, random_state=0)
    models = (RBFClassifier(random_state=0).fit(x[y != d], y[y != d]) for d in range(10))
    scores = [metrics.roc_auc_score(y_test == d, m.novelty(x_test)) for d, m in enumerate(models)]
    print(f"AUROC for a held-out digit: mean {np.mean(scores):.3f}, least {min(scores):.3f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    harness.run(
        __doc__,
        small=small,
        ours=table(ours),
        closed_form=table(ours, solver="lstsq"),
        svm=table(tuned_svm),
        svm_full_grid=table(tuned_svm, grid_rows=None),
        boosting=table(boosting),
        xrfm=table(by_xrfm),
        mnist=mnist,
        surrogates=compare_surrogates,
        many_outputs=measure_many_outputs,
        greedy=greedy,
        novelty=novelty,
    )
