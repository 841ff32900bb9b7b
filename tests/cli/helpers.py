import csv
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
QUICK = "--model.n_centers 12 --model.solver lstsq"
HOUSES = "fit --data.path houses.csv --data.target price"
LABELS = ["NA", "007", "=1+1"]


def write(name, header, rows, **options):
    with open(name, "w", newline="", **options) as file:
        csv.writer(file).writerows([header, *rows])


def read(name="predictions.csv"):
    with open(name, newline="") as file:
        header, *rows = csv.reader(file)
    return dict(zip(header, map(list, zip(*rows))))


def numbers(texts):
    return np.array(texts, float)
