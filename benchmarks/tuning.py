"""`tune` against the full grid that it searches, on GPT-1.

python benchmarks/tuning.py
"""

import steerlens as sl
from steerlens.evaluation.tuning import STRENGTHS

BUDGET = 0.3
model, prompts = sl.load_model("gpt1"), sl.builtin_prompts()[:48]
vectors = sl.extract(model, sl.Pairs.builtin(), layers=[1, 3, 5, 7, 9, 11])
full = sl.sweep(model, vectors, prompts, strengths=STRENGTHS)
table = full.summary().set_index(["layer", "strength"])
affordable = table[table["nll_cost"] <= BUDGET].sort_values("effect", ascending=False)
print(affordable.head(5).round(2).to_string())
for seed in range(2):  # Each seed draws other samples than the grid's, and another split.
    result = sl.tune(model, vectors, prompts, max_nll_cost=BUDGET, seed=seed + 1)
    row = table.loc[(result.vector.layer, round(result.vector.strength, 3))]
    share = row["effect"] / affordable["effect"].iloc[0]
    print(result.verdict)
    print(f"  In the grid: {share:.0%} of the best effect, at a cost of {row['nll_cost']:.2f}.")
    print(f"  Generations: {result.generations / len(full.generations):.0%} of the grid's.")
