"""A CSV file at each site, and no Python: this script only makes up the files.

    python table.py

    trisafed server --model table --min-clients 2 --rounds 20 &
    trisafed invite north
    trisafed invite south
    trisafed client --invite north.invite --model table --data north.csv --label renews &
    trisafed client --invite south.invite --model table --data south.csv --label renews
    trisafed export trisafed-state table.safetensors
    trisafed predict table.safetensors new.csv

The sites agree on the columns, the classes and the scaling by themselves. Each scores the model on
a tenth of its rows, which it holds out.
"""

import csv
import random
from pathlib import Path

COLUMNS = ["age", "income", "plan", "complaints", "renews"]


def customer(rng, usual_age):
    age, income = round(rng.gauss(usual_age, 8)), round(rng.gauss(50_000, 12_000))
    plan, complaints = rng.choice(["basic", "family", "premium"]), rng.randrange(5)
    content = (age - 45) / 10 + (income - 50_000) / 15_000 + (plan == "family") + 2 - complaints
    return [age, income, plan, complaints, "yes" if content > rng.gauss(0, 0.3) else "no"]


def write(name, rows):
    with Path(f"{name}.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)


if __name__ == "__main__":
    rng = random.Random(0)
    for site, count, usual_age in [("north", 900, 55), ("south", 400, 35), ("island", 30, 45)]:
        write(site, [COLUMNS, *(customer(rng, usual_age) for _ in range(count))])
    write("new", [COLUMNS[:-1], [62, 70_000, "family", 0], [28, 35_000, "basic", 4]])
