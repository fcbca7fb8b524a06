"""Where can GPT-1's sentiment be read, and from how few coordinates? Writes probe.png."""

import steerlens as sl

model = sl.load_model("gpt1")
pairs = sl.Pairs.builtin("sentiment")  # or sl.Labelled.read("topics.csv")
result = sl.probe(model, pairs)

columns = ["layer", "accuracy", "accuracy_low", "accuracy_high", "control_accuracy", "contrast"]
print(result.table[columns].round(4).to_string(index=False))
print(result.note)
result.plot().savefig("probe.png")

curve = sl.probe(model, pairs, layers=9, k=[1, 3, 12, 48])
print(curve.table[["k", "accuracy", "auroc"]].round(2).to_string(index=False))
