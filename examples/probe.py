"""At which blocks of GPT-1 can sentiment be read? Prints a table and writes probe.png."""

import steerlens as sl

model = sl.load_model("gpt1")
result = sl.probe(model, sl.Pairs.builtin("sentiment"))

columns = ["layer", "accuracy", "accuracy_low", "accuracy_high", "control_accuracy", "contrast"]
print(result.table[columns].round(4).to_string(index=False))
print(result.note)
result.plot().savefig("probe.png")
